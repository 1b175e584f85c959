"""What a job lived through is not its cause, and raises no alarm."""

from pathlib import Path

import pytest

from diagnosis.helpers import (
    OUT_OF_MEMORY,
    PEER_CLOSED,
    SHAPES,
    SITE,
    cause_of,
    prefixed,
    report_of,
    report_of_folder,
    steps,
    torchrun_failure,
    traceback,
    watchdog,
)

BANNER = (
    "W0611 {}.000000 4100 torch/distributed/run.py:793] Setting OMP_NUM_THREADS environment variable for each process"
)
RESTART = (
    "I0611 10:15:06.000000 4100 api.py:875] [default] Worker group FAILED. 2/3 attempts left; will restart worker group"
)
SKIPPED = "could not read sample 71: OSError: image file is truncated (4 bytes not processed)"
IN_LIBRARY = traceback("BrokenPipeError: [Errno 32] Broken pipe", caught=True).replace("/app", f"{SITE}/torch")


@pytest.mark.parametrize(
    "log",
    [
        [steps(1, 5), traceback(OUT_OF_MEMORY, caught=True), steps(6, 9)],
        [steps(1, 5), "Exception ignored in: <function _Iter.__del__ at 0x7f>", traceback(SHAPES, caught=True)],
        [prefixed("W0611 10:14:02.118000 77 torch/_dynamo/convert_frame.py:1125] ", traceback(SHAPES))],
        [steps(1, 5), f"WARNING: {OUT_OF_MEMORY} Skipping this batch."],
        [steps(1, 5), SKIPPED, steps(6, 9), SKIPPED],
        [steps(1, 5), f"[skip] failed to score model 3: {OUT_OF_MEMORY}"],
        [steps(1, 5), "Training finished", IN_LIBRARY],
        [traceback("ModuleNotFoundError: No module named 'gpustat'").replace("torch/nn", "setuptools"), steps(1, 600)],
        [steps(1, 5), "NaN detected in the gradients", steps(6, 9)],
        ["if torch.isnan(loss):", '    raise RuntimeError("CUDA out of memory. Tried to allocate more")', steps(1, 5)],
        [steps(1, 5), f"completion: {traceback(SHAPES)!r}"],
        ["check_for_nan_in_loss ........ True", "logging_nan_inf_filter=True", "error_if_nonfinite: True"],
        ["inputs has_nan=False has_inf=False", "no NaN found in the weights", "NaN count: 0"],
    ],
    ids=[
        "caught", "ignored", "suppressed", "skipped", "routine", "tagged-skip", "at-shutdown", "helper-script",
        "recovered-nan", "printed-source", "generated-text", "settings", "negative-checks",
    ],
)  # fmt: skip
def test_a_healthy_run_that_looks_alarming(log: list[str]) -> None:
    assert not report_of(*log).shows_trouble


@pytest.mark.parametrize(
    "after",
    [steps(1, 80), " 12%|█▏        | 120/1000 [01:00<07:20,  2.00it/s]", "Training finished", "Exit Status: 0"],
    ids=["buffered-output", "closing-bar", "echo", "footer"],
)
def test_what_follows_an_uncaught_exception_does_not_undo_it(after: str) -> None:
    report = report_of(traceback(SHAPES), after)
    assert (report.verdict, report.state) == ("failure", "failed")


def test_a_survived_error_is_noted() -> None:
    report = report_of(steps(1, 5), traceback(OUT_OF_MEMORY, caught=True), steps(6, 9))
    assert [note for note in report.notes if "went on after an error" in note and "job.log, line 11" in note]


def test_a_survived_error_does_not_explain_a_later_one() -> None:
    report = report_of(steps(1, 5), traceback(OUT_OF_MEMORY, caught=True), steps(6, 20), traceback(SHAPES))
    assert report.cause and (report.cause.id, report.cause.step) == ("linear-shape-mismatch", 20)
    assert report.collateral == []


def test_a_survived_error_does_not_explain_a_later_hang() -> None:
    log = steps(1, 5), traceback(SHAPES, rank=1, caught=True), steps(6, 50), watchdog(0), watchdog(1)
    assert report_of(*log).verdict == "inconclusive"


def test_a_caught_error_explains_the_vague_one_raised_after_it() -> None:
    assert (
        cause_of(traceback(OUT_OF_MEMORY, caught=True), traceback("RuntimeError: gave up")).id == "cuda-out-of-memory"
    )


