"""Whole jobs under `firstfault run` and in IPython."""

import json
import os
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path

import pytest

import firstfault
import firstfault_probe
from firstfault.api.catalogue import project_catalogue
from firstfault.api.probing.interpreter import probe_environment
from firstfault.api.running.reporting import report_with_records
from firstfault_engine.readers.files.reading import read_output
from firstfault_probe.channel import CHANNEL_VARIABLE, Channel
from firstfault_probe.record import Record, Value
from run.helpers import RUN, line_of, run, write


def test_the_state_is_that_of_the_rank_that_failed(tmp_path):
    """Both ranks meet the same error at the same line with other values, and rank 0 logs it and goes on."""
    script = write(
        tmp_path,
        """
        import time, torch, torch.distributed as dist, traceback
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        table = torch.nn.Embedding(10, 4)
        model = torch.nn.Sequential(table)
        try:
            model(torch.tensor([20 + rank]))
        except IndexError:
            if rank == 1:
                dist.barrier()
                raise
            traceback.format_exc()
            dist.barrier()
            time.sleep(600)  # until torchrun ends it: gloo may abort in a process that exits first
        """,
    )
    write(tmp_path, f"{sys.executable} -m torch.distributed.run --standalone --nproc-per-node 2 train.py", "go.sh")
    done, report = run(tmp_path, "sh", "go.sh")
    cause = report["cause"]
    assert (done.returncode, cause["rank"]) == (1, 1)
    assert cause["observations"][0] == "Index 21, in a table of 10 rows."
    module = cause["crash_state"]["modules"][-1]
    assert (module["name"], module["built_at"][-1]["line"]) == ("0", line_of(script, "Embedding"))
    assert "Index 21, in a table of 10 rows." in done.stderr
    assert "firstfault-probe" not in done.stdout + done.stderr


def test_a_loaders_worker_in_a_spawned_child(tmp_path):
    """Every batch fails, each with another shape. The first is the one that is raised."""
    write(
        tmp_path,
        """
        import torch

        class Images(torch.utils.data.Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, index):
                image = torch.zeros(index + 1, 3)
                return image[0, 0, 0]

        def main(rank):
            list(torch.utils.data.DataLoader(Images(), num_workers=2, multiprocessing_context="fork"))

        torch.multiprocessing.start_processes(main, start_method="fork")
        """,
    )
    _, report = run(tmp_path, sys.executable, "train.py")
    assert report["cause"]["observations"] == ["train.py:8 had `image` (float32 [1, 3] on cpu)."]


def test_a_forked_process_does_not_hang_on_a_large_tensor(tmp_path):
    """The parent has used OpenMP's threads, which the child waits for in vain."""
    write(
        tmp_path,
        """
        import multiprocessing, torch
        torch.set_num_threads(2)
        ids = torch.arange(10**6).view(1000, 1000).T - 5
        def work():
            return ids[0, 0, 0]
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(work).get(60)
        """,
    )
    _, report = run(tmp_path, sys.executable, "train.py")
    assert "from -5 to 999994" in report["cause"]["observations"][0]


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python"


@pytest.mark.parametrize(
    "code",
    [
        "rows = [1, 2]\nprint('begun')\nrows[len(rows)]",
        "import sys, traceback\nsys.excepthook = lambda kind, error, frames: print(\n"
        "    'Traceback (most recent call last):\\n', *traceback.format_tb(frames), f'IndexError: {error}',\n"
        "    sep='', file=sys.stderr)\nrows = [1, 2]\nrows[2]",
    ],
    ids=["plain", "own hook"],
)
def test_an_interpreter_without_firstfault_or_torch(tmp_path, bare_python, code):
    write(tmp_path, code)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    plain = subprocess.run([bare_python, "train.py"], cwd=tmp_path, capture_output=True, text=True, check=False)
    done, report = run(tmp_path, bare_python, "train.py", env=environment)
    assert (done.returncode, done.stdout) == (1, plain.stdout)
    assert done.stderr.startswith(plain.stderr)
    assert report["cause"]["crash_state"]["frames"][-1]["values"]["rows"]["shape"] == [2]


