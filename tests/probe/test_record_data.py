"""A record is data. The report is the same from the data, from the lines that people read, and from both."""

import io
import json
import random
import re
import sys
from pathlib import Path

import pytest

import firstfault
from firstfault_engine.readers.probe import records as probe_records
from firstfault_probe.record import MARK, VERSION, Record, Value, publish, render
from firstfault_rules.failures import load_catalogue

SAMPLES = {entry.id: entry.sample for entry in load_catalogue().entries if f"{MARK} " in entry.sample}
STORED = Path(__file__).parents[1] / "project" / "stored"
FIELDS = [
    ("at", Value("/my code/model.py:34 in forward", path="/my code/model.py", line=34, function="forward")),
    ("code", "att = q @ k.mT"),
    ("precision", "fp16"),
    ("operand", "float16 [4, 7, 16], largest 754 (limit 65,504)"),
    ("operand", "float16 [4, 16, 7], largest 818 (limit 65,504)"),
]


@pytest.fixture
def printed(capsys, monkeypatch):
    def lines(kind="overflow", step=5, fields=FIELDS, rank=1, summary="aten.bmm made +Inf", level="fault"):
        monkeypatch.setenv("RANK", "" if rank is None else str(rank))
        publish(Record(kind, summary, step, list(fields), level))
        return capsys.readouterr().err.strip().splitlines()

    return lines


def data_of(line):
    return json.loads(line.partition(" data: ")[2])


def report_on(lines):
    return firstfault.diagnose_text("\n".join(lines) + "\n")


def essence(lines):
    """All of the report but the numbers of its lines, and its excerpt of the log."""
    return re.sub(r'"source":"[^"]*","line":\d+', "", report_on(lines).model_dump_json(exclude={"excerpt"}))


def test_the_data_is_typed_and_the_lines_are_rendered_from_it(printed):
    *lines, last = printed(fields=FIELDS[:2])
    assert data_of(last) == {
        "firstfault-probe": 1,
        "level": "fault",
        "kind": "overflow",
        "summary": "aten.bmm made +Inf",
        "step": 5,
        "rank": 1,
        "fields": [
            {
                "name": "at",
                "text": FIELDS[0][1],
                "value": {"path": "/my code/model.py", "line": 34, "function": "forward"},
            },
            {"name": "code", "text": "att = q @ k.mT"},
        ],
    }
    assert lines == [f"firstfault-probe rank 1 | {line}" for line in render(data_of(last))]
    assert (probe_records.MARK, probe_records.VERSION) == (MARK, VERSION)


def test_a_terminal_gets_only_the_lines(monkeypatch):
    monkeypatch.setattr(sys, "stderr", type("Terminal", (io.StringIO,), {"isatty": lambda _: True})())
    publish(Record("overflow", "it happened", 5))
    assert sys.stderr.getvalue().strip().splitlines() == [
        f"{MARK} | fault: overflow: it happened",
        f"{MARK} |   step: 5",
    ]


@pytest.mark.parametrize("name", SAMPLES)
def test_lines_data_and_both_give_one_report(name, printed):
    both = []
    for block in re.split(r"(?m)^(?=.*\| (?:fault|mistake|warning): )", SAMPLES[name])[1:]:
        rank = re.search(r"rank (\d+) \|", block)
        (level, head), *fields = re.findall(r"(?m)\| +([a-z ]+): (.*)", block)
        step = next((int(text) for key, text in fields if key == "step"), None)
        kind, _, summary = head.partition(": ")
        fields = [field for field in fields if field[0] not in ("step", "note")]
        both += printed(kind, step, fields, rank and rank[1], summary, level)
    data = [line for line in both if " data: " in line]
    wanted = essence([line for line in both if line not in data])
    assert f'"id":"{name}"' in wanted
    assert essence(both) == wanted
    assert essence(data) == wanted
    assert report_on([json.dumps(data_of(line)) for line in data]).cause == report_on(data).cause, "as JSON lines"


