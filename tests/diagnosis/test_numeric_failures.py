"""Losses, gradient norms and loss scales that go wrong, and the healthy runs that look like them."""

import math
from collections.abc import Iterable
from pathlib import Path

import pytest

from diagnosis.helpers import cause_of, report_of, report_of_folder, steps, steps_of

NAN = math.nan
FALLING = [round(0.5 + 2.5 * 0.9**index, 3) for index in range(30)]
CLIMB = [6.2, 5.7, 7.2, 13.5, 152.5, 547.9, 520.6, 472.6]


def stepped(values: Iterable[float]) -> str:
    return "".join(f"step {step} loss {value}\n" for step, value in enumerate(values, 1))


def in_epochs(values: Iterable[float]) -> str:
    return "".join(f"epoch {index // 10} step {index % 10} loss {value}\n" for index, value in enumerate(values))


def trainer(length: int) -> str:
    """HF Trainer prints a NaN loss as 0."""
    losses, norms = CLIMB + [0.0] * 20, [49, 47, 45, 71, 2196, 862, 1044] + [NAN] * 21
    return "".join(
        f" 10%|#   | {index + 1}/99 [00:01<00:09,  2.00it/s]\n"
        f"{{'loss': {losses[index]}, 'grad_norm': {norms[index]}, 'epoch': 0.1}}\n"
        for index in range(length)
    )


def test_the_headline_stays_as_a_broken_run_goes_on() -> None:
    assert {(cause.id, cause.step) for cause in map(cause_of, map(trainer, range(10, 28)))} == {
        ("gradients-not-finite", 8)
    }


def test_a_loss_that_had_climbed_is_not_told_as_sound() -> None:
    for log in (trainer(12), stepped([*CLIMB, NAN, NAN])):
        explanation = cause_of(log).explanation
        assert "already climbed from 13.5 to 547.9" in explanation
        assert "It was still" not in explanation


@pytest.mark.parametrize(("log", "step"), [(trainer(12), 9), (stepped(CLIMB), 5)])
def test_the_plot_marks_a_loss_that_went_wrong_without_a_nan(log: str, step: int) -> None:
    assert next(series for series in report_of(log).metrics if series.name == "loss").first_bad_step == step


@pytest.mark.parametrize(
    "log",
    [
        stepped(CLIMB),
        stepped([*FALLING, 9e4, 6.0, 4.1, 3.3, *[2.8, 2.7] * 5]),
        in_epochs([*FALLING[:25], *(3.0**power for power in range(2, 22))]),
        "".join(f"Train: [{index}/99] Loss: {value}\n" for index, value in enumerate([*FALLING, 1e3, 1e4, 1e5])),
    ],
    ids=["short run", "back to chance", "across epochs", "no word for the step"],
)
def test_a_loss_that_blew_up_is_a_failure(log: str) -> None:
    assert cause_of(log).id == "loss-diverged"


@pytest.mark.parametrize(
    "log",
    [
        stepped([*FALLING, 80, 40, 12, 5, 2, 1, 0.8, 0.7]),
        in_epochs([*FALLING, *(300 * value for value in FALLING[:20])]),
        stepped([*FALLING[:9], NAN] * 3),
        "epoch 0 loss 0.001\n" * 6 + "final loss 40.5\n" + "epoch 0 loss 0.004\n" * 12,
        "".join(f"epoch {epoch} loss 1.5 val_loss {NAN if epoch % 5 else 1.6}\n" for epoch in range(14)),
        "".join(f"Episode {index} step {index} loss {0.05 + index**2 / 100}\n" for index in range(90)),
        "".join(f"step {step} loss {value} grad_norm inf\n" for step, value in enumerate(FALLING, 100)),
        "".join(f"step {step} loss 2.0 loss_scale {65536 >> (step > 2)} grad_norm nan\n" for step in range(40)),
    ],
    ids=["spike", "second task", "skipped batches", "other loss", "rare evaluation", "episodes", "learning", "scale"],
)
def test_look_alikes_are_no_failure(log: str) -> None:
    assert report_of(log).verdict == "no-failure"


