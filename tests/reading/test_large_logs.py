"""The prefilter must not change what a log says."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstfault_engine.diagnosis.metrics.summary import judge_metrics
from firstfault_engine.readers.files.reading import read_text
from firstfault_engine.readers.text.block import Block, template_of
from firstfault_engine.readers.text.columns import spans_to_search
from firstfault_engine.readers.text.job import JobReader
from firstfault_engine.readers.text.line_classifier import LineClassifier
from firstfault_engine.readers.text.splitting import Splitter
from reading.helpers import FAILED_RUN, catalogue, lines_of, metrics_of, steps, word

MANY = 60_000
CHATTER = "".join(f"prepared {word(number)}\n" for number in range(5100))  # uses up the allowance for plain lines


def noisy(count, form=".4f", level=2.0):
    numbers = random.Random(0)
    return [format(level * numbers.uniform(0.95, 1.05), form) for _ in range(count)]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("bad", "signal"), [("nan", "loss-not-finite"), ("0.0000", "loss-collapsed-to-zero")])
def test_turn_in_the_middle_is_found_exactly(bad, signal, line_end):
    values = noisy(MANY)
    values[9000:9003] = [bad] * 3
    values[41_230:] = ["7.7000", "2.0000", *[bad] * (MANY - 41_232)]
    (fault,) = metrics_of(steps(values).replace("\n", line_end)).faults
    assert (fault.signal, fault.step, fault.facts["spike_step"]) == (signal, 41_233, "41231")
    assert fault.line.number == (1 if line_end == "\r" else 41_233)


@pytest.mark.parametrize(("form", "level"), [(".4f", 2), (".5f", 0.02), (".2f", 30), (".6E", 2), ("9.3f", 8)])
def test_series_is_thinned_and_keeps_a_spike(form, level):
    values = noisy(MANY, form, level)
    values[33_333] = format(level * 2, form)
    job = read_text(steps(values), "job.log", ())
    (series,) = judge_metrics(job).series
    assert (33_334, level * 2) in series.points
    assert (series.points[0][0], series.points[-1][0]) == (1, MANY)
    assert 100 < len(series.points) <= 410
    assert len(job.lines) < 20


@pytest.mark.parametrize(
    ("form", "level", "is_aligned"),
    [(".4f", 2, True), (".3f", 0.5, True), (".2f", 30, True), ("9.3f", 400, True), ("7.3f", 10, False), ("", 2, False)],
)
def test_columns_pass_over_ordinary_values_and_no_others(form, level, is_aligned):
    numbers = random.Random(0)
    values = [level * numbers.uniform(0.8, 1.3) for _ in range(20_000)]
    for odd in (0, level * 1.401, level * 2, level * 10, -level, math.nan) * 3:
        values[numbers.randrange(len(values))] = odd
    # A step with a digit less makes up for a value with one more, so that all lines are equally long.
    shown = [format(value, form) for value in values]
    data = "".join(f"step {'1' * (24 - len(each))} loss {each} lr 0.1\n" for each in shown).encode()
    searched = b"".join(
        data[start:end] for start, end in spans_to_search(Block(data, len(data), 1), b"loss", level * 1.4)
    )
    for each in {each for each in shown if not 0 < float(each) < level * 1.4}:
        assert searched.count(f" loss {each} ".encode()) == shown.count(each)
    short = data[: data.index(b"\n", 3000) + 1]
    assert (
        sum(end - start for start, end in spans_to_search(Block(short, len(short), 1), b"loss", level * 1.4)) < 1000
    ) == is_aligned


def test_step_of_a_trainer_line_comes_from_its_bar():
    form = "\r 1%|▏ | {step}/99999 [00:01<34:46,  1.67s/it]\r    \r{{'loss': {value}, 'epoch': 0.1}}"
    assert metrics_of(steps([*noisy(20_000), *["nan"] * 500], form)).faults[0].step == 20_001


def test_each_rank_keeps_its_last_step_and_the_first_bad_rank_is_named():
    text = "".join(
        f"[rank{rank}]: step {step} loss {'nan' if step >= 3000 - (rank == 11) else '2.5'}\n"
        for step in range(4000)
        for rank in range(16)
        if rank != 5 or step <= 2500
    )
    job = read_text(text, "job.log", ())
    assert {line.rank: line.step for line in job.lines} == dict.fromkeys(range(16), 3999) | {5: 2500}
    (fault,) = judge_metrics(job).faults
    assert (fault.step, fault.facts["first_rank"]) == (2999, "11")


def test_traceback_survives_in_the_middle_of_a_large_log():
    before = CHATTER + steps(noisy(MANY))
    lines = lines_of(before + FAILED_RUN + CHATTER)
    wanted = [(line.text, line.number + before.count("\n")) for line in lines_of(FAILED_RUN) if not line.progress]
    assert set(wanted) <= {(line.text, line.number) for line in lines}


def test_every_literal_of_the_catalogue_is_known_to_the_classifier():
    kinds, splitter = LineClassifier(catalogue().needles), Splitter("job.log")
    for needle in catalogue().needles:
        line = f"x{needle}x".encode()
        assert kinds.of(line, line, splitter).known, needle


def test_literal_survives_whatever_its_digits():
    text = CHATTER + "the lane 7 went quiet\n" + CHATTER
    assert not any("lane" in line.text for line in lines_of(text))
    assert any("lane" in line.text for line in lines_of(text, keep=["ane 7 went qu"]))


def test_settings_and_checkpoints_survive():
    useful = ["per_device_train_batch_size=32,", "  micro_batch_size ......... 4", "Saving model to out/step-5"]
    kept = {line.text for line in lines_of(CHATTER + "\n".join(useful) + "\n" + CHATTER)}
    assert set(useful) <= kept


@pytest.mark.parametrize("form", ["Saving model checkpoint to out/checkpoint-{}", "step {} loss 2.5 Saving out/a.pt"])
def test_last_checkpoints_survive(form):
    saves = [form.format(step) for step in range(1000)]
    assert [line.text for line in lines_of("\n".join(saves) + "\n" + CHATTER) if "Saving" in line.text] == saves


def test_stacks_of_many_ranks_stay_whole():
    stack = 'Stack of rank {} (host n1, pid 7):\nThread 7 (idle): "MainThread"\n' + "    forward (model.py:5)\n" * 20
    assert len(lines_of("".join(map(stack.format, range(400))))) == 400 * 22


def test_message_of_every_rank_survives_and_repeats_do_not():
    timeouts = "".join(f"[rank{rank}]: Watchdog caught a timeout\n" for rank in range(3000))
    job = read_text(timeouts + "[rank0]: Warning: retry 1 failed with OSError\n" * MANY, "job.log", ())
    assert {line.rank for line in job.lines} == set(range(3000))
    assert len(job.lines) < 4000
    assert "repeated" in job.notes[0]


def test_error_among_warnings_that_all_differ_survives():
    warnings = "".join(f"cannot read {word(number)}.jpg: failed\n" for number in range(8000))
    lines = lines_of(warnings + FAILED_RUN + warnings.replace("jpg", "png"))
    assert any("mat1 and mat2" in line.text for line in lines)
    assert len(lines) < 7000


def test_error_inside_an_enormous_line_survives():
    job = read_text("start\n" + "sample " * 400_000 + "ValueError: x " + "sample " * 400_000 + "\nend\n", "job.log", ())
    assert [line.number for line in job.lines if "ValueError: x" in line.text] == [2]
    assert job.lines[-1].number == 3
    assert "in pieces" in job.notes[0]


def test_full_memory_leaves_a_note_and_the_end_of_the_log():
    reader = JobReader(["Watchdog"], memory=100_000)
    source = reader.open("job.log")
    for rank in range(2000):
        source.feed(f"[rank{rank}]: Watchdog caught a timeout\n".encode())
    source.feed(FAILED_RUN.encode())
    job = reader.job()
    assert len(job.lines) < 700
    assert "mat1 and mat2" in job.lines[-1].text
    assert "the verdict may miss something" in job.notes[-1]
    assert [unread.source for unread in job.unread] == ["job.log"]


def test_full_memory_without_a_lost_message_leaves_nothing_unread():
    reader = JobReader((), memory=100_000)
    reader.open("job.log").feed(CHATTER.replace(" ", " x").encode())  # some of its words are "oom" and "kill"
    job = reader.job()
    assert len(job.lines) < 1000
    assert not job.unread


@pytest.mark.parametrize("before", ["", CHATTER], ids=["alone", "after many different lines"])
def test_points_stay_bounded(before):
    job = read_text(before + steps(noisy(MANY)), "job.log", ())
    assert all(len(series.points) < 700 and math.isfinite(series.last.value) for series in job.series)
    assert 1000 < job.series[0].count < MANY // 5


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([b"", b"12", b"step 1", b"xstep 22", b"\xe2\x96\x88|", b"y" * 5000]),
            st.sampled_from([b"\n", b"\r", b"\r\n"]),
            st.sampled_from([1, 2, 20, 3000]),
        ).filter(lambda run: len(run[0]) * run[2] < 10**6),
        min_size=1,
        max_size=6,
    )
)
def test_a_block_indexes_the_lines_that_splitting_gives(runs):
    data = b"".join((line + end) * count for line, end, count in runs)
    block = Block(data + b"unfinished", len(data), 7)
    expected, number, offset = [], 7, 0
    for whole in data.splitlines(keepends=True):
        if line := whole.rstrip():
            expected.append((line, template_of(line), number))
            assert offset % 50 or block.line(block.index_at(offset)) == line
        number, offset = number + whole.endswith(b"\n"), offset + len(whole)
    found = [(block.line(index), block.template(index), block.number(index)) for index in range(block.size)]
    assert [each for each in found if each[0]] == expected
    assert block.next_number == number


BAR = "\r{percent:3}%|{bar:10}| {step}/99999 [30:57<01:45,  4.68it/s"
STYLES = {
    "plain": "[rank0]: 2025-04-08 12:00:00,849 INFO step {step} loss {value} grad_norm 0.512 lr 2.00e-04\n",
    "hf": BAR + "]\r  \r{{'loss': {value}, 'grad_norm': 0.51234, 'learning_rate': 2e-05, 'epoch': 0.5}}\n",
    "megatron": " [2025-05-06 05:58:34] iteration {step:8}/ 99999 | lm loss: {value} | loss scale: 1.0 | "
    "grad norm: 0.5 | number of skipped iterations:   0 | number of nan iterations:   0 |\n",
    "tqdm": BAR + ", loss={value}]",
    "json": '{{"step": {step}, "loss": {value}, "lr": 0.001}}\r\n',
}
each_style = pytest.mark.parametrize("style", STYLES)


def styled(form, values):
    """One text for each step, from 1 on."""
    return [
        form.format(step=step, value=value, percent=step % 100, bar="█" * (step % 10))
        for step, value in enumerate(values, 1)
    ]


def place(*seeds):
    """Past the lines that are all read."""
    return random.Random(repr(seeds)).randrange(8000, MANY - 100)


@pytest.mark.parametrize("seed", range(2))
@each_style
def test_a_planted_message_is_kept_with_the_steps_around_it(style, seed):
    texts, at = styled(STYLES[style], noisy(MANY)), place(style, seed)
    needle = random.Random(at).choice(sorted(needle for needle in catalogue().needles if needle.isprintable()))
    texts.insert(at, f"\nx {needle} x\n")
    lines = lines_of(CHATTER + "".join(texts), keep=catalogue().needles)
    number = (CHATTER + "".join(texts[:at])).count("\n") + 2
    index = next(index for index, line in enumerate(lines) if line.number == number)
    assert needle.strip() in lines[index].raw
    assert next(line.step for line in lines[index + 1 :] if line.step) == at + 1
    assert max(line.step or 0 for line in lines[:index]) == at


@each_style
def test_a_planted_save_is_kept(style):
    texts, at = styled(STYLES[style], noisy(MANY)), place(style, "save")
    texts.insert(at, f"\nSaving model checkpoint to out/checkpoint-{at}\n")
    assert any(line.text.endswith(f"checkpoint-{at}") for line in lines_of(CHATTER + "".join(texts)))


@pytest.mark.parametrize("value", ["9.5000", "0.0000", "nan", "inf"])
@each_style
def test_one_planted_value_is_read(style, value):
    values, at = noisy(MANY), place(style, value)
    values[at] = value
    reader = JobReader(())
    source = reader.open("job.log")
    texts, seen = styled(STYLES[style], values), set()
    for start in range(0, MANY, 7000):  # a series is thinned as it grows
        source.feed("".join(texts[start : start + 7000]).encode())
        seen |= {(point.step, str(point.value)) for each in reader.series for point in each.points}
    assert (at + 1, str(float(value))) in seen


@pytest.mark.parametrize(
    ("form", "bad"),
    [
        *((form, "nan") for form in STYLES.values()),
        (STYLES["json"], "null"),
        ("step {step} " + "reward/mean 0.25 " * 130 + "loss {value}\n", "nan"),
        ("{step:<8}{value:<16}0.001\n", "nan"),
        ("{step},{value},0.001\n", "nan"),
    ],
    ids=[*STYLES, "null", "long lines", "table", "csv"],
)
def test_a_planted_turn_is_found_at_its_step(form, bad):
    count = MANY // 8 if len(form) > 1000 else MANY
    values, at = noisy(count), count - 100 - place(form, bad) % (count // 2)
    values[at - 500] = "2.0" if bad == "null" else bad  # a null that a value follows is only a gap
    values[at:] = [bad] * (count - at)
    header = {"{step:": "Step    Training Loss   lr\n", "{step}": "step,loss,lr\n"}.get(form[:6], "")
    (fault,) = metrics_of(header + "".join(styled(form, values))).faults
    assert (fault.signal, fault.step) == ("loss-not-finite", at + 1)


def test_a_sampled_line_has_the_epoch_of_its_heading():
    values = [*noisy(MANY - 4321), *["nan"] * 4321]
    text = "".join(f"Epoch {at // 100 + 1}/600\n" + steps(values[at : at + 100]) for at in range(0, MANY, 100))
    (fault,) = metrics_of(text).faults
    assert (fault.line.epoch, fault.line.step) == (557, 80)


@pytest.mark.parametrize(("every", "signals"), [(2, ["loss-not-finite"]), (500, [])])
def test_samples_do_not_change_how_often_the_loss_is_nan(every, signals):
    form = "".join(f"[rank{rank}]: step {{step}} loss {{value}} " + "pad " * 60 + "\n" for rank in range(8))
    values = ["nan" if step % every == 0 else value for step, value in enumerate(noisy(5050))]
    assert [fault.signal for fault in metrics_of("".join(styled(form, values))).faults] == signals


@pytest.mark.parametrize(("form", "level"), [(".4g", 2), ("<10.4g", 2), (".3g", 30)])
def test_a_spike_that_alone_has_an_exponent_is_kept(form, level):
    values = noisy(MANY, form, level)
    values[33_333] = format(1.21e6, form)
    (series,) = judge_metrics(read_text(steps(values), "job.log", ())).series
    assert (33_334, 1.21e6) in series.points
