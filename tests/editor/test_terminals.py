"""What the server makes of terminal output, through a real LSP client."""

import sys
from pathlib import Path

import pytest

from editor import programs
from editor.client import extension_in, until
from editor.programs import NAN
from firstfault.api.terminal.transcript import MAX_CHARACTERS
from lsp.helpers import ATTENTION, HALVED

pytestmark = pytest.mark.asyncio

KEY_ERROR = "Traceback (most recent call last):\n  File \"{}\", line 2, in <module>\n    {{}}['lr']\nKeyError: 'lr'\n"
INTERRUPTED = programs.TRACEBACK.rpartition("RuntimeError")[0] + "KeyboardInterrupt\n"


async def test_only_failed_pytorch_commands_notify(tmp_path):
    (tmp_path / "train.py").write_text("import torch\n")
    (tmp_path / "server.py").write_text("import flask\n")
    cases = [
        (True, "python shapes.py", programs.TRACEBACK, 1),
        (True, "CUDA_VISIBLE_DEVICES=0 uv run python shapes.py 2>&1 | tee run.log", programs.TRACEBACK, 0),
        (True, "cd runs && ./launch.sh", KEY_ERROR.format(tmp_path / "train.py"), 1),
        (True, "python train.py", "Killed\n", 137),
        (True, "python train.py", NAN, 0),
        (True, "", programs.TRACEBACK, 1),
        (False, "python train.py", "step 1 | loss 1.5\ndone\n", 0),
        (False, "python train.py", INTERRUPTED, 130),
        (False, "torchrun train.py", INTERRUPTED, 1),
        (False, "python train.py", "bash: python: command not found\n", 127),
        (False, "python server.py", KEY_ERROR.format("server.py"), 1),
        (False, "make", "make: *** No targets.  Stop.\n", 2),
        (False, "cat old.log 2>&1 | grep -v INFO", programs.TRACEBACK + NAN, 0),
        (False, "firstfault diagnose old.log", programs.TRACEBACK, 1),
        (False, "python -m pytest tests", programs.TRACEBACK, 1),
        (False, "pip install torch==9", "ERROR: No matching distribution found for torch.cuda\n", 1),
        (False, "python", programs.TRACEBACK, 0),
    ]
    async with extension_in(tmp_path) as editor:
        for notifies, *command in cases:
            editor.noticed.clear()
            await editor.run(*command)
            assert len(editor.noticed) == len(await editor.ask("history")) == notifies, command
            await editor.ask("forget")  # or the next would be its rerun


async def test_a_notification_names_the_line_to_change_and_not_the_one_that_raised(tmp_path):
    (tmp_path / "tune.py").write_text(
        'from peft import LoraConfig, get_peft_model\nconfig = LoraConfig(target_modules=["query"])\n'
        "get_peft_model(model, config)\n"
    )
    output = (
        f'Traceback (most recent call last):\n  File "{tmp_path / "tune.py"}", line 3, in <module>\n'
        "    get_peft_model(model, config)\nValueError: Target modules {'query'} not found in the base model.\n"
    )
    patient = "from firstfault.lsp.diagnosis import terminals; terminals._ORIGIN_SECONDS = 60; import runpy; "
    server = (sys.executable, "-c", patient + "runpy.run_module('firstfault', run_name='__main__')", "server")
    async with extension_in(tmp_path, command=server) as editor:
        await editor.run("accelerate launch tune.py", output, 1)
        assert "tune.py:2" in editor.noticed[0].message


async def test_a_nan_notifies_once_while_the_job_runs_and_its_report_is_completed(tmp_path):
    async with extension_in(tmp_path) as editor:
        send = editor.start("python train.py")
        for start in range(0, len(NAN), 7):  # a terminal cuts anywhere
            await send(NAN[start : start + 7])
        [notice] = await until(lambda: editor.noticed)
        assert notice.message.startswith("The loss became NaN")
        assert notice.message.endswith("python train.py went wrong while running.")
        assert "step 6" in notice.message
        assert "firstfault probe -- python train.py" in (await editor.page(notice)).html

        await send("step 5000 | loss nan\n", ended=True, exitCode=0)
        assert len(editor.noticed) == len(await editor.ask("history")) == 1
        assert (await editor.ask("diagnoseTerminal", terminal=1)).report.last_step == 5000


