import os
import re
import subprocess
import time

import pytest

from firstfault.api.follow import inputs
from firstfault.api.follow import watch as watch_module
from firstfault.api.follow.loop import follow
from firstfault.api.follow.watch import Watch
from firstfault_engine.errors import InputError
from reading.helpers import FAILED_RUN, catalogue, falling, steps


class Job:
    """A watched job, with a clock that the test turns."""

    def __init__(self, name="job.log"):
        self.now, self.name = 0.0, name
        self.watch = Watch(catalogue(), clock=lambda: self.now)

    def prints(self, text, every=1.0):
        """The first report, if the watch gave one meanwhile."""
        reports = []
        for line in text.splitlines(keepends=True):
            self.now += every
            self.watch.feed(self.name, line.encode())
            reports.append(self.watch.check())
        return next(filter(None, reports), None)

    def waits(self, seconds):
        self.now += seconds
        return self.watch.check()


def test_nan_loss_is_reported_once_it_lasts():
    job = Job()
    assert job.prints(steps([2.5, "nan", "nan", 2.4, "nan", "nan"])) is None
    report = job.prints(steps(["nan"], start=7))
    assert (report.verdict, report.cause.category, report.cause.step) == ("failure", "numerics", 5)


def test_exception_is_reported_unless_the_next_step_comes():
    job = Job()
    handled = 'Traceback (most recent call last):\n  File "data.py", line 9, in fetch\nKeyError: 7\n'
    assert job.prints(steps(falling(6))) is job.prints(handled, every=0) is job.waits(1) is None
    assert job.prints(steps(falling(9), start=7)) is None
    job.prints(FAILED_RUN, every=0)
    assert job.waits(5).cause.category == "shape"


def test_healthy_output_is_not_diagnosed(monkeypatch):
    job = Job()
    with monkeypatch.context() as patch:
        patch.setattr(watch_module, "report_on", None)
        assert job.prints(steps(falling(500))) is None
    report = job.watch.finish(exit_code=0)
    assert (report.verdict, report.last_step) == ("no-failure", 500)


def test_unfinished_last_line_is_read_at_the_end():
    job = Job()
    job.watch.feed("job.log", FAILED_RUN.rstrip().encode())
    assert job.watch.finish(exit_code=1).cause.category == "shape"


@pytest.mark.parametrize(
    ("every", "last_words", "still_running", "stalled"),
    [
        (0.1, "", 25, 35),
        (20, "", 500, 700),
        (0.1, "Saving a checkpoint\n", 500, 700),
        (0.1, "***** Running Evaluation *****\n  Num examples = 900\n  Batch size = 8\n", 500, 700),
        (0.1, "[rank0]: Evaluating\n[rank1]: step 10 loss 1.5\n", 500, 700),
    ],
)
def test_stall_is_judged_by_the_jobs_own_pace(every, last_words, still_running, stalled):
    job = Job()
    assert job.prints(steps(falling(10)) + last_words, every) is job.waits(still_running) is None
    report = job.waits(stalled - still_running)
    assert (report.verdict, report.state, report.last_step) == ("inconclusive", "stalled", 10)
    assert "py-spy dump" in report.missing[0]
    assert "firstfault probe --stacks" in report.missing[1]
    assert job.prints(steps([1.5], start=11)) is None


def test_a_slow_phase_ends_with_the_next_step():
    job = Job()
    job.prints(steps(falling(10)) + "Saving a checkpoint\n" + steps([1.5], start=11), 0.1)
    assert job.waits(35).state == "stalled"


def test_pace_of_earlier_output_comes_from_its_timestamps():
    job = Job()
    job.watch.feed("job.log", steps(falling(9), "2025-04-24 01:17:0{step},000 step {step} loss {value}").encode())
    assert job.waits(20) is None
    assert job.waits(20).state == "stalled"


def test_steps_that_came_at_once_set_a_pace_only_if_they_were_seen_to_come():
    for is_live in (True, False):
        job = Job()
        if is_live:
            job.waits(2)
        for start in range(1, 30, 5):
            job.now += 0.01
            job.watch.feed("job.log", steps(falling(5), start=start).encode())
        assert (job.waits(40) is not None) == is_live


def test_single_burst_of_quick_steps_sets_a_pace():
    job = Job()
    job.waits(2)
    job.watch.feed("job.log", steps(falling(5)).encode())
    assert job.waits(40).state == "stalled"


