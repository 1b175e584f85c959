"""What the server makes of a job that runs again, through a real LSP client."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from editor import programs
from editor.client import extension_in
from editor.programs import NAN, TRACEBACK
from firstfault.api.running.handover import hand_over
from firstfault_engine.model.report import Report

pytestmark = pytest.mark.asyncio


def steps(count):
    return "".join(f"step {step} | loss {2 / step**0.5:.4f}\n" for step in range(1, count + 1))


def finding(check, level="mistake"):
    lines = [f"{level}: {check}: It was seen.", "  step: 4", "  origin: train.py:2 in main", "  origin code: cut(x)"]
    return "".join(f"firstfault-probe | {line}\n" for line in lines)


TRAIN, RUN = "python train.py", "firstfault run -- python train.py"
OOM = TRACEBACK.rpartition("RuntimeError")[0] + "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB\n"
EARLY, LATE, CUT = (TRAIN, TRACEBACK, 1), (TRAIN, steps(20) + TRACEBACK, 1), (RUN, finding("graph-cut") + steps(9), 0)
PROBED = "firstfault-probe | fault: attention-overflow: aten.bmm made +Inf in the forward pass\n"
STORIES = [
    ("Fixed", EARLY, (TRAIN, "done\n", 0)),
    ("Fixed", EARLY, ("time firstfault run --full -- python3 -u ./train.py", "", 0)),
    ("Fixed", EARLY, (f"{TRAIN} 2>&1 | tee out.log", "trained on 5\n", 0)),
    ("Fixed", (f"{TRAIN} --a 1 --b=2", TRACEBACK, 1), (f"{TRAIN} --b 2 --a 1 > /dev/null", "", 0)),
    ("Fixed", LATE, (f"{TRAIN} | tee log", steps(30), 0)),
    ("Fixed", (TRAIN, NAN, 0), (TRAIN, steps(11), 0)),
    ("Fixed", (f"{TRAIN} --batch-size 64", OOM, 1), (f"{TRAIN} --batch-size 8", steps(5), 0)),
    ("Fixed", EARLY, (f"module load python && {TRAIN}", "done\n", 0)),
    ("Fixed", CUT, (RUN, steps(9), 0)),
    ("Fixed", CUT, (f"firstfault run --ignore graphs-kept {TRAIN}", steps(9), 0)),
    ("Fixed", (RUN, finding("softmax-before-loss", "warning"), 0), (RUN, "", 0)),
    ("Fixed", (f"firstfault probe -- {TRAIN}", PROBED, 3), (f"firstfault probe -- {TRAIN}", "", 0)),
    ("Came again", EARLY, (f"{TRAIN} --lr 3", TRACEBACK.replace("line 5", "line 9"), 1)),
    ("Came again", CUT, CUT),
    ("Gave way to a new failure", EARLY, (TRAIN, NAN, 0)),
    ("Passed with other arguments", (f"{TRAIN} --model vit", TRACEBACK, 1), (f"{TRAIN} --model cnn", steps(5), 0)),
    ("Passed with other arguments", ("torchrun --nproc-per-node 2 train.py", TRACEBACK, 1), (TRAIN, steps(5), 0)),
    ("Not shown to be fixed", LATE, (TRAIN, steps(10), 0)),
    ("Not shown to be fixed", LATE, (TRAIN, "nothing to do\n", 0)),
    ("Not shown to be fixed", LATE, (f"{TRAIN} | tee log", steps(20), 0)),
    ("Not shown to be fixed", EARLY, (f"{TRAIN} 2> /dev/null; echo over", "over\n", 0)),
    ("Not shown to be fixed", (TRAIN, NAN, 0), (f"{TRAIN} > /dev/null", "", 0)),
    ("Not shown to be fixed", CUT, (TRAIN, steps(9), 0)),
    ("Not shown to be fixed", (RUN, finding("softmax-before-loss", "warning"), 0), (TRAIN, steps(9), 0)),
    ("Not shown to be fixed", CUT, (RUN, steps(2), 0)),
    ("Not shown to be fixed", CUT, (f"firstfault run --ignore=a,graph-cut -- {TRAIN}", steps(9), 0)),
    ("Not shown to be fixed", CUT, (f"firstfault run --ignore all -- {TRAIN}", steps(9), 0)),
    ("Not shown to be fixed", (f"firstfault run --deep -- {TRAIN}", finding("samples-leak"), 0), (RUN, "", 0)),
    ("Not shown to be fixed", (f"firstfault probe -- {TRAIN}", PROBED, 3), (TRAIN, "", 0)),
    (None, EARLY, (f"{TRAIN} --help", "usage: train.py\n", 0)),
    (None, EARLY, (TRAIN, steps(5), 130)),
    (None, EARLY, (TRAIN, steps(5) + "^CSaved a checkpoint\n", 0)),
    (None, EARLY, (TRAIN, steps(5), None)),
    (None, EARLY, (f"{TRAIN} &", "[1] 4242\n", 0)),
    (None, EARLY, ("python test.py", "done\n", 0)),
    (None, EARLY, (f"cd other && {TRAIN}", "done\n", 0)),
    (None, ("python main.py fit", TRACEBACK, 1), ("python main.py test", "done\n", 0)),
    (None, LATE, (f"{TRAIN} --steps 3", steps(3), 0)),
    *((None, (line, TRACEBACK, 1), (line, "$ exit\n", 0)) for line in ("ssh gpu", "tmux a", "srun --pty /bin/bash -l")),
    ("Fixed", (f"ssh gpu '{TRAIN} --a 1'", TRACEBACK, 1), (f"ssh gpu '{TRAIN} --a 1'", "done\n", 0)),
]


async def standing(editor, diagnosis):
    found = re.search('chip filled">(.*?)<', (await editor.page(diagnosis)).html)
    return found and found[1]


async def test_only_a_rerun_that_got_past_the_failure_is_a_fix(tmp_path):
    async with extension_in(tmp_path) as editor:
        said = []
        for number, (_, failure, rerun) in enumerate(STORIES):
            editor.folder = tmp_path / str(number)
            await editor.run(*failure)
            failed = editor.noticed[-1]
            await editor.run(*rerun)
            said.append((await standing(editor, failed), failure, rerun))
    assert [story for story, expected in zip(said, STORIES, strict=True) if story != expected] == []


async def test_the_report_its_row_and_its_line_follow_the_job_and_outlive_the_server(tmp_path, tmp_path_factory):
    script, storage = tmp_path / "shapes.py", tmp_path_factory.mktemp("storage")
    script.write_text(programs.SHAPES)
    async with extension_in(tmp_path, storage) as editor:
        for line in ("python other.py", "python shapes.py", "python shapes.py 2>&1 | tee log"):
            await editor.run(line, TRACEBACK, 1)
        other, first, second = editor.noticed
        assert first.message.endswith("python shapes.py failed.")
        assert second.message.endswith("It is the same failure as before.")
        assert "came once before" in (await editor.finished_page(second)).html
        typed = (await editor.click(second, *await editor.buttons(second, "rerun"))).type
        assert typed == ("firstfault run -- python shapes.py", str(tmp_path))

        script.write_text("# mended\n" + programs.SHAPES.replace("Linear(4, 4)", "Linear(3, 4)"))
        for _ in range(2):
            await editor.run("python shapes.py", "tensor([1.])\n", 0)
        [fixed] = editor.noticed[3:]
        assert (fixed.id, fixed.level, fixed.message[:7]) == (second.id, "info", "Fixed: ")
    async with extension_in(tmp_path, storage) as editor:
        rows = await editor.ask("history")
        assert [row.job for row in rows] == [*["shapes.py"] * 3, "other.py"]
        assert [row.group for row in rows] == ["no-failure", "fixed", "fixed", "failure"]
        assert re.fullmatch(r"\d\d:\d\d · Passed", rows[0].label)
        assert rows[1].description == "python shapes.py 2>&1 | tee log"
        mark = (await editor.page(second)).marks[0]
        assert (mark.line, mark.tone, await standing(editor, other)) == (4, "fixed", None)

        await editor.run("python shapes.py", TRACEBACK, 1)
        assert await standing(editor, second) == "Came again"


async def test_a_run_that_began_before_the_failure_does_not_fix_it(tmp_path):
    async with extension_in(tmp_path) as editor:
        send = editor.start(TRAIN, terminal=2)
        await send("")
        await editor.run(*EARLY)
        await send("done\n", ended=True, exitCode=0)
        assert await standing(editor, *editor.noticed) is None


async def test_a_warning_has_its_row_and_its_line_and_a_comment_does_not_fix_it(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import torch\ncut(x)\n")
    async with extension_in(tmp_path) as editor:
        await editor.run(
            f"cd . && firstfault run --deep -- {TRAIN} > log", finding("softmax-before-loss", "warning"), 0
        )
        [warned], [row] = editor.noticed, await editor.ask("history")
        assert (row.group, row.label.partition(" · ")[2]) == ("warning", warned.message.partition(" (")[0])
        mark = (await editor.finished_page(warned)).marks[0]
        assert (mark.line, mark.tone) == (2, "warning")
        typed = (await editor.click(warned, {"action": "rerun"})).type
        assert typed.text == f"cd . && firstfault run --deep -- {TRAIN}"

        script.write_text("import torch\ncut(x)  # firstfault: ignore\n")
        await editor.run(RUN, "", 0)
        assert await standing(editor, warned) == "Not shown to be fixed"


async def test_under_run_the_report_is_runs_own(tmp_path, tmp_path_factory):
    storage = tmp_path_factory.mktemp("storage")
    (tmp_path / "train.py").write_text("def pick(rows, at):\n    return rows[at]\n\n\npick([1, 2], 41 + 1)\n")
    job = [sys.executable, "-m", "firstfault", "run", "--", sys.executable, "train.py"]
    environment = {**os.environ, "FIRSTFAULT_EDITOR_REPORTS": str(storage / "reports")}
    async with extension_in(tmp_path, storage) as editor:
        send = editor.start(RUN)
        await send("")
        done = subprocess.run(job, cwd=tmp_path, env=environment, capture_output=True, text=True)
        await send(done.stderr, ended=True, exitCode=done.returncode)
        diagnosis = await editor.ask("diagnoseTerminal", terminal=1)
        assert diagnosis.report.cause.crash_state.frames
        place = (await editor.click(diagnosis, (await editor.buttons(diagnosis, "evidence"))[0])).open
        line = Path(place.path).read_text().split("\n")[place.line - 1]
        assert line.startswith("IndexError")
    assert list((storage / "reports").iterdir()) == []


async def test_a_clean_report_of_run_hides_no_failure_of_a_later_step(tmp_path, tmp_path_factory, monkeypatch):
    storage = tmp_path_factory.mktemp("storage")
    monkeypatch.setenv("FIRSTFAULT_EDITOR_REPORTS", str(storage / "reports"))
    async with extension_in(tmp_path, storage) as editor:
        hand_over(tmp_path, TRAIN, Report(verdict="no-failure"))
        assert [file.stat().st_mode & 0o777 for file in (storage / "reports").iterdir()] == [0o600]
        await editor.run(f"{RUN} && python score.py 2>&1 | tee log", TRACEBACK, 0)
        assert [notice.level for notice in editor.noticed] == ["warning"]
