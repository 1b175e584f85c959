from io import BytesIO

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstfault_engine.diagnosis.metrics.summary import judge_metrics
from firstfault_engine.errors import InputError
from firstfault_engine.readers.files.reading import read_stream
from firstfault_engine.readers.text.block import Block
from firstfault_engine.readers.text.job import JobReader
from firstfault_engine.readers.text.metric_scan import SPIKE_FACTOR, find_anomalies
from reading.helpers import FAILED_RUN, lines_of, metrics_of, steps

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)

FRAGMENTS = [
    "\n", "\r", " ", "\x1b[31m", "\x1b]0;", "\x9b", "\u202e", "\t", "[rank1]:", "[default0]:", "3: ", "> ", "```",
    "loss", "grad_norm", "loss scale", "step ", "=", ": ", "nan", "0.0", "1e999", "9" * 50, "٣", "²", "İ", "token=",
    '{"message": "', '"}', "\\u001b", "\\ud800", "\\n", " 5%|█| 1/20 [00:01<00:19,  1.00it/s", "]", "Epoch 3",
    "Traceback (most recent call last):", "E1331 25:61:00 ", "2025-13-45 10:00:00",
    "OVERFLOW! loss scale: 4, reducing to ",
]  # fmt: skip
logs = st.lists(st.sampled_from(FRAGMENTS).map(str.encode) | st.binary(max_size=3), max_size=40).map(b"".join)


@quick
@given(logs)
def test_any_input_gives_clean_ordered_lines_or_a_refusal(data):
    try:
        job = read_stream(BytesIO(data), "job.log", ["loss"])
    except InputError as error:
        assert "\n" not in str(error)
        return
    assert [line.number for line in job.lines] == sorted(line.number for line in job.lines)
    for line in job.lines:
        assert line.text and line.raw.endswith(line.text)
        assert not any(character < " " or "\x7f" <= character <= "\x9f" for character in line.raw)
        line.raw.encode()
    assert all(any(fault.line is line for line in job.lines) for fault in judge_metrics(job).faults)


@quick
@given(st.lists(st.integers(1, 90), min_size=1, max_size=8))
def test_where_the_bytes_are_cut_does_not_matter(sizes):
    text = FAILED_RUN.replace("\n", "\r\n")
    data, reader = text.encode(), JobReader(())
    source = reader.open("job.log")
    while data:
        source.feed(data[: sizes[0]])
        data, sizes = data[sizes[0] :], [*sizes[1:], sizes[0]]
    assert [(line.number, line.raw) for line in reader.job().lines] == [(x.number, x.raw) for x in lines_of(text)]


@quick
@given(st.lists(st.sampled_from(["1.5", "2.5", "nan", "inf"]), min_size=1, max_size=30))
def test_only_a_bad_loss_that_lasts_or_is_frequent_is_a_fault(values):
    sound = [step for step, value in enumerate(values, 1) if value[0].isdigit()]
    first_bad = max(sound, default=0) + 1
    *lapses, last = map(len, "".join(" " if value[0].isdigit() else "x" for value in values).split(" "))
    is_habit = sum(map(bool, lapses)) >= 2 and last <= min(max(lapses), 10)
    found = [fault.step for fault in metrics_of(steps(values)).faults]
    if last > 0 and not is_habit:
        assert found == [first_bad]
    elif len(values) - len(sound) < 5 or sum(map(bool, lapses)) < 2 or "".join(values[-16:]).count(".") == 16:
        assert found == []
    elif 3 * len(sound) <= 2 * len(values):
        assert len(found) == 1
        assert found[0] not in sound


@quick
@given(st.floats(1e-4, 1e5), st.floats(SPIKE_FACTOR * 1.01, 1e4), st.sampled_from([".8f", ".6E", "18.8f"]))
def test_no_spike_is_passed_over(usual, factor, form):
    text = b"".join(f"loss {usual * scale:{form}}\n".encode() for scale in (1, 0.5, factor, 1))
    ((offset, _),) = find_anomalies(Block(text, len(text), 1), b"loss ", usual)
    assert text.count(b"\n", 0, offset) == 2


@pytest.mark.parametrize(
    "unit", [*FRAGMENTS, "a", "1", "a.", "a-", "[", "(a", "token", "://a", "loss_", "a:1", "1it [0"]
)
def test_long_hostile_line_is_read(unit):
    """A pattern that takes more than linear time does not finish."""
    assert lines_of(f"step 1 loss 2.5 it/s {unit * (60_000 // len(unit))}\nend")[-1].text == "end"