def test_the_last_error_message_before_a_failed_exit_is_a_lead() -> None:
    cause = cause_of("ERROR: no dataset is named wiki2", torchrun_failure(0, 1))
    assert (cause.id, cause.category, cause.confidence) == ("logged-error", "data", "possible")
    assert cause.fix[0].startswith("Search the program for the text of this message")


@pytest.mark.parametrize(
    ("log", "exit_code", "verdict", "state"),
    [
        (steps(1, 5), None, "no-failure", "running"),
        (steps(1, 5), 0, "no-failure", "finished"),
        (steps(1, 5) + "Training complete", None, "no-failure", "finished"),
        (steps(1, 5), 1, "inconclusive", "failed"),
        (steps(1, 5), 137, "failure", "failed"),
        (steps(1, 5) + "step 6 loss nan\nstep 7 loss nan\n", 0, "failure", "finished"),
    ],
)
def test_the_state_of_a_job(log: str, exit_code: int | None, verdict: str, state: str) -> None:
    report = report_of(log, exit_code=exit_code)
    assert (report.verdict, report.state) == (verdict, state)


def test_the_last_attempt_of_an_elastic_job_is_judged() -> None:
    report = report_of(steps(1, 5), traceback(SHAPES, rank=1), RESTART, steps(4, 9))
    assert report.verdict == "no-failure"
    assert [other.verdict for other in report.other_jobs] == ["failure"]


def test_a_restart_that_has_shown_nothing_yet_hides_nothing() -> None:
    assert cause_of(steps(1, 5), traceback(SHAPES, rank=1), RESTART, "Stopping worker group").rank == 1


def test_what_the_old_workers_say_as_they_are_stopped_is_not_the_new_attempts() -> None:
    dying = steps(1, 5), RESTART, traceback(PEER_CLOSED, rank=1)
    assert report_of(*dying, "[default] Rendezvous'ing worker group", steps(6, 9)).verdict == "no-failure"
    assert report_of(*dying, "[default] Rendezvous'ing worker group").verdict == "inconclusive"


def test_a_node_that_logs_no_steps_restarted_with_the_one_that_does(tmp_path: Path) -> None:
    failed = torchrun_failure(1, 1).partition("Traceback")[0]
    first = steps(1, 5) + traceback(PEER_CLOSED, rank=1) + failed + steps(1, 9)
    second = traceback(SHAPES, rank=5) + failed
    assert report_of_folder(tmp_path, {"a.log": first, "b.log": second}).verdict == "no-failure"
    again = second + traceback(OUT_OF_MEMORY, rank=5) + failed
    cause = report_of_folder(tmp_path, {"b.log": again}).cause
    assert cause and cause.id == "cuda-out-of-memory"


def test_runs_appended_to_one_file_are_not_merged() -> None:
    first = BANNER.format("10:00:00"), steps(1, 5), "step 6 loss nan", traceback(SHAPES, rank=1), torchrun_failure(1, 1)
    report = report_of(*first, BANNER.format("11:00:00"), traceback(OUT_OF_MEMORY, rank=0), torchrun_failure(0, 1))
    assert report.cause and (report.cause.id, report.cause.rank) == ("cuda-out-of-memory", 0)
    assert (len(report.other_jobs), report.metrics) == (1, [])


def test_two_nodes_appended_to_one_file_are_one_job() -> None:
    first = BANNER.format("10:00:00"), traceback(SHAPES, rank=1), torchrun_failure(1, 1)
    report = report_of(*first, BANNER.format("10:00:01"), watchdog(2), torchrun_failure(2, -6, local_rank=0))
    assert report.cause and (report.cause.rank, report.other_jobs) == (1, [])


def test_of_several_slurm_jobs_the_newest_is_reported(tmp_path: Path) -> None:
    files = {
        "slurm-998.out": traceback(SHAPES),
        "slurm-1003.out": steps(1, 5),
        "slurm-1003.err": traceback(OUT_OF_MEMORY),
    }
    report = report_of_folder(tmp_path, files)
    assert report.cause and (report.cause.id, report.cause.step) == ("cuda-out-of-memory", 5)
    assert [(other.name, other.verdict) for other in report.other_jobs] == [("job 998", "failure")]


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("ln input: has_nan=False has_inf=True\nln output: has_nan=True has_inf=False", "layernorm-inf-input"),
        ("LayerNorm in | NaN: no | Inf: yes\nLayerNorm out | NaN: yes | Inf: no", "layernorm-inf-input"),
        ("scores isinf: tensor(True)\nsoftmax isnan: tensor(True)", "attention-fp16-overflow"),
        ("hidden nan_count=12", "nan-in-tensor"),
        ("torch.isnan(hidden).any(): True", "nan-in-tensor"),
        ("Found NaN in decoder.3", "nan-in-tensor"),
        ("hidden contains NaN values", "nan-in-tensor"),
        ("tensor([[nan, nan, nan]], dtype=torch.float16)", "nan-in-tensor"),
        ("block 4 output: num_infs: 3", "activation-overflow"),
    ],
)
def test_peoples_own_checks(log: str, expected: str) -> None:
    assert cause_of(log).id == expected


