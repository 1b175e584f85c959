"""Runs that learn nothing or leak memory, as logs and metric files show them, and healthy ones that look alike."""

import math
import random

import pytest

from diagnosis.helpers import OUT_OF_MEMORY, catalogue, report_of, report_of_folder, traceback
from firstfault.api.explaining import topics_named
from firstfault.api.follow.watch import Watch
from firstfault_engine.diagnosis.compare_runs import compared

RATE, GRADIENTS, FLAT, LEAK = "learning-rate-is-zero", "gradient-norm-is-zero", "loss-is-flat", "memory-climbs"


def chance(step):
    return 2.305


def learning(step):
    return 0.3 + 2 / (1 + step / 30)


def log(loss, more=lambda step: "", steps=300, first=1, every=None, noise=0.01):
    noises = random.Random(0)
    shown = range(first, first + steps, every or max(steps // 100, 1))
    return "".join(f"step {n} loss {loss(n) * (1 + noises.gauss(0, noise)):.4f} {more(n)}\n" for n in shown)


def ended_at(end):
    return lambda step: f"lr {max(1e-3 * (1 - step / end), 0):.2e}"


def leaking(step):
    return f"mem {4000 + 32 * step}MiB"


def improving(more):
    """A loss too noisy to show what its evaluation does."""
    return log(chance, lambda n: more + f"\nstep {n} val_loss {2.4 - n / 1000:.4f}" * (n % 10 == 1), noise=0.1)


def trainer(norm, rate):
    rows = ({"loss": 1.8 + n % 3 / 10, "grad_norm": norm, "learning_rate": rate, "epoch": n / 4} for n in range(16))
    return "".join(f"{row}\n" for row in rows)


CAUSES = {
    "a schedule of three steps": (log(chance, ended_at(3)), RATE),
    "a schedule of a fifth": (log(lambda n: learning(min(n, 60)), ended_at(60)), RATE),
    "never above zero": (log(chance, lambda n: "lr=0.0"), RATE),
    "a drop that the digits show": (log(chance, lambda n: f"lr {0.001 if n < 9 else 0:.6f}"), RATE),
    "a sampled log": (log(chance, ended_at(500), 12_000, every=1), RATE),
    "the Trainer's rate": (trainer(1.5, 0.0), RATE),
    "the Trainer's norm": (trainer(0.0, 2e-5), GRADIENTS),
    "gradients that stop": (log(lambda n: learning(min(n, 99)), lambda n: f"grad_norm {1.2 * (n < 99)}"), GRADIENTS),
}
WARNINGS = {
    "a schedule that ends early": (log(lambda n: learning(min(n, 700)), ended_at(700), 1000), RATE),
    "a first epoch at zero": (log(chance, lambda n: "epoch 0 lr 0.0"), RATE),
    "a rate that may be rounded": (improving("lr 0.0"), RATE),
    "a norm that may not be measured": (improving("grad_norm 0.0"), GRADIENTS),
    "no loss to tell": ("".join(f"step {n} acc {n / 400:.3f} lr 0.0\n" for n in range(300)), RATE),
    "ten classes": (log(chance, steps=2000), FLAT),
    "two classes": (log(lambda n: 0.694, steps=2000), FLAT),
    "a vocabulary": (log(lambda n: 10.9, steps=2000), FLAT),
    "a swinging loss": (
        log(lambda n: learning(n) + max(n - 100, 0) / 80 * (1 + math.sin(n / 3)), lambda n: f"grad_norm {n / 5}"),
        "gradient-norm-climbs",
    ),
    "a leak": (log(learning, leaking), LEAK),
    "a late leak": (log(learning, lambda n: f"gpu_mem={4 + max(n - 150, 0) / 50:.2f}G"), LEAK),
    "on its own line": (log(learning, lambda n: f"\nGPU memory allocated: {900 + 5 * n + n % 7 * 9} MB"), LEAK),
    "beside a peak": (log(learning, lambda n: f"max mem: 90000 rss: {2 + n / 100:.2f} GB"), LEAK),
}
HEALTHY = {
    "converged": log(lambda n: 0.05, steps=3000),
    "converged at the loss of two classes": log(lambda n: 0.694 + 2 * 0.99**n, steps=3000),
    "resumed": log(chance, steps=2000, first=50_000),
    "noisy": log(chance, steps=3000, noise=0.2),
    "slow": log(lambda n: 2.31 - n / 20_000, steps=3000),
    "short": log(chance),
    "a warm-up": log(learning, lambda n: f"lr {max(n - 70, 0) * 1e-6:.2e}"),
    "a schedule that ends with the run": log(lambda n: learning(min(n, 200)), ended_at(295)),
    "too few digits": log(chance, lambda n: "lr 0.0000"),
    "decayed below its digits": log(lambda n: learning(min(n, 50)), lambda n: f"lr {0.1 * 0.9**n:.4f}"),
    "rounded, and learning": log(learning, lambda n: "lr 0.0"),
    "a frozen group": log(chance, lambda n: "lr [0.0, 0.001]"),
    "a frozen backbone": log(chance, lambda n: "backbone_lr 0.0 head_lr 1e-3"),
    "skipped first steps": log(chance, lambda n: "grad_norm 0.0 lr 0.0", steps=20),
    "a norm that is not measured": log(learning, lambda n: "grad_norm 0.000"),
    "a norm that converged": log(lambda n: 0.35 + 0.8**n, lambda n: f"grad_norm {0.8**n:.4f}"),
    "a norm that grows as it learns": log(learning, lambda n: f"grad_norm {n / 5}"),
    "an allocator's growth": log(learning, lambda n: f"mem {9000 - 6000 * 0.98**n:.0f}MiB"),
    "ever rarer long batches": log(learning, lambda n: f"reserved {2000 + 900 * math.log(n):.0f}MiB"),
    "a new stage": log(learning, lambda n: f"mem {4000 if n < 200 else 9000}MiB"),
    "a peak counter": log(learning, lambda n: f"max mem: {4000 + 32 * n} peak_memory={n}GB"),
    "collected now and then": log(learning, lambda n: f"mem {4000 + 32 * (n % 40)}MiB"),
    "a replay buffer": log(learning, lambda n: f"memory_size {n * 100}"),
    "loading": "".join(f"memory used: {n * 300} MB\n" for n in range(1, 80)) + log(learning),
}


@pytest.mark.parametrize("name", CAUSES)
def test_what_stops_learning_is_the_cause(name):
    text, expected = CAUSES[name]
    report = report_of(text)
    assert (report.verdict, report.cause.id, report.cause.category) == ("failure", expected, "training")
    assert (report.warnings, report.resume, report.cause.is_observed) == ([], None, False)


@pytest.mark.parametrize("name", WARNINGS)
def test_what_may_be_meant_is_a_warning(name):
    text, expected = WARNINGS[name]
    report = report_of(text)
    assert (report.verdict, [warning.id for warning in report.warnings]) == ("no-failure", [expected])


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_left_alone(name):
    report = report_of(HEALTHY[name])
    assert (report.verdict, report.warnings) == ("no-failure", [])


def test_a_rate_of_zero_does_not_hide_a_crash():
    report = report_of(log(chance, ended_at(3)), traceback(OUT_OF_MEMORY))
    assert [each.id for each in report.causes] == ["cuda-out-of-memory", RATE]


@pytest.mark.parametrize(
    ("column", "cell", "expected"),
    [
        ("lr-AdamW", lambda n: 1e-3 * (n < 4), [RATE]),
        ("lr", lambda n: "0.0000", []),
        ("gpu_mem_mb", lambda n: 900 + 8 * n, [LEAK]),
        ("gpu_mem_mb", lambda n: f'"{900 + 8 * n:,}"', [LEAK]),
        ("gpu_mem", lambda n: f"{900 + 8 * n} MiB", [LEAK]),
        ("max_memory", lambda n: 900 + 8 * n, []),
    ],
)
def test_metric_files_are_judged_alike(tmp_path, column, cell, expected):
    rows = "".join(f"{n},{1.4 + n % 3 / 100},{cell(n)}\n" for n in range(200))
    report = report_of_folder(tmp_path, {"metrics.csv": f"step,train_loss,{column}\n{rows}"})
    assert [each.id for each in report.causes] == expected


def test_a_leak_has_its_slope_and_the_time_left():
    rows = (f"2025-03-01 10:{n:02}:00 INFO step {n * 10} loss 0.4 mem {4 + n / 10:.1f}/16.0GB\n" for n in range(41))
    explanation = report_of(*rows).warnings[0].explanation
    assert "10.2 MiB each step" in explanation and "16.0 GiB in about 800 steps (80 minutes)" in explanation


def test_advice_on_running_out_leads_with_a_leak_of_that_memory():
    assert ".item()" in report_of(log(learning, leaking), traceback(OUT_OF_MEMORY)).cause.fix[0]
    quick = log(learning, lambda n: f"allocated {900 * n:,} MB", steps=18)
    assert ".item()" in report_of(quick, traceback(OUT_OF_MEMORY)).cause.fix[0] and not report_of(quick).warnings
    of_the_host = log(learning, lambda n: f"rss {4000 + 32 * n}MiB")
    assert "smaller batch size" in report_of(of_the_host, traceback(OUT_OF_MEMORY)).cause.fix[0]


def test_a_steadily_rising_norm_has_zero_grad_checked_first():
    def diverging(step):
        return learning(step) if step < 200 else step

    rising = log(diverging, lambda n: f"grad_norm {n / 10:.2f}")
    assert "zero_grad" in report_of(rising).cause.fix[0]
    assert "zero_grad" not in str(
        report_of("INFO:pytorch_lightning.utilities.rank_zero:TPU available: False", rising).cause.fix
    )
    spiking = log(diverging, lambda n: f"grad_norm {1.0 if n < 199 else n:.2f}")
    assert "zero_grad" not in str(report_of(spiking).cause.fix[:2])


def test_a_new_run_is_compared_with_one_that_stuck_or_leaked():
    def comparison(new, *old):
        return compared(report_of(new), report_of(*old)).comparison

    stuck, leak = log(chance, ended_at(3), 5000), log(learning, leaking)
    assert comparison(log(learning, ended_at(5000), 30), stuck) == "not-there-yet"
    assert comparison(log(learning, ended_at(5000), 400), stuck) == "passed"
    assert comparison(log(chance, ended_at(30), 400), stuck) == "same-failure"
    assert comparison(log(learning, leaking, 600), leak, traceback(OUT_OF_MEMORY)) == "same-failure"
    assert comparison(log(learning, leaking, 600), leak) == "same-failure"
    assert comparison(log(learning, steps=600), leak) == "passed"


@pytest.mark.parametrize(("text", "expected"), [(log(chance, ended_at(3)), RATE), (log(learning, leaking), None)])
def test_following_ends_at_a_cause_and_not_at_a_warning(text, expected):
    watch, lines = Watch(catalogue(), clock=lambda: 0.0), text.encode().splitlines(keepends=True)
    watch.feed("job.log", b"".join(lines[:30]))
    assert watch.check() is None
    watch.feed("job.log", b"".join(lines[30:]))
    report = watch.check()
    assert (report and report.cause.id) == expected


@pytest.mark.parametrize("words", ["loss does not decrease", "my model doesn't learn", "loss is not decreasing"])
def test_the_question_has_a_page_that_leads_to_run(words):
    (entry,) = topics_named(words)
    assert entry.id == FLAT and "firstfault run" in entry.fix[0].text
