"""A run in several processes gives what one process gives, and leaves none behind."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from firstfault_engine.analysis import forking
from firstfault_engine.analysis.inputs import recording_inputs
from lint.project import IMPORTS, MODEL, linter_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="lint forks only on Linux")

FILES = {
    "a_train.py": IMPORTS + "from tools import run\nrun(x, half=False)\n",
    "b_serve.py": IMPORTS + "import settings\nif settings.HALF:\n    Attention().half()(x)\n",
    "broken.py": "def f(:\n",
    "model.py": MODEL,
    "other.py": MODEL,
    "spare.py": MODEL,
    ".gitignore": "settings.py\n",
    "settings.py": "HALF = True\n",
    # Alone, `run` would bring fp16 to other.py. Its real caller is followed in another process.
    "tools.py": """
        import torch
        from other import Attention

        def run(x, half):
            return Attention().half()(x) if half else Attention()(x)
    """,
}


@pytest.fixture(autouse=True)
def fork_at_once(monkeypatch):
    monkeypatch.setattr(forking, "SECONDS_ALONE", 0)


def test_findings_fixes_and_inputs_are_those_of_one_process(tmp_path):
    def run(processes):
        with recording_inputs() as inputs:
            return linter_of(tmp_path, FILES).lint_paths([tmp_path], processes=processes), inputs

    (shared, shared_inputs), (alone, inputs) = run(3), run(1)
    found = [(Path(finding.path).name, finding.severity) for finding in shared.findings]
    assert found == [("model.py", "warning"), ("spare.py", "hint")]
    assert shared.findings[0].fixes[0].edits
    assert shared == alone
    assert shared_inputs.is_repeatable
    assert ("_saved_texts", (tmp_path / "settings.py",)) in shared_inputs.answers
    assert shared_inputs.answers.items() >= inputs.answers.items()


def test_results_come_in_order_from_processes_that_then_are_gone():
    def work(number):
        time.sleep(0.1 * (number == 0))
        return number, os.getpid()

    numbers, pids = zip(*forking.in_processes(work, range(9), 2), strict=True)
    assert numbers == tuple(range(9))
    assert len(set(pids) - {os.getpid()}) == 2
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)


def test_the_work_of_killed_processes_is_done_all_the_same():
    parent = os.getpid()

    def work(number):
        if number > 1 and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return number

    assert list(forking.in_processes(work, range(9), 2)) == list(range(9))


def test_an_error_is_raised_where_the_results_are_taken():
    with pytest.raises(ZeroDivisionError):
        list(forking.in_processes(lambda number: 1 / number, [2, 1, 0], 2))


def test_ctrl_c_ends_every_process_quietly():
    program = """if True:
        import os, signal, time
        from firstfault_engine.analysis import forking
        signal.signal(signal.SIGINT, signal.default_int_handler)
        forking.SECONDS_ALONE = 0
        try:
            list(forking.in_processes(lambda _: (os.write(1, b"."), time.sleep(600)), range(4), 2))
        except KeyboardInterrupt:
            print("interrupted")
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], start_new_session=True, **pipes) as run:
        assert run.stdout.read(2) == b".."
        os.killpg(run.pid, signal.SIGINT)
        assert run.communicate(timeout=60) == (b"interrupted\n", b"")  # a process that lived on would hold the pipes