def test_a_nan_comes_before_the_interrupt_or_the_guard_that_ended_the_run() -> None:
    nan = steps(1, 5) + "step 6 loss nan\nstep 7 loss nan\n"
    for ending in ("KeyboardInterrupt", "FloatingPointError: loss is not finite"):
        cause = cause_of(nan, traceback(ending))
        assert (cause.id, cause.step) == ("nan-loss", 6)


def test_a_nan_does_not_explain_running_out_of_memory() -> None:
    report = report_of(steps(1, 5), "step 6 loss nan\nstep 7 loss nan", traceback(OUT_OF_MEMORY))
    assert report.cause and report.cause.id == "cuda-out-of-memory"
    assert any("metric had gone wrong" in note for note in report.notes)


def test_a_job_that_was_preempted_and_went_on_has_not_failed() -> None:
    notice = "slurmstepd: error: *** JOB 71 ON n1 CANCELLED AT 2025-06-11T12:00:00 DUE TO PREEMPTION ***"
    assert report_of(steps(1, 9), notice, steps(10, 12)).verdict == "failure"
    assert report_of(steps(1, 9), notice, steps(5, 90)).verdict == "no-failure"


def test_a_step_cancelled_after_the_training_finished_is_no_failure() -> None:
    notice = "slurmstepd: error: *** STEP 71.0 ON n1 CANCELLED AT 2025-06-11T12:00:00 ***"
    assert report_of(steps(1, 9), notice).verdict == "failure"
    assert report_of(steps(1, 9), "Training complete", notice).verdict == "no-failure"


def test_one_crashed_run_of_a_sweep_is_a_failure_and_a_rerun_is_not() -> None:
    def run(rate: str) -> str:
        return f"loading the data\nbuilding the model\nrate {rate}\n"

    crashed = run("0.1") + steps(1, 9) + traceback(SHAPES)
    assert report_of(crashed, run("0.2"), steps(1, 600)).verdict == "failure"
    rerun = report_of(crashed, run("0.1"), steps(1, 600))
    assert (rerun.verdict, len(rerun.other_jobs)) == ("no-failure", 1)


def test_a_restart_that_torchrun_does_not_announce() -> None:
    attempt = steps(1, 5) + traceback(SHAPES, rank=1) + torchrun_failure(1, 1).partition("Traceback")[0]
    assert report_of(attempt).verdict == "failure"
    assert report_of(attempt, steps(1, 9)).verdict == "no-failure"
    assert cause_of(attempt, steps(1, 9), traceback(OUT_OF_MEMORY, rank=0), torchrun_failure(0, 1)).rank == 0


@pytest.mark.parametrize("rank", [None, 1])
def test_an_error_that_was_handled_once_still_fails_the_job_when_it_is_not(rank: int | None) -> None:
    cause = cause_of(steps(1, 5), traceback(SHAPES, caught=True), steps(6, 15), traceback(SHAPES, rank=rank))
    assert (cause.id, cause.step, cause.rank) == ("linear-shape-mismatch", 15, rank)


def test_a_crash_that_a_later_command_ran_past_is_reported_with_doubt() -> None:
    bar = "".join(f" {step}%|#  | {step}/100 [00:{step:02}<01:00,  1.00it/s]\n" for step in range(1, 40))
    report = report_of(traceback(SHAPES), bar)
    assert report.cause and report.cause.confidence == "likely"
    assert any("may have been a rerun" in note for note in report.notes)


@pytest.mark.parametrize(
    "alarm",
    [
        "run.sh: line 20: 4412 Terminated              nvidia-smi -l 5",
        "run.sh: line 20: 4412 Killed                  tensorboard --logdir runs",
        "Error loading state: [Errno 2] No such file or directory: 'last.pt'. Starting from scratch.",
        "Fused kernels will not be enabled.\n" + traceback("ModuleNotFoundError: No module named 'apex'", caught=True),
    ],
)
def test_what_a_job_shrugs_off_before_its_first_step(alarm: str) -> None:
    assert not report_of(alarm, "reading the data", "building the model", "compiling").shows_trouble


