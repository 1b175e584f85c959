"""What a report must get right for someone who follows it word by word."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from firstfault import diagnose_text
from firstfault.api.explaining import search_topics
from firstfault.api.probing.starting import start
from firstfault.render.brief.report import report_brief
from firstfault.render.terminal import plain
from firstfault.render.text import report_rows
from firstfault_engine.errors import InputError
from firstfault_engine.model.report import Hypothesis, Link, Repair


def traceback(error, code="run()"):
    return f'Traceback (most recent call last):\n  File "/job/train.py", line 7, in <module>\n    {code}\n{error}\n'


def screen(report, full=False):
    return plain(report_rows(report, 120, full))


def firstfault(folder, *arguments):
    command = [sys.executable, "-m", "firstfault", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120, check=False)


def test_a_note_describes_a_setting_only_if_the_command_has_it():
    failure = traceback("IndexError: index out of range in self", "F.embedding(ids, table)")
    on_cpu = diagnose_text("$ python train.py\n" + failure).cause
    assert on_cpu.verify == "python train.py"
    assert "slower" not in on_cpu.verify_note
    on_gpu = diagnose_text(traceback("RuntimeError: CUDA error: device-side assert triggered")).cause
    assert "CUDA_LAUNCH_BLOCKING" in on_gpu.verify
    assert "slower" in on_gpu.verify_note


@pytest.mark.parametrize(("bar", "step"), [("0it [00:00, ?it/s]", None), ("57it [00:09,  6.10it/s]", 57)])
def test_a_loop_over_nothing_is_no_training(bar, step):
    assert diagnose_text(f"{bar}\n" + traceback("ZeroDivisionError: division by zero")).cause.step == step


def test_a_silent_exit_is_told_by_its_status(tmp_path):
    done = firstfault(tmp_path, "run", "--fix", "--full", "--", sys.executable, "-c", "raise SystemExit(3)")
    assert done.returncode == 3
    assert "exited with status 3" in done.stderr
    assert "No file was changed" in done.stderr
    assert "launcher" not in done.stderr


def test_a_quoted_command_is_not_taken_for_a_script():
    with pytest.raises(InputError, match="without quotes"):
        start([f"{sys.executable} train.py"], {})


def test_a_typo_is_not_offered_the_hidden_command(tmp_path):
    assert "cell" not in firstfault(tmp_path, "diagnos", "x").stderr


def test_the_patch_of_a_run_is_applied_without_a_rerun(tmp_path, monkeypatch):
    project, other = tmp_path / "project", tmp_path / "other"
    for folder in (project, other):
        folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = project / "train.py"
    script.write_text("import typer\n\ntyper.Typer(addcompletion=False)\ntyper.Typer(noargs_is_help=True)\n")
    done = firstfault(project, "run", "--", sys.executable, "train.py")
    assert "Also fix" in done.stderr
    _, *arguments = shlex.split(re.search(r"To apply it: (.*)", done.stderr)[1])
    refused = firstfault(project, *arguments, "--source", other)
    assert (refused.returncode, "not in the source folder" in refused.stderr) == (2, True)
    applied = firstfault(project, *arguments, "--format", "json")
    assert (
        script.read_text() == "import typer\n\ntyper.Typer(add_completion=False)\ntyper.Typer(no_args_is_help=True)\n"
    )
    assert json.loads(applied.stdout)["cause"]["outdated"] == []


def test_an_origin_takes_the_place_of_guesses_and_of_repeated_lines():
    report = diagnose_text(traceback("ZeroDivisionError: division by zero"))
    cause = report.cause
    cause.hypotheses, report.missing = [Hypothesis(title="A guess", check="Look.")], ["Measure it."]
    assert all(text in screen(report) for text in ("A guess", "Measure it"))
    cause.origin = Link(path="train.py", line=2, code="n = 0", note="`n` is 0")
    cause.chain = [cause.origin]
    diff = "--- train.py\n+++ train.py\n@@ -1,3 +1,3 @@\n import os\n-n = 0\n+n = 1\n pass\n"
    cause.repair = Repair(title="Change n", diff=diff, edits=[])
    assert not re.search("A guess|Measure it", screen(report) + report_brief(report))
    assert "Evidence" not in screen(report)
    assert "Evidence" in screen(report, full=True)
    assert re.search(r" 2 -n = 0\n +2 \+n = 1\n", screen(report))
    assert "`train.py:2`: `n = 0` — `n` is 0" in report_brief(report)


def test_the_replacement_of_adamw_names_the_argument_that_it_refuses():
    error = "ImportError: cannot import name 'AdamW' from 'transformers'"
    assert "correct_bias" in diagnose_text(traceback(error, "from transformers import AdamW")).cause.fix[0]


def test_a_missing_dll_gets_a_command_and_no_talk_of_cuda():
    path = r"C:\env\Lib\site-packages\torch\lib\fbgemm.dll"
    error = f'OSError: [WinError 126] The specified module could not be found. Error loading "{path}"'
    report = diagnose_text(traceback(error).replace("/job/", "C:\\job\\"))
    assert 'install "torch>=2.4.1"' in report.cause.fix[0]
    assert "CUDA" not in report.cause.explanation
    assert report.missing == []


def test_a_zero_loss_after_a_climb_names_the_gradients_and_leads_with_the_update():
    values = [(2.3, 1.2), (2.0, 1.4), (1.8, 9.4), (7.9, 840.4), *[(0.0, "nan")] * 3]
    rows = (f"{{'loss': {loss}, 'grad_norm': {norm}, 'epoch': 0.{n}}}\n" for n, (loss, norm) in enumerate(values, 1))
    cause = diagnose_text("".join(rows)).cause
    assert "gradients became NaN" in cause.title
    assert cause.hypotheses[0].id == "loss-diverged"
    assert "learning rate" in cause.fix[0]


@pytest.mark.parametrize(
    ("term", "is_named"), [("torch.log(w)", True), ("w.sqrt()", True), ("w.clamp(1).log()", False)]
)
def test_an_unguarded_operation_leads_the_advice_on_a_nan_in_fp32(tmp_path, term, is_named):
    (tmp_path / "t.py").write_text(f"import torch\nw = torch.randn(1)\nloss = {term}\n")
    steps = "".join(f"step {n} loss {loss}\n" for n, loss in enumerate([1.2, 1.1, 1.0, 0.9, "nan", "nan", "nan"]))
    cause = diagnose_text("$ python t.py\n" + steps, source=tmp_path).cause
    assert ("t.py:3" in cause.hypotheses[0].check) == is_named
    assert ("`sqrt`" in cause.fix[0]) == is_named
    assert not re.search("fp16|attention|learning rate", str([cause.fix, cause.hypotheses]))


@pytest.mark.parametrize(
    ("question", "entry"),
    [
        ("torch cannot see my gpu", "no-gpu-available"),
        ("gpu is not being used", "no-gpu-available"),
        ("pytorch doesn't recognize my graphics card", "no-gpu-available"),
        ("my loss is not a number", "nan-loss"),
        ("job ran out of time", "job-time-limit"),
        ("unable to download the model", "hub-unreachable"),
    ],
)
def test_a_plain_question_finds_its_entry(question, entry):
    assert search_topics(question)[0].id == entry
