"""`firstfault probe` around real processes."""

import json
import sys
import venv
from pathlib import Path

import pytest
import torch

OVERFLOW = "torch.tensor([300.0]).half().pow(2)"


def python(code):
    return ["probe", "--", sys.executable, "-c", code]


def test_a_healthy_run_keeps_its_input_output_arguments_and_status(firstfault):
    code = "import sys, torch; print(torch.ones(2).sum().item(), input(), sys.argv[1:]); sys.exit(7)"
    done = firstfault(*python(code), "--light", "--", "a b", stdin="typed\n")
    assert (done.returncode, done.stdout, done.stderr) == (7, "2.0 typed ['--light', '--', 'a b']\n", "")


def test_it_needs_no_firstfault_there_and_brings_none_of_its_libraries(firstfault, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (tmp_path / "path").mkdir()
    installed = Path(torch.__file__).parent.parent
    for name in ("torch", "torchgen", "typing_extensions.py", "sympy", "mpmath"):
        (tmp_path / "path" / name).symlink_to(installed / name)
    (tmp_path / "path" / "sitecustomize.py").write_text("print('my own sitecustomize')")
    (tmp_path / "job.py").write_text(
        "import importlib.util as util, sitecustomize\n"
        "print([name for name in ('firstfault', 'firstfault_engine', 'pydantic', 'click') if util.find_spec(name)])\n"
        "print(sitecustomize.__file__, bool(util.find_spec('torch')))\n"
        f"import torch\ntry:\n    print({OVERFLOW})\nexcept Exception:\n    pass\nprint('went on')\n"
    )
    command = ["probe", "--", tmp_path / "bare/bin/python", "job.py"]
    done = firstfault(*command, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "path")})
    assert done.returncode == 3
    assert done.stdout.splitlines()[-2:] == ["[]", f"{tmp_path / 'path' / 'sitecustomize.py'} True"]
    assert done.stdout.count("my own sitecustomize") == 2, "once in firstfault itself, and once in the job"

    cause = json.loads(firstfault("diagnose", "-", "--format", "json", stdin=done.stderr).stdout)["cause"]
    assert (cause["id"], cause["confidence"], cause["location"]["line"]) == ("probe-square-overflow", "confirmed", 6)
    assert cause["verify"].endswith("bare/bin/python job.py")


@pytest.mark.parametrize(
    "code",
    [
        f"import contextlib, torch\nwith contextlib.suppress(BaseException): {OVERFLOW}",
        "import torch; torch.ones(2) / 0",
        "import threading, torch\n"
        "run = lambda: torch.nn.Linear(1, 1)(torch.ones(1)).mul(0).sub(1).sqrt()\n"
        "threading.Thread(target=run).start(); threading.Event().wait()",
        "import multiprocessing, torch\n"
        "multiprocessing.get_context('fork').Process(target=lambda: torch.ones(2) / 0).start()",
    ],
    ids=["swallowed", "found at exit", "in a thread", "at the end of a forked process"],
)
def test_a_fault_always_ends_the_run_with_status_3(firstfault, code):
    done = firstfault(*python(code))
    assert done.returncode == 3
    assert done.stderr.count("| fault: ") == 1


def test_data_with_gaps_is_no_fault_when_a_spawned_worker_ends(firstfault, tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch\n"
        "def collate(rows): return torch.tensor(rows) * 2\n"
        "if __name__ == '__main__':\n"
        "    options = dict(collate_fn=collate, num_workers=1, multiprocessing_context='spawn')\n"
        "    print([batch.nansum().item() for batch in torch.utils.data.DataLoader([1.0, torch.nan], 2, **options)])\n"
    )
    done = firstfault("probe", "--", sys.executable, "job.py", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[2.0]\n", "")


def test_going_on_keeps_the_status_and_prints_the_headroom(firstfault):
    code = f"import torch; {OVERFLOW}; torch.nn.Tanh()(torch.ones(1)); print('done')"
    done = firstfault("probe", "--keep-going", "--headroom", *python(code)[1:])
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert "| fault: square-overflow" in done.stderr
    assert "| headroom: fits in fp16 on these inputs: Tanh reached 0.762" in done.stderr


def test_a_run_that_was_not_probed_is_not_passed_off_as_healthy(firstfault):
    done = firstfault(*python("print('no torch here')"))
    assert (done.returncode, done.stdout) == (0, "no torch here\n")
    assert "no Python process on this machine imported torch" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["probe"], "give the command"),
        (["probe", "--", "train.py"], "did you mean `-- python train.py`"),
        (["probe", "--from-step", "0", "--", "python"], "at least 1"),
        (["probe", "--light", "--headroom", "--", "python"], "need the full probe"),
        (["probe", "--stacks"], "no job of yours"),
        (["verify", "missing.py:3"], "no such file"),
        (["verify", "."], "is a folder"),
        (["compare", "nn.Tanh()", "1", "--python", "no-such-python"], "no such program"),
        (["compare", "nn.Tanh(", "1", "--python", sys.executable], "SyntaxError"),
    ],
)
def test_unusable_input_gets_one_line(firstfault, tmp_path, arguments, words):
    done = firstfault(*arguments, cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert words in done.stderr


def test_an_interpreter_without_torch_is_named(firstfault, tmp_path):
    venv.create(tmp_path, symlinks=True)
    done = firstfault("compare", "nn.Tanh()", "torch.ones(1)", "--python", tmp_path / "bin/python")
    assert done.returncode == 2
    assert f"torch is not installed for {tmp_path}" in done.stderr