def test_ranks_reporting_one_slow_step_set_no_pace():
    job = Job()
    job.prints(steps(range(8), "[rank{value}]: step 1 loss 2.5"), every=0.3)
    assert job.waits(200) is None


def test_finished_job_is_not_stalled():
    job = Job()
    job.prints(steps(falling(10)) + "Training finished\n")
    assert job.waits(9999) is None
    assert job.watch.check_ended().state == "finished"


@pytest.mark.parametrize("name", ["job.log", "slurm-771.out"])
def test_printed_command_dumps_each_rank_once(tmp_path, name):
    job = Job(name)
    job.prints(steps(falling(10)))
    command = re.search("`(.*?)`", job.waits(99).missing[0])[1]
    assert command.startswith("srun --overlap --jobid 771 ") == name.startswith("slurm")
    # A stand-in for /proc and for py-spy: the machine's real processes are not this test's to stop and look at.
    for pid, library, comm in [
        (11, "libtorch_cpu", "python"),
        (12, "libtorch_cpu", "pt_data_worker"),
        (13, "libc", "sh"),
    ]:
        process = tmp_path / "proc" / str(pid)
        process.mkdir(parents=True)
        for file, text in {
            "maps": library,
            "comm": comm,
            "environ": "LOCAL_RANK=1\0RANK=5\0SLURM_JOB_ID=771\0",
        }.items():
            (process / file).write_text(text)
    for tool, script in {"py-spy": 'echo "$@"', "srun": 'shift 5; SLURM_JOB_ID=771 exec "$@"'}.items():
        (tmp_path / tool).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / tool).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(["sh", "-c", command.replace("/proc/", "./proc/")], cwd=tmp_path, env=environment, check=True)
    assert (
        tmp_path / "stacks.txt"
    ).read_text() == f"Stack of rank 5 (host {os.uname().nodename}, pid 11):\ndump --pid 11\n"


def follow_while(paths, *actions):
    """Does one action between each two looks at the files."""
    pending, deadline = list(actions), time.monotonic() + 60

    def should_stop():
        if pending:
            pending.pop(0)()
        return time.monotonic() > deadline

    report = follow(paths, catalogue(), should_stop)
    assert time.monotonic() < deadline
    return report


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_rotation_loses_no_line(tmp_path):
    log = tmp_path / "train.log"

    def rotate():
        append(log, steps(["nan"], start=6))
        log.rename(tmp_path / "train.log.1")
        log.write_text(steps(["nan", "nan"], start=7))

    assert follow_while([tmp_path], lambda: log.write_text(steps(falling(5))), *[list] * 8, rotate).cause.step == 6


@pytest.mark.parametrize("length", [3, 30])
def test_rewritten_file_is_read_from_its_start(tmp_path, length):
    log = tmp_path / "train.log"
    log.write_text(steps(falling(9)))
    cause = follow_while([log], list, lambda: log.write_text(steps(["nan"] * length, start=10))).cause
    assert (cause.step, cause.evidence[0].line) == (10, 1)


def test_new_rank_file_is_picked_up(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "RESCAN_SECONDS", 0)
    (tmp_path / "rank0.log").write_text(steps(falling(5)))
    cause = follow_while([tmp_path], list, lambda: (tmp_path / "rank3.log").write_text(steps(["nan"] * 3))).cause
    assert cause.rank == 3


def test_pipe_is_reported_on_while_it_is_open_or_when_it_closes():
    for text, closes, verdict in [(steps([2.5, *["nan"] * 3]), False, "failure"), (steps([2.5]), True, "no-failure")]:
        read_end, write_end = os.pipe()
        with open(read_end, "rb") as reader, open(write_end, "wb", buffering=0) as writer:
            writer.write(text.encode())
            assert follow_while(reader, writer.close if closes else list).verdict == verdict


def test_follow_stops_when_told_and_refuses_what_cannot_grow(tmp_path):
    assert follow([tmp_path], catalogue(), lambda: True).verdict == "no-failure"
    (tmp_path / "a.gz").write_bytes(b"")
    (tmp_path / "a.log").write_bytes(bytes(range(256)))
    for name, cause in [("a.gz", "cannot be followed"), ("missing.log", "no such file"), ("a.log", "binary")]:
        with pytest.raises(InputError, match=cause):
            follow([tmp_path / name], catalogue())