def test_a_nan_that_outlasts_the_earlier_lapses_is_a_failure() -> None:
    assert cause_of(stepped([*FALLING[:9], NAN] * 3 + [NAN] * 2)).step == 30


def test_bad_gradients_far_into_a_run_need_no_sound_ones_before_them() -> None:
    log = "".join(f"iteration {step}/9000 | loss scale: 1.0 | grad norm: nan |\n" for step in range(5000, 5008))
    assert cause_of(log).id == "gradients-not-finite"


def test_a_fixed_loss_scale_does_not_excuse_bad_gradients() -> None:
    log = "".join(f"step {step} loss 2.0 loss_scale 4096 grad_norm {NAN if step > 9 else 1.0}\n" for step in range(30))
    assert cause_of(log).step == 10


def test_steps_skipped_at_the_lowest_scale_are_a_failure() -> None:
    line = "iteration {}/9000 | loss scale: 1.0 | number of skipped iterations: {:3} |\n"
    assert cause_of(*(line.format(step, 10) for step in range(100, 200, 10))).id == "loss-scale-falling"
    assert report_of(*(line.format(step, 0) for step in range(100, 200, 10))).verdict == "no-failure"


def test_an_evaluation_that_fails_at_the_same_batch_of_each_epoch() -> None:
    epochs = (f"Epoch {n}/9\n10/10 - 1s - loss: 0.5 - val_loss: {NAN if n > 4 else 0.6}\n" for n in range(1, 10))
    assert cause_of(*epochs).evidence[0].line == 10


def yolo(values: Iterable[float]) -> str:
    return "".join(
        "      Epoch    GPU_mem   box_loss   cls_loss  Instances       Size\n"
        f"{epoch:>9}/9      3.02G {value:10} {value:10}         22        640: 100%|##| 8/8 [00:02<00:00,  4.00it/s]\n"
        "        all        128        929      0.622       0.83      0.624\n"
        for epoch, value in enumerate(values, 1)
    )