def test_every_operand_is_evidence(printed):
    quoted = [each.text for each in report_on(printed()).cause.evidence]
    assert [text for text in quoted if "operand:" in text] == printed()[-3:-1]


def test_the_data_makes_up_for_lost_and_cut_lines(printed):
    head, _, at, *_, data = printed()
    assert essence([head, at[:45], data + " [repeated 2x across cluster]"]) == essence(printed())


def test_a_frame_is_taken_in_its_parts(printed):
    at = Value("a.py:3 in my step", path="a.py", line=3, function="my step")
    assert report_on(printed(fields=[("at", at)])).cause.location.function == "my step"


def test_data_that_is_cut_anywhere_spoils_nothing(printed):
    *lines, data = printed()
    wanted = essence(lines)
    for end in range(data.index("data: ") + 6, len(data), 7):
        assert essence([*lines, data[:end]]) == wanted, data[:end]
    alone = report_on([data[: data.index("precision")]]).cause
    assert (alone.id, alone.step, alone.rank, alone.location.line) == ("probe-overflow", 5, 1, 34)


def test_processes_without_a_rank_may_be_mixed(printed):
    first = printed("overflow", 5, rank=None)
    second = printed("bad-input", 9, [("at", "data.py:2 in load"), *FIELDS[1:]], rank=None)
    cause = report_on([line for pair in zip(first, second, strict=True) for line in pair]).cause
    assert (cause.id, cause.step, cause.location.line) == ("probe-overflow", 5, 34)


def test_a_newer_version_is_read_as_far_as_it_is_known(printed):
    *lines, data = printed()
    newer = data.replace('probe":1', 'probe":2').replace('"line":34', '"line":99')
    for log, line in (([*lines, newer], 34), ([newer], None)):
        report = report_on(log)
        assert (report.cause.id, report.cause.step, report.cause.rank) == ("probe-overflow", 5, 1)
        assert (report.cause.location and report.cause.location.line) == line
        assert any("newer probe" in note for note in report.notes)


def test_new_keys_fields_and_levels_are_passed_over(printed):
    *lines, data = printed(fields=[*FIELDS, ("weather", Value("fine", degrees=20))])
    other = printed("shapes", 1, [("at", "other.py:1 in f"), ("operand", "other")], level="detail")
    assert essence([*lines, data[:-1] + ',"pid":7}', *other]) == essence(printed())


def test_a_fault_of_an_unknown_kind_is_no_all_clear(printed):
    cause = report_on(printed("from-the-future")).cause
    assert (cause.id, cause.confidence, cause.location.line) == ("probe-other-fault", "likely", 34)


def test_escapes_in_the_data_hide_no_secret_and_no_control_character(printed):
    token = "hf_" + "a1B2" * 9
    data = printed(fields=[FIELDS[0], ("code", "login(TOKEN)")])[-1].replace("TOKEN", "\\u001b[2J\\u0068" + token[1:])
    assert report_on([data]).cause.location.code == "login(***)"


def test_data_of_the_wrong_types_is_no_crash(printed):
    chance, strange = random.Random(0), [None, True, -1, 10**30, 1.5, "", "x", [], [[]], {}, {"line": "x"}]
    for _ in range(100):
        data = data_of(printed()[-1])
        for _ in range(2):
            fields = data["fields"] if _ == 0 else [{}]
            holder = chance.choice([data, fields[0], fields[0].get("value", data)])
            holder[chance.choice([*holder, "value"])] = chance.choice(strange)
        assert report_on([*printed()[:-1], f"{MARK} rank 1 |   data: {json.dumps(data)}"]).verdict == "failure"


@pytest.mark.parametrize("name", ["probe-0.log", "probe-1.log"])
def test_what_released_probes_printed_is_still_diagnosed(name):
    cause = firstfault.diagnose([STORED / name]).cause
    assert (cause.id, cause.confidence, cause.step, cause.rank) == ("probe-square-overflow", "confirmed", 1, 1)
    assert (cause.location.path, cause.location.line) == ("/tmp/job/train.py", 3)
    assert cause.verify == "firstfault probe -- python train.py"
