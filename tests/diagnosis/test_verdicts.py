"""A verdict of no failure is earned by progress, and never by a count of lines."""

import os

import pytest

from diagnosis.helpers import (
    OUT_OF_MEMORY,
    SHAPES,
    catalogue,
    cause_of,
    report_of,
    report_of_folder,
    steps,
    steps_of,
    torchrun_failure,
    traceback,
    watchdog,
)
from firstfault_engine.model.job_log import Unread
from firstfault_engine.pipeline import diagnose
from firstfault_engine.readers.files.reading import read_text

UNKNOWN = "ERROR: the frobnicator has no valve"


def chatter(count):
    return "".join(f"cleaning up {'x' * number}\n" for number in range(count))


@pytest.mark.parametrize("count", [14, 15, 39, 40, 500])
def test_output_after_a_caught_error_leaves_doubt_and_clears_nothing(count):
    cause = cause_of(traceback(SHAPES, caught=True), chatter(count))
    assert (cause.id, cause.confidence) == ("linear-shape-mismatch", "likely")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "converted 1/90 files\nconverted 2/90 files"),
        ("wrote shard 7", "wrote shard 8\nwrote shard 9"),
        ("", "2026-01-06 10:00:10 INFO served 12 requests\n2026-01-06 10:00:20 INFO served 3 requests"),
    ],
    ids=["counts", "began-before", "keeps-time"],
)
@pytest.mark.parametrize("error", [traceback(SHAPES, caught=True), UNKNOWN], ids=["traceback", "message"])
def test_a_loop_that_goes_on_is_progress(before, error, after):
    assert report_of(before, error, after).verdict == "no-failure"


@pytest.mark.parametrize(
    "after",
    [
        "".join(f"rank {rank}/8 shutting down\n" for rank in range(8)),
        "".join(f"2026-01-06 10:00:{number}0 retrying in {number} s\n" for number in range(1, 5)),
        "".join(f"| {gpu} NVIDIA A100 | {gpu}/80 GiB |\n" for gpu in range(8)),
    ],
    ids=["goodbyes", "retries", "table"],
)
def test_lines_that_only_repeat_are_not(after):
    assert report_of(traceback(SHAPES, caught=True), after).verdict == "failure"


def test_an_unknown_error_with_no_progress_after_it_is_named():
    report = report_of(steps(1, 5), UNKNOWN, "(base) jo@node:~$")
    assert (report.verdict, report.cause) == ("inconclusive", None)
    assert "job.log, line 6" in report.missing[0] and "no valve" in report.missing[0]


@pytest.mark.parametrize(
    "words",
    ["Error in rule train:\n    jobid: 3", "Container killed by YARN for exceeding limits", "Failed to open the index"],
)
def test_a_sentence_about_trouble_counts_only_as_the_last_words(words):
    assert report_of(steps(1, 5), words).verdict == "inconclusive"
    assert not report_of(words, "building the model").shows_trouble


@pytest.mark.parametrize(
    "log",
    [
        [UNKNOWN, steps(1, 5)],
        [steps(1, 5), UNKNOWN, "Training complete"],
        [steps(1, 5), UNKNOWN, steps(6, 9), UNKNOWN],
        ["ERROR: pip's dependency resolver does not know all packages", "Successfully installed timm-1.0.9"],
        [steps(1, 5), "mean absolute error: 0.0312 on the held-out set"],
        [UNKNOWN, "building the model"],
        [steps(1, 5), "wandb: ERROR Error while calling W&B API: context deadline exceeded"],
    ],
    ids=["trained", "finished", "routine", "installed", "a-measure", "shrugged-off", "a-trackers"],
)
def test_an_unknown_error_that_the_job_got_past(log):
    assert not report_of(*log).shows_trouble


@pytest.mark.parametrize(
    ("error", "verdict"), [(traceback(OUT_OF_MEMORY, caught=True), "failure"), (UNKNOWN, "inconclusive")]
)
def test_a_finish_does_not_excuse_the_jobs_own_error_after_it(error, verdict):
    assert report_of(steps(1, 5), "Training complete", error).verdict == verdict


def test_an_exit_code_of_0_settles_it():
    assert report_of(UNKNOWN, exit_code=0).verdict == "no-failure"


def test_an_input_that_could_not_be_read_is_never_counted_as_healthy():
    job = read_text(steps(1, 5) + "Training complete\n", "job.log", catalogue().needles)
    job.unread.append(Unread("rank1.7z", "is in a format that cannot be read"))
    report = diagnose(job, catalogue())
    assert report.verdict == "inconclusive"
    assert "rank1.7z is in a format" in report.missing[0]


def test_a_traceback_in_sampled_text_is_cleared_only_by_a_finish():
    log = steps(1, 9), "Sample:", traceback(OUT_OF_MEMORY), steps(10, 19)
    assert report_of(*log, "Training complete").verdict == "no-failure"
    assert report_of(*log).verdict == "failure"
    assert report_of(*log, "Done").verdict == "failure"


def test_python_flushes_before_a_scripts_traceback_and_not_before_a_modules():
    runner = '  File "<frozen runpy>", line 198, in _run_module_as_main\n  File "/app/train.py"'
    crash = traceback(OUT_OF_MEMORY).replace('  File "/app/train.py"', runner, 1)
    assert report_of(steps(1, 9), crash, steps(10, 600), "Training complete").verdict == "failure"


def test_a_survived_error_does_not_hide_the_crashed_run_of_a_sweep():
    log = steps(1, 9), traceback(SHAPES), steps(1, 600), traceback(OUT_OF_MEMORY, caught=True), steps(601, 610)
    assert cause_of(*log).id == "linear-shape-mismatch"