def test_an_error_that_the_script_sends_to_a_file(tmp_path, bare_python):
    write(tmp_path, "settings = {}\nsettings['width']")
    tries = f"{bare_python} -c 'import flash_attn' 2>/dev/null"
    _, report = run(tmp_path, "sh", "-c", f"{tries}; {bare_python} train.py > train.log 2>&1")
    assert (report["cause"]["error"], report["cause"]["location"]["line"]) == ("KeyError: 'width'", 2)
    assert run(tmp_path, "sh", "-c", f"{tries}; exit 3")[1]["cause"] is None


def test_a_failing_import_of_torch_shows_none_of_our_frames(tmp_path, bare_python):
    write(tmp_path, "raise OSError('libcudnn.so.9: cannot open shared object file')", "torch.py")
    write(tmp_path, "import torch")
    plain = subprocess.run([bare_python, "train.py"], cwd=tmp_path, capture_output=True, text=True, check=False)
    done, _ = run(tmp_path, bare_python, "train.py")
    assert done.stderr.startswith(plain.stderr)


def test_our_own_faults_change_neither_the_error_nor_the_status(tmp_path):
    write(tmp_path, "[tool.firstfault]\ncatalogue = 3", "pyproject.toml")
    write(
        tmp_path,
        """
        import firstfault_probe.crash.recorder as ours
        ours.chain_of = None
        print("x" * 20_000_000)
        raise ValueError("the job's own")
        """,
    )
    done, report = run(tmp_path, sys.executable, "train.py")
    *_, error, ours = done.stderr.splitlines()
    assert (done.returncode, len(done.stdout), error) == (1, 20_000_001, "ValueError: the job's own")
    assert ours.startswith("firstfault: the job could not be diagnosed: ")
    assert (report["verdict"], report["state"]) == ("inconclusive", "failed")


def test_a_healthy_job_gets_nothing_and_leaves_nothing(tmp_path):
    (tmp_path / "temp").mkdir()
    done, report = run(tmp_path, "true", env={**os.environ, "TMPDIR": str(tmp_path / "temp")})
    assert (done.returncode, done.stdout, done.stderr, report["verdict"]) == (0, "", "", "no-failure")
    assert not list((tmp_path / "temp").iterdir())


STEPS = "for step in range(20): print(f'step {step} loss {2 / (step + 1):.3f}')"


def test_an_error_that_a_healthy_script_logs_is_no_cause(tmp_path):
    write(tmp_path, f"import logging\ntry: import flash_attn_9\nexcept ImportError: logging.exception('')\n{STEPS}")
    done, report = run(tmp_path, sys.executable, "train.py")
    assert (report["verdict"], report["cause"]) == ("no-failure", None)
    assert done.stderr.endswith("No module named 'flash_attn_9'\n")


OPTIONAL = "import logging\ntry: import flash_attn_9\nexcept ImportError: logging.exception('')\n"
SWALLOWS = "import traceback\ntry:\n {}\nexcept KeyError: traceback.print_exc()\nprint('bye')"