def test_a_requeued_job_that_trains_again_has_not_failed() -> None:
    notice = "slurmstepd: error: *** JOB 71 ON n1 CANCELLED AT 2025-06-11T12:00:00 DUE TO JOB REQUEUE ***"
    assert report_of(steps(1, 9), notice, steps(10, 14)).verdict == "failure"
    assert report_of(steps(1, 9), notice, steps(8, 14)).verdict == "no-failure"
    assert report_of(steps(1, 9), notice, steps(8, 14), "Training complete").verdict == "no-failure"


def test_an_interrupt_does_not_bear_out_an_error_that_was_only_printed() -> None:
    printed = "one of the variables needed for gradient computation has been modified by an inplace operation"
    cause = cause_of(printed, traceback("KeyboardInterrupt"))
    assert (cause.id, cause.confidence) == ("modified-in-place", "likely")
    assert cause_of("tensor([nan, nan])", printed, traceback("KeyboardInterrupt")).id == "nan-in-tensor"


@pytest.mark.parametrize("last_step", [30, 600])
def test_a_run_that_resumes_after_a_crash_is_a_new_run(last_step: int) -> None:
    report = report_of(steps(1, 25), traceback(SHAPES), "Resuming from out/step-20", steps(21, last_step))
    assert (report.verdict, [other.verdict for other in report.other_jobs]) == ("no-failure", ["failure"])


def test_the_crashed_runs_own_word_of_resuming_may_be_flushed_after_it() -> None:
    bar = "".join(f" {step}%|#  | {step}/100 [00:{step:02}<01:00,  1.00it/s]\n" for step in range(21, 30))
    assert cause_of(bar, traceback(SHAPES), "Resuming from out/step-20", steps(21, 29)).confidence == "confirmed"


def test_steps_that_count_afresh_after_a_crash_may_be_a_rerun() -> None:
    report = report_of(steps(1, 25), traceback(SHAPES), steps(1, 9))
    assert report.cause and report.cause.confidence == "likely"
    assert any("may have been a rerun" in note for note in report.notes)


def test_a_different_crash_further_down_is_pointed_out() -> None:
    output = "".join(f"reading the shard {'x' * number}\n" for number in range(40))
    report = report_of(traceback(SHAPES), output, traceback(OUT_OF_MEMORY))
    assert report.cause and (report.cause.id, report.cause.confidence) == ("linear-shape-mismatch", "likely")
    assert any("later run: OutOfMemoryError" in note for note in report.notes)
    assert cause_of(traceback(SHAPES), traceback(OUT_OF_MEMORY)).confidence == "confirmed"


def test_a_start_up_error_is_over_once_a_later_command_trains() -> None:
    crash = traceback("KeyError: 'rate'").replace("torch/nn", "yaml")
    bar = "".join(f" {step}%|#  | {step}/100 [00:{step:02}<01:00,  1.00it/s, loss=2.{step}]\n" for step in range(1, 40))
    assert report_of(crash, bar).verdict == "no-failure"
    assert report_of(crash, bar.replace("loss", "files")).verdict == "failure"


def test_an_error_that_a_ray_actor_logged_and_wrote_on_after() -> None:
    logged = prefixed("(Scorer pid=71) ", traceback(SHAPES, caught=True) + "ERROR: could not score item 4")
    assert report_of(logged).verdict == "failure"
    assert report_of(logged, "(Scorer pid=71) scoring item 5").verdict == "no-failure"


def test_the_threads_of_an_experiment_tracker_fail_no_job() -> None:
    thread = (
        "Exception in thread Thread-3:\nTraceback (most recent call last):\n"
        '  File "/usr/lib/python3.11/threading.py", line 1045, in _bootstrap_inner\n    self.run()\n'
        f'  File "{SITE}/wandb/sdk/interface/router.py", line 70, in message_loop\n    self._read()\nEOFError\n'
    )
    assert report_of(steps(1, 5), thread).verdict == "no-failure"
    assert report_of(steps(1, 5), thread.replace(f"{SITE}/wandb", "/app")).verdict == "failure"


def test_with_no_rendezvous_line_lost_peers_are_the_old_workers() -> None:
    failed = steps(1, 5), traceback(SHAPES, rank=0), RESTART
    assert report_of(*failed, traceback(PEER_CLOSED, rank=1), steps(6, 9)).verdict == "no-failure"
    assert cause_of(*failed, traceback(PEER_CLOSED, rank=1)).id == "linear-shape-mismatch"
    assert cause_of(*failed, traceback(OUT_OF_MEMORY, rank=1), steps(6, 7)).id == "cuda-out-of-memory"
