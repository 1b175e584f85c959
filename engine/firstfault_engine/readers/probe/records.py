"""Reads the probe's records: from their data where that came through whole, and else from the lines that people read.

docs/probe.md has the format.
"""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import from_json

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.lines import Line
from firstfault_engine.model.markers import MARK
from firstfault_engine.model.report import Location
from firstfault_engine.readers.text.cleaning import tidy

VERSION = 1

_DATA = lazy_pattern(r'\{"' + MARK + '": ?\\d')
_LINE = lazy_pattern(MARK + r"(?: rank (?P<rank>\d{1,9}))? \| +(?P<name>[a-z][a-z0-9 ]{0,40}): (?P<text>.*)")
_FRAME = lazy_pattern(r"^(?P<path>.{1,1000}?):(?P<line>\d{1,9}) in (?P<function>\S{1,200})")
_FRAME_PARTS = ("path", "line", "function", "package", "version")
_SENT = "firstfault run"  # the source of records that are in no log
_LEVELS = ("fault", "mistake", "warning", "withdrawn")


class Field(NamedTuple):
    name: str
    text: str
    line: Line
    value: dict[str, Any] | None = None  # the text in parts; only data has them


@dataclass
class Record:
    level: str
    kind: str
    summary: str
    line: Line
    rank: int | None
    step: int | None = None
    fields: list[Field] = field(default_factory=list)

    def named(self, name: str) -> list[Field]:
        return [each for each in self.fields if each.name == name]

    def get(self, name: str) -> str:
        """The text of the first field of this name, or none."""
        return next((each.text for each in self.named(name)), "")


class Reading(NamedTuple):
    records: list[Record]
    lines: list[Line]  # all that the probe printed
    newest_version: int


def read_records(lines: Iterable[Line]) -> Reading:
    records: list[Record] = []
    own: list[Line] = []
    newest = VERSION
    open_records: dict[tuple[str, int | None], Record] = {}
    # Processes that have no rank cannot be told apart, so several of one writer's records may await their data.
    awaiting: dict[tuple[str, int | None, str], list[Record]] = {}
    for line in lines:
        printed, start = _LINE.search(line.text), _DATA.search(line.text)
        if start or " | " in line.text:
            own.append(line)
        rank = int(printed["rank"]) if printed and printed["rank"] else None
        if start and (not printed or printed["name"] == "data"):
            data, is_whole = _parse(line.text[start.start() :])
            version = _count(data.get(MARK)) or VERSION
            newest = max(newest, version)
            if stated := _record_of(data, line, rank, is_known=version == VERSION):
                if not (twins := awaiting.get((line.source, stated.rank, stated.kind))):
                    records.append(stated)
                elif is_whole and version == VERSION:
                    _correct(twins.pop(), stated)
            open_records.pop((line.source, rank), None)
        elif printed:
            name, text, writer = printed["name"], printed["text"].strip(), (line.source, rank)
            if name in _LEVELS:
                kind, _, summary = text.partition(": ")
                records.append(record := Record(name, kind, summary, line, rank))
                open_records[writer] = record
                awaiting.setdefault((*writer, kind), []).append(record)
            elif name in ("note", "headroom", "data"):
                open_records.pop(writer, None)
            elif writer in open_records:
                _add(open_records[writer], Field(name, text, line))
    return Reading(records, own, newest)


def sent_records(sent: list[dict[str, Any]]) -> list[Record]:
    """The findings among what a job's processes sent to `firstfault run`."""
    known = ((Line(_SENT, number, "", ""), data) for number, data in enumerate(sent, 1) if data.get(MARK) == VERSION)
    return [record for line, data in known if (record := _record_of(data, line, None, is_known=True))]


def location_of(field: Field, code: str) -> Location | None:
    """The line of code that the field names, if it names one."""
    parts = _frame_of(field)
    with contextlib.suppress(ValidationError):
        return Location.model_validate({key: parts.get(key) for key in _FRAME_PARTS} | {"code": code or None})
    return None


def _frame_of(field: Field) -> dict[str, Any]:
    if field.value:
        return field.value
    release, _, frame = field.text.partition(", ") if field.name == "library" else ("", "", field.text)
    package, _, version = release.partition(" ")
    found = _FRAME.fullmatch(frame)
    return {**found.groupdict(), "package": package or None, "version": version or None} if found else {}


def _add(record: Record, printed: Field) -> None:
    if printed.name != "step":
        record.fields.append(printed)
    elif record.step is None and printed.text.isascii() and printed.text.isdecimal() and len(printed.text) < 16:
        record.step = int(printed.text)


def _parse(text: str) -> tuple[dict[str, Any], bool]:
    """The object that the text starts with, as far as it goes, and whether that is all of it."""
    try:
        return json.JSONDecoder().raw_decode(text)[0], True
    except (ValueError, RecursionError):
        pass
    try:
        return from_json(text, allow_partial=True), False
    except ValueError:
        return {}, False


def _record_of(data: dict[str, Any], line: Line, rank: int | None, is_known: bool) -> Record | None:
    """Of a newer version, only the keys that every version keeps are read."""
    level, kind, summary = (_text(data.get(key)) for key in ("level", "kind", "summary"))
    if level not in _LEVELS or not kind:
        return None
    rank = _count(data.get("rank")) if rank is None else rank
    margin = MARK if rank is None else f"{MARK} rank {rank}"

    def as_printed(text: str) -> Line:
        return replace(line, text=f"{margin} | {text}", raw=f"{margin} | {text}")

    record = Record(level, kind, summary, as_printed(f"{level}: {kind}: {summary}"), rank, _count(data.get("step")))
    fields = data.get("fields") if is_known else None
    for each in fields if isinstance(fields, list) else ():
        if isinstance(each, dict) and (name := _text(each.get("name"))) and (text := _text(each.get("text"))):
            value = _value(each.get("value"))
            record.fields.append(Field(name, text, as_printed(f"  {name}: {text}"), value))
    return record


def _correct(printed: Record, stated: Record) -> None:
    """The data is right where lines were lost, cut or mixed. Evidence still quotes the log's own lines."""
    lines = {(each.name, each.text): each.line for each in reversed(printed.fields)}
    printed.summary, printed.step = stated.summary, stated.step
    printed.fields = [each._replace(line=lines.get((each.name, each.text), each.line)) for each in stated.fields]


def _value(parts: object) -> dict[str, Any] | None:
    if not isinstance(parts, dict):
        return None
    return {key: _text(part) if isinstance(part, str) else part for key, part in parts.items()}


def _text(value: object) -> str:
    """Clean text: JSON's escapes hide control characters from the log's reader."""
    return tidy(value).strip() if isinstance(value, str) else ""


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 10**15 else None