async def test_each_finding_notifies_once_at_once_and_a_later_crash_still_does(tmp_path):
    def finding(line):
        return (
            "\nfirstfault-probe | mistake: gradients-never-cleared: They were not cleared.\n"
            f"firstfault-probe |   origin: train.py:{line} in main\n"
            "firstfault-probe |   fix: Clear them.\n"
        )

    async with extension_in(tmp_path) as editor:
        send = editor.start("firstfault run -- python train.py")
        await send("step 1 | loss 2.5\n" + finding(30))
        await send("step 2 | loss 2.4\n")
        await send(finding(41))
        await until(lambda: len(editor.noticed) == 2)
        assert [notice.message.partition(", in ")[0] for notice in editor.noticed] == [
            f"The gradients are never cleared (train.py:{line})" for line in (30, 41)
        ]

        await send(programs.TRACEBACK, ended=True, exitCode=1)
        assert [" failed." in notice.message for notice in editor.noticed] == [False, False, True]
        assert len(await editor.ask("history")) == 1
        report = (await editor.ask("diagnoseTerminal", terminal=1)).report
        assert (report.cause.category != "training", len(report.warnings)) == (True, 2)


async def test_the_probe_is_put_before_the_job_and_not_before_what_prepared_it(tmp_path):
    async with extension_in(tmp_path) as editor:
        for line, set_up, job in [
            ("python train.py 2>&1 | tee run.log", "", "python train.py"),
            (
                "clear; cd 'a; b' && . env/bin/activate && python t.py && echo done",
                "cd 'a; b' && . env/bin/activate && ",
                "python t.py",
            ),
            ("X=1; firstfault probe --light -- python train.py -- 3", "X=1; ", "python train.py -- 3"),
        ]:
            await editor.run(line, NAN, 0)
            diagnosis = await editor.ask("diagnoseTerminal", terminal=1)
            assert diagnosis.report.cause.verify == f"{set_up}firstfault probe -- {job}"


async def test_a_suspect_is_in_a_file_that_the_script_runs(tmp_path):
    files = {f"{folder}{name}.py": ATTENTION + HALVED for folder in ("", "old/") for name in ("b", "model")}
    files |= {"train.py": "import parts\n", "old/train.py": "from model import *\n", "plain.py": "import torch\n"}
    files |= {"parts/__init__.py": "from .block import attend\n", "parts/block.py": ATTENTION + HALVED}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    async with extension_in(tmp_path) as editor:
        for line, suspects in [
            ("python ./b.py", ["b.py"]),
            ("python train.py", ["parts/block.py"]),
            ("cd old && python train.py", ["old/model.py"]),
            ("python -m parts.block", ["parts/block.py"]),
            ("python plain.py", []),
        ]:
            await editor.run(line, NAN, 0)
            await editor.finished_page(editor.noticed[-1])
            buttons = await editor.buttons(editor.noticed[-1], "apply")
            assert [button["path"] for button in buttons] == [str(tmp_path / name) for name in suspects], line


async def test_the_last_failure_and_an_error_line_lead_to_their_command(tmp_path):
    async with extension_in(tmp_path) as editor:
        assert await editor.ask("diagnoseTerminal", terminal=1) is None
        await editor.run("python shapes.py", programs.TRACEBACK, 1, terminal=1)
        await editor.run("python server.py", KEY_ERROR.format("server.py"), 1, terminal=2)
        await editor.run("ls", "shapes.py\n", 0, terminal=1)

        assert (await editor.ask("diagnoseTerminal", terminal=1)).id == editor.noticed[0].id
        assert (await editor.ask("diagnoseTerminal", terminal=3)).report.cause.location.path == "server.py"
        linked = await editor.ask("diagnoseTerminal", terminal=2, line=programs.TRACEBACK.splitlines()[-1])
        assert linked.id == editor.noticed[0].id
        unseen = await editor.ask("diagnoseTerminal", terminal=2, line="RuntimeError: CUDA out of memory.")
        assert unseen.report.cause.category == "gpu-memory"

        assert await editor.ask("errorLink", line="🔥 torch.OutOfMemoryError: no  ") == (3, 26)
        assert await editor.ask("errorLink", line="except ValueError:") is None
        assert await editor.ask("errorLink", line="Error" * 200_000) is None


