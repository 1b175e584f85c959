"""The probe's records: versioned JSON data, and the lines that are rendered from it. docs/probe.md has the format.

Every printed line carries the mark and the rank, so it survives being mixed with other output.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

MARK = "firstfault-probe"
VERSION = 1  # raised only when a key changes its meaning: readers pass over keys, fields and levels that are new
MAX_TEXT_CHARACTERS = 2000
FINDING_LEVELS = ("mistake", "warning", "withdrawn")  # of the training checks
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")

Field = tuple[str, str]


class Value(str):
    """A field's text, with the same in parts for programs: `Value("a.py:3 in f", path="a.py", line=3, ...)`."""

    parts: dict[str, Any]

    def __new__(cls, text: str, **parts: Any) -> Value:
        value = super().__new__(cls, text)
        value.parts = parts
        return value


@dataclass
class Record:
    kind: str
    summary: str
    step: int | None = None
    fields: list[Field] = field(default_factory=list)
    level: str = "fault"  # or one of FINDING_LEVELS, which never stop the run
    late_fields: Callable[[], list[Field]] | None = field(default=None, repr=False)  # made only if it is printed

    def get(self, name: str) -> str | None:
        """The first field of this name, such as "at" or "module"."""
        return next((text for key, text in self.fields if key == name), None)

    def data(self) -> dict[str, Any]:
        """The record as JSON data. The keys that say most come first, as a log may cut a line short."""
        return {
            MARK: VERSION,
            "level": self.level,
            "kind": self.kind,
            "summary": _printable(self.summary),
            "step": self.step,
            "rank": current_rank(),
            "fields": [_field_data(name, text) for name, text in self.fields],
        }

    def lines(self) -> list[str]:
        return render(self.data())


class NumericFault(FloatingPointError):
    """Raised inside `with probe():` at the first fault."""

    def __init__(self, record: Record) -> None:
        super().__init__(record)
        self.record = record

    def __str__(self) -> str:
        place = self.record.get("at")
        return self.record.summary + (f", at {place}" if place else "")


def render(data: dict[str, Any]) -> list[str]:
    """The lines that people read, from a record's data."""
    step = [] if data["step"] is None else [f"  step: {data['step']}"]
    fields = [f"  {each['name']}: {each['text']}" for each in data["fields"]]
    return [f"{data['level']}: {data['kind']}: {data['summary']}", *step, *fields]


def printed_form(data: dict[str, Any], shown: Container[str] | None = None) -> str:
    """A record's lines, of all fields or those `shown`, and its data, unless a terminal is all that would get it."""
    lines = render({**data, "fields": [each for each in data["fields"] if shown is None or each["name"] in shown]})
    if not _is_terminal(sys.stderr):
        lines.append("  data: " + json.dumps(data, separators=(",", ":")))
    return _with_margin(lines, data["rank"])


def publish(record: Record) -> None:
    _write(printed_form(record.data()))


def emit(lines: Iterable[str]) -> None:
    """Print lines that are for people alone, such as a note or a table."""
    _write(_with_margin(map(_printable, lines), current_rank()))


def _with_margin(lines: Iterable[str], rank: int | None) -> str:
    prefix = MARK if rank is None else f"{MARK} rank {rank}"
    return "".join(f"{prefix} | {line}\n" for line in lines)


def _write(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # A closed stdout must not cost the record.
        sys.stdout.flush()
    # One write keeps the ranks' records apart. The first newline ends a progress bar.
    sys.stderr.write("\n" + text)
    sys.stderr.flush()


def _is_terminal(stream: Any) -> bool:
    """Whether the stream is a terminal or a notebook's cell. It may be an object that can only write."""
    return "ipykernel" in type(stream).__module__ or (hasattr(stream, "isatty") and stream.isatty())


def _field_data(name: str, text: str) -> dict[str, Any]:
    return {"name": name, "text": _printable(str(text)), **({"value": text.parts} if isinstance(text, Value) else {})}


def _printable(text: str) -> str:
    cut = text if len(text) <= MAX_TEXT_CHARACTERS else text[:MAX_TEXT_CHARACTERS] + " [cut]"
    return CONTROL_CHARACTERS.sub(" ", cut)


def current_rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    names = (*RANK_VARIABLES, "SLURM_PROCID") if os.environ.get("SLURM_NTASKS", "1") != "1" else RANK_VARIABLES
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), None)


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def table(rows: list[list[str]]) -> list[str]:
    widths = [max(len(cell) for cell in column) for column in zip(*rows)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]


def first_line(error: BaseException) -> str:
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message}"