@pytest.mark.parametrize(
    ("code", "first", "error"),
    [
        (OPTIONAL + STEPS, "stdout", None),
        (OPTIONAL + STEPS, "stderr", None),
        (f"{OPTIONAL}{STEPS}\nraise ValueError('its own')", "stdout", "ValueError: its own"),
        (f"{OPTIONAL}{STEPS}\nraise ValueError('its own')", "stderr", "ValueError: its own"),
        (OPTIONAL + "flash_attn_9.attend()", "stdout", "ModuleNotFoundError: No module named 'flash_attn_9'"),
        (SWALLOWS.format(STEPS + "; step < 19 or {}['label']"), "stdout", "KeyError: 'label'"),
        (SWALLOWS.format(STEPS + "; step < 19 or {}['label']"), "stderr", "KeyError: 'label'"),
        (SWALLOWS.format(STEPS + "\n {}['label']"), "stdout", "KeyError: 'label'"),
        (SWALLOWS.format(STEPS + "\n {}['label']"), "stderr", "KeyError: 'label'"),
    ],
)
def test_the_order_in_which_two_pipes_are_read_does_not_choose_the_cause(tmp_path, code, first, error):
    channel = write(tmp_path, "", "records")
    environment = {**probe_environment(), CHANNEL_VARIABLE: str(channel), "PYTHONUNBUFFERED": ""}
    done = subprocess.run([sys.executable, write(tmp_path, code)], env=environment, capture_output=True, check=False)
    logged, header, last = done.stderr.rpartition(b"Traceback") if done.returncode else (done.stderr, b"", b"")
    output = done.stdout + done.stderr if first == "stdout" else logged + done.stdout + header + last
    log = replace(read_output([output], "output", project_catalogue().needles), streams="apart")
    report = report_with_records(log, list(Channel(str(channel)).read_new()), tmp_path, done.returncode, None)
    assert (report.verdict, report.cause and report.cause.error) == ("failure" if error else "no-failure", error)