async def test_a_long_job_keeps_a_bounded_tail_in_which_evidence_opens(tmp_path):
    async with extension_in(tmp_path) as editor:
        send = editor.start("python train.py")
        for start in range(0, 150_000, 10_000):
            await send("".join(f"step {step} | loss 1.5\n" for step in range(start, start + 10_000)))
        await send(programs.TRACEBACK, ended=True, exitCode=1, dropped=12)

        diagnosis = await editor.ask("diagnoseTerminal", terminal=1)
        assert diagnosis.report.cause.evidence[0].line == 150_006
        assert any("12 characters" in note for note in diagnosis.report.notes)
        place = (await editor.click(diagnosis, (await editor.buttons(diagnosis, "evidence"))[0])).open
        kept = Path(place.path).read_text()
        assert len(kept) <= MAX_CHARACTERS
        assert kept.split("\n")[place.line - 1].startswith("RuntimeError: mat1")


async def test_submitted_jobs_are_remembered_across_a_restart_and_reported_if_they_fail(tmp_path, monkeypatch):
    slurm, storage = tmp_path / "slurm", tmp_path / "storage"
    slurm.mkdir()
    for name, script in {"sacct": programs.SACCT, "scontrol": "exit 1"}.items():
        (slurm / name).write_text(f"#!/bin/sh\n{script}")
        (slurm / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(slurm), prepend=":")

    def awaited():
        return sorted(file.name for file in (storage / "jobs").iterdir())

    async with extension_in(tmp_path, storage) as editor:
        send = editor.start("./submit.sh")
        await send("Submitted batch job 4")
        await send("1\nSubmitted batch job 42\n", ended=True, exitCode=0)
        await editor.run("sbatch --parsable job.sh", "43;cluster\n", 0)
        await editor.run("cat notes.txt", "Submitted batch job 44\n", 0)
    assert awaited() == ["41", "42", "43"]

    for job, state in {41: "COMPLETED|0:0", 42: "FAILED|1:0", 43: "RUNNING|0:0"}.items():
        (slurm / f"state-{job}").write_text(state)
    (tmp_path / "slurm-42.out").write_text(programs.TRACEBACK)
    async with extension_in(tmp_path, storage) as editor:
        await until(lambda: awaited() == ["43"])
        [notice] = await until(lambda: editor.noticed)
        assert notice.message.endswith(". Slurm job 42 failed.")
        assert "mat1 and mat2" in (await editor.page(notice)).html


async def test_a_job_is_diagnosed_with_the_python_of_the_root_that_it_ran_in(tmp_path):
    roots = [tmp_path / name for name in ("first", "second")]
    pythons = [tmp_path / "envs" / root.name / "bin/python" for root in roots]
    for root, python in zip(roots, pythons, strict=True):
        (root / "jobs").mkdir(parents=True)
        (python.parents[1] / "lib/python3.11/site-packages/loom").mkdir(parents=True)
        (python.parents[1] / "lib/python3.11/site-packages/loom/__init__.py").touch()
    script = roots[1] / "jobs/train.py"
    script.write_text("import torch\nimport loom\n")
    crash = (
        f'Traceback (most recent call last):\n  File "{script}", line 2, in <module>\n    import loom\n'
        "ModuleNotFoundError: No module named 'loom'\n"
    )
    folders = [{"uri": root.as_uri(), "trainingPython": str(each)} for root, each in zip(roots, pythons, strict=True)]
    async with extension_in(roots[0], roots=roots, folders=folders, trainingPython=str(pythons[0])) as editor:
        await editor.run("cd ../second/jobs && python train.py", crash, 1)
        page = await editor.page(editor.noticed[0])
        assert "envs/second" in page.html and "envs/first" not in page.html