def test_the_candidates_that_lost_are_listed_with_the_reason():
    missing = "FileNotFoundError: [Errno 2] No such file or directory: 'vocab.json'"
    survived = steps(1, 5), traceback(OUT_OF_MEMORY, caught=True), steps(6, 20)
    report = report_of(*survived, traceback(SHAPES, rank=2), watchdog(0), traceback(missing, rank=0), watchdog(1))
    reasons = {each.id: each.reason for each in report.alternatives}
    assert report.cause and report.cause.id == "linear-shape-mismatch"
    assert "went on" in reasons["cuda-out-of-memory"]
    assert "already timed out" in reasons["file-not-found"]


def test_a_crash_comes_after_the_last_logged_step_and_a_nan_at_its_own():
    crash, nan = cause_of(steps(1, 4), traceback(SHAPES)), cause_of(steps(1, 4), "step 5 loss nan\nstep 6 loss nan")
    assert (crash.step, crash.is_after_step, nan.step, nan.is_after_step) == (4, True, 5, False)


def launch(folder, minute, ranks, ending=""):
    return {
        f"{folder}/attempt_0/{local}/stdout.log": steps(1, 5, f"2026-01-06 10:{minute}:00 [rank {rank}] ") + ending
        for local, rank in enumerate(ranks)
    }


def test_two_runs_in_one_log_dir_are_told_apart(tmp_path):
    files = launch("none_zzzzzzzz", 10, [0, 1], traceback(SHAPES)) | launch("none_aaaaaaaa", 20, [0, 1])
    report = report_of_folder(tmp_path, files)
    assert report.verdict == "no-failure"
    assert [(other.name[-13:], other.verdict) for other in report.other_jobs] == [("none_zzzzzzzz", "failure")]


def test_two_nodes_in_one_log_dir_are_one_run(tmp_path):
    files = launch("none_zzzzzzzz", 10, [0, 1], traceback(SHAPES)) | launch("none_aaaaaaaa", 20, [2, 3])
    report = report_of_folder(tmp_path, files | {"console.log": torchrun_failure(1, 1)})
    assert (report.verdict, report.other_jobs) == ("failure", [])


def test_a_later_launch_with_no_ranks_or_clocks_is_known_by_its_steps_or_its_empty_file(tmp_path):
    old = {"none_zzzzzzzz/attempt_0/0/stdout.log": steps(1, 8) + traceback(SHAPES)}
    new = {"none_aaaaaaaa/attempt_0/0/stdout.log": steps(1, 10), "none_aaaaaaaa/attempt_0/0/stderr.log": ""}
    assert report_of_folder(tmp_path, old | new).verdict == "failure"  # perhaps two nodes, copied together
    os.utime(tmp_path / next(iter(old)), (0, 1e9))
    assert report_of_folder(tmp_path).verdict == "no-failure"
    (tmp_path / "none_aaaaaaaa/attempt_0/0/stderr.log").unlink()
    assert report_of_folder(tmp_path).verdict == "failure"
    assert report_of_folder(tmp_path, {next(iter(new)): steps(1, 80)}).verdict == "no-failure"


@pytest.mark.parametrize(("start", "verdict"), [("100003", "failure"), ("101500", "no-failure")])
def test_a_trackers_run_folders_are_one_job_only_if_they_began_together(tmp_path, start, verdict):
    files = {
        "wandb/run-20260106_100000-abc/files/output.log": steps(1, 5) + traceback(SHAPES),
        f"wandb/run-20260106_{start}-def/files/output.log": steps(1, 5),
    }
    assert report_of_folder(tmp_path, files).verdict == verdict


def test_of_a_job_array_the_first_task_that_failed_is_reported(tmp_path):
    report = report_of_folder(tmp_path, {"slurm-44_0.out": traceback(SHAPES), "slurm-44_1.out": steps(1, 5)})
    assert (report.verdict, [other.name for other in report.other_jobs]) == ("failure", ["job 44_1"])


@pytest.mark.parametrize("error", [traceback(OUT_OF_MEMORY, caught=True), "Exit code: 137", OUT_OF_MEMORY])
@pytest.mark.parametrize("echo", ["Training ended", "Evaluation complete", "Run finished with errors"])
def test_a_finish_straight_after_an_error_is_only_an_echo(error, echo):
    assert report_of(steps(1, 30), error, echo).verdict == "failure"


@pytest.mark.parametrize("count", [100, 3000])
def test_the_next_commands_progress_does_not_clear_a_crash(count):
    crash = traceback("KeyError: 'labels'").replace("torch/nn", "yaml")
    bar = "".join(f"Predicting: 1%|# | {done}/9000 [00:01<01:00, 9.00it/s]\n" for done in range(count))
    assert cause_of(crash, bar).id == cause_of(steps(1, 9), crash, bar).id == "missing-key"
    assert cause_of(steps(1, 9), crash, steps(1, count)).id == "missing-key"


def test_a_traceback_that_is_introduced_as_generated_text_is_cleared_by_any_step():
    log = steps(1, 9), "Completion:", traceback(OUT_OF_MEMORY)
    assert report_of(*log, steps(10, 12)).verdict == "no-failure"
    assert report_of(*log).verdict == "failure"


def test_a_ranks_own_steps_clear_its_error_among_many_ranks():
    ranks = list(range(64))
    caught = traceback("OSError: image file is truncated", rank=2, caught=True)
    waits = (watchdog(rank) for rank in ranks if rank != 3)
    cause = cause_of(steps_of(ranks, 1, 2), caught, steps_of(ranks, 3, 5), *waits)
    assert (cause.id, cause.rank) == ("rank-silent", 3)