def test_steps_after_an_error_clear_it_where_no_buffer_can_have_held_them(tmp_path):
    write(tmp_path, SWALLOWS.format("for name in ['extra']: {}[name]") + f"\n{STEPS}")
    streams = {"capture_output": False, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    assert run(tmp_path, sys.executable, "-u", "train.py", **streams)[1]["verdict"] == "no-failure"


BUFFERED = {**os.environ, "PYTHONUNBUFFERED": ""}
TRAINS = """\
import torch, traceback
model = torch.nn.Linear(2, 1)
def train(error=None):
    for step in range(9):
        model(torch.ones(2)).backward()
        say(f"step {step} loss {2 / (step + 1):.3f}")
    if error:
        raise error("no label")
"""


def test_errors_that_are_logged_before_more_of_a_silent_training_are_no_cause(tmp_path):
    retries = "try: train(KeyError)\nexcept KeyError: traceback.print_exc()\ntrain()"
    write(tmp_path, f"say = len\n{TRAINS}{OPTIONAL}{retries}")
    assert run(tmp_path, sys.executable, "train.py")[1]["verdict"] == "no-failure"


def test_an_error_that_ends_every_attempt_is_a_cause_though_buffered_steps_and_an_evaluation_follow(tmp_path):
    attempts = "for attempt in range(2):\n try: train(KeyError)\n except KeyError: traceback.print_exc()\n"
    write(tmp_path, f"say = print\n{TRAINS}{attempts}model(torch.ones(2))")
    done, report = run(tmp_path, sys.executable, "train.py", env=BUFFERED)
    assert (done.returncode, report["cause"] and report["cause"]["error"]) == (0, "KeyError: 'no label'")


@pytest.mark.parametrize(("afterwards", "error"), [("pass", "KeyError: 'no label'"), ("train()", None)])
def test_a_crash_that_a_function_swallows_is_a_cause_unless_training_goes_on(tmp_path, afterwards, error):
    main = f"def main():\n try: train(KeyError)\n except KeyError: traceback.print_exc()\n {afterwards}\nmain()"
    write(tmp_path, f"say = print\n{TRAINS}{main}")
    done, report = run(tmp_path, sys.executable, "train.py", env=BUFFERED)
    assert (done.returncode, report["cause"] and report["cause"]["error"]) == (0, error)


def test_standard_error_is_asked_for_only_where_it_was_not_read(tmp_path):
    [watched] = run(tmp_path, "sh", "-c", "exit 3")[1]["missing"]
    assert watched.startswith("Neither output stream")
    [pasted] = firstfault.diagnose_text("starting\n", exit_code=3).missing
    assert "2>&1" in pasted


def test_a_crash_that_the_script_swallows_is_a_cause(tmp_path):
    """Its steps were buffered, and so come after the traceback."""
    main = f"import traceback\ndef main():\n {STEPS}\n {{}}['label']\n"
    write(tmp_path, main + "if __name__ == '__main__':\n try: main()\n except Exception: traceback.print_exc()")
    done, report = run(tmp_path, sys.executable, "train.py", env=BUFFERED)
    assert (done.returncode, report["cause"]["error"]) == (0, "KeyError: 'label'")


@pytest.mark.parametrize(("name", "code"), [("tokenize", "import tokenize; tokenize.own"), ("token", "import inspect")])
def test_a_file_that_is_named_like_a_standard_module(tmp_path, bare_python, name, code):
    (tmp_path / "src").mkdir()
    write(tmp_path / "src", "own = 1", f"{name}.py")
    command = [bare_python, write(tmp_path / "src", code)]
    plain = subprocess.run(command, capture_output=True, text=True, check=False)
    done, _ = run(tmp_path, *command)
    assert (done.returncode, done.stderr.startswith(plain.stderr)) == (plain.returncode, True)


@pytest.mark.parametrize("path", ["missing/report.json", "."])
def test_a_report_that_cannot_be_written_is_refused_first(tmp_path, path):
    command = [*RUN, "--report", path, "--", "touch", "started"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, len(done.stderr.splitlines()), list(tmp_path.iterdir())) == (2, 1, [])


def test_a_warning_that_ranks_send_is_reported_once(tmp_path):
    channel = Channel(str(write(tmp_path, '{"cut short\n[1]\n{"firstfault-probe":1,"kind":"exception"}\n', "records")))
    place = Value("train.py:4 in main", path="train.py", line=4, function="main")
    check = "gradients-never-cleared"
    for _rank in range(2):
        channel.append(Record(check, "they pile up", 7, [("at", place)], level="warning").data())
    log = read_output([b"done\n"], "output", ())
    report = report_with_records(log, list(channel.read_new()), tmp_path, 0, None)
    assert (report.verdict, report.cause) == ("no-failure", None)
    assert [(each.id, each.step, each.location.line) for each in report.warnings] == [(check, 7, 4)]


NOTEBOOK = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

shell, shown = InteractiveShell.instance(), []
for cell in json.load(sys.stdin):
    with capture_output() as output:
        shell.run_cell(cell, store_history=True)
    shown.append(output.stdout)
json.dump(shown, sys.__stdout__)
"""


def test_a_notebook(tmp_path):
    cells = [
        "%load_ext firstfault_probe",
        "import torch\nmodel = torch.nn.Sequential(torch.nn.Linear(4, 2))",
        "model(torch.ones(3, 5))",
        # As in a kernel that has the probe alone.
        "import os, sys\nsys.modules['firstfault'] = None\nos.environ['PATH'] = ''",
        "model(torch.ones(3, 6))",
        "%unload_ext firstfault_probe",
        "model(torch.ones(3, 7))",
        "print(len(torch.nn.modules.module._global_parameter_registration_hooks), 'pydantic' in sys.modules)",
    ]
    (tmp_path / "temp").mkdir()
    write(tmp_path, "raise SystemExit('not the library')", "click.py")
    folder = Path(firstfault_probe.__file__).parents[1]
    environment = {
        **os.environ,
        "IPYTHONDIR": str(tmp_path),
        "TMPDIR": str(tmp_path / "temp"),
        "PYTHONPATH": str(folder),
    }
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True, "check": True}
    shown = json.loads(subprocess.run([sys.executable, "-c", NOTEBOOK], input=json.dumps(cells), **options).stdout)
    shown = [" ".join(each.split()) for each in shown]
    sentence = "`0` (Linear), built at Cell In[2]:2, was called with `input` (float32 [3, {}] on cpu)."
    assert shown[:2] == ["", ""]
    assert sentence.format(5) in shown[2]
    assert "Fix" in shown[2]
    assert f"firstfault: {sentence.format(6)}" in shown[4]
    assert "built at" not in shown[6]
    assert shown[7] == "0 False"
    assert not list((tmp_path / "temp").glob("firstfault-*"))