def table(border: str, losses: Iterable[tuple[float, float]]) -> str:
    rows = [("Step", "Training Loss", "Validation Loss"), *((n, *pair) for n, pair in enumerate(losses, 1))]
    return "".join(border.join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("border", [",", "\t", " | ", "   "])
def test_a_nan_in_a_table(border: str) -> None:
    cause = cause_of(table(border, [(2.0, 2.1), (1.5, 1.7), (NAN, NAN), (NAN, NAN)]))
    assert (cause.id, cause.step, [each.line for each in cause.evidence]) == ("nan-loss", 3, [4, 1, 3])


def test_a_nan_in_the_rows_of_a_progress_bar() -> None:
    assert cause_of(yolo([1.4, 1.2, NAN, NAN])).evidence[0].line == 8
    assert cause_of(yolo([1.4, 1.2, NAN])).evidence[0].line == 8


@pytest.mark.parametrize(
    "log",
    [yolo([1.4, NAN, NAN, 1.1]), table(",", [(value, NAN) for value in FALLING])],
    ids=["recovered", "no validation set"],
)
def test_tables_that_show_no_failure(log: str) -> None:
    assert report_of(log).verdict == "no-failure"


def test_the_only_rank_that_logs_is_not_blamed() -> None:
    assert cause_of(*(f"[rank0]:{line}" for line in stepped([*FALLING, NAN]).splitlines())).rank is None


def all_going_nan(first: int) -> str:
    return "".join(f"[rank {rank}] step {step} loss nan grad_norm nan\n" for step in (first, 9) for rank in range(3))


@pytest.mark.parametrize(("norms", "rank"), [(["0.9", "inf", "0.8"], 1), (["inf"] * 3, None), (["0.9"] * 3, None)])
def test_of_losses_that_went_bad_together_the_first_bad_gradient_tells(norms: list[str], rank: int | None) -> None:
    last_sound = [f"[rank {each}] step 6 loss 1.1 grad_norm {norm}" for each, norm in enumerate(norms)]
    cause = cause_of(steps_of([0, 1, 2], 1, 5), *last_sound, all_going_nan(7))
    assert (cause.id, cause.rank) == ("nan-loss", rank)


@pytest.mark.parametrize(("finders", "rank"), [([2], 2), ([2, 0, 1], None)])
def test_so_does_a_check_that_fired_on_one_rank_alone(finders: list[int], rank: int | None) -> None:
    checks = [f"[rank {each}] WARNING: non-finite loss" for each in finders]
    assert cause_of(steps_of([0, 1, 2], 1, 5), *checks, all_going_nan(8)).rank == rank


@pytest.mark.parametrize(("world_size", "rank"), [(3, 2), (12, None)])
def test_a_file_is_one_ranks_only_if_each_rank_has_one(tmp_path: Path, world_size: int, rank: int | None) -> None:
    files = {
        f"worker-{each}.log": f"RANK={each} WORLD_SIZE={world_size}\n"
        + steps(1, 8 - each)
        + "".join(f"step {step} loss nan\n" for step in range(9 - each, 12))
        for each in range(3)
    }
    cause = report_of_folder(tmp_path, files).cause
    assert cause and (cause.step, cause.rank) == (7, rank)


@pytest.mark.parametrize(
    ("bad", "sound"),
    [
        ("output all finite: False", "output all finite: True"),
        ("torch.isfinite(y).all() = tensor(False)", "non-finite: False"),
        ("torch.isnan(y).any() -> True", "torch.isnan(y).any() -> False"),
        ("output nan%: 0.07", "output nan%: 0.00"),
        ("y: 0 inf, 768 nan of 4096", "y: 0 inf, 0 nan of 4096"),
        ("found non-finite values in the logits", "no non-finite values in the logits"),
        ("Epoch 4/9 - train mse: nan", "Epoch 4/9 - train mse: 0.4"),
    ],
)
def test_own_checks_in_other_words(bad: str, sound: str) -> None:
    assert cause_of(bad).category == "numerics"
    assert not report_of(sound).shows_trouble


def test_ranks_that_log_only_epochs_are_compared_by_those() -> None:
    def log(*first_bad: int) -> list[str]:
        epochs = [(epoch, rank, bad) for epoch in range(1, 9) for rank, bad in enumerate(first_bad)]
        return [f"[rank {rank}] epoch {epoch} loss {'nan' if epoch >= bad else 2.0}" for epoch, rank, bad in epochs]

    assert [cause_of(*log(5, 5, 4)).rank, cause_of(*log(5, 4, 4)).rank] == [2, None]


def test_a_step_that_was_saved_as_a_float() -> None:
    losses = enumerate(["2.0", "1.9", "NaN", "NaN"], 1)
    assert cause_of(*(f'{{"loss": {loss}, "step": {step}.0}}' for step, loss in losses)).step == 3
    assert cause_of("loss 2.0, step: 1.0 s", "loss nan, step: 1.5, ok").step is None


@pytest.mark.parametrize(
    "line",
    [
        "column age: 177 NaN, filled with the median",
        "nan_ratio: 0.15",
        "fill values: nan -> 1",
        "val mse: nan (empty split)",
        "cost: NaN USD",
        "dataset finite=False shuffle=True",
        "stop on non-finite loss: True",
        "0 non-finite values in the logits",
        "non-finite outputs: none",
    ],
)
def test_gaps_in_the_data_and_settings_are_no_checks(line: str) -> None:
    assert report_of(steps(1, 5), line).verdict == "no-failure"


@pytest.mark.parametrize(("words", "rank"), [("non-finite loss", None), ("non-finite logits", 0)])
def test_rank_zero_may_speak_of_the_loss_of_all(words: str, rank: int | None) -> None:
    assert cause_of(steps_of([0, 1, 2], 1, 5), f"[rank 0] {words}", all_going_nan(8)).rank == rank


def test_the_rank_that_logs_most_often_did_not_go_bad_first() -> None:
    logged = [(step, rank) for step in range(1, 13) for rank in range(3) if rank == 0 or step % 3 == 0]
    log = [f"[rank {rank}] step {step} loss {'nan' if step >= 4 else 2.0}" for step, rank in logged]
    assert cause_of(*log).rank is None
