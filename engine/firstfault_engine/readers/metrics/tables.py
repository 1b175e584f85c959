"""Tables in a log, whose rows do not name their numbers: YOLO's, a notebook's, CSV."""

import math
import re
from itertools import takewhile
from typing import NamedTuple

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.lines import Line
from firstfault_engine.model.series import Role
from firstfault_engine.readers.metrics.names import LOSSES, epoch_column, is_rounded_rate, role_of, step_column

MAX_ROW_CHARS = 1000

_ROW_START = lazy_pattern(r"[ |│]{0,40}(?:\d{1,12}(?:/\d{1,12}|\.\d{1,20})?[ ,;|│]|,)")
_YOLO_ROW = lazy_pattern(r" {0,20}\d{1,6}/\d{1,6} +[\d.]{1,8}G ")
_BORDER = lazy_pattern(r" *[,;|│┃] *")
_TWO_WORDS = lazy_pattern(r"\b(train|training|val|valid|validation|test|learning|grad|global) (?=loss|rate|norm|step)")
_NUMBER = lazy_pattern(r"[-+]?(?:\d{1,40}(?:\.\d{0,40})?(?:e[-+]?\d{1,3})?|nan|inf)")
_CELL = lazy_pattern(r"[-+]?(?:\d[\d.:/]*(?:e[-+]?\d+)?[a-z%]{0,3}|nan|inf)|-?")


class Row(NamedTuple):
    values: list[tuple[str, Role, float | None]]  # None: left out
    step: int | None
    epoch: int | None


class Header(NamedTuple):
    line: Line
    names: list[str]


def header_cells(lower: str) -> list[str] | None:
    """Returns the names of the columns, if the line heads a table of losses by step or epoch."""
    if len(lower) > MAX_ROW_CHARS or ":" in lower or "=" in lower:
        return None
    names = _cells(lower, r" {2,}" if "  " in lower.strip() else " ")
    if len(names) < 2 or any(map(_NUMBER.fullmatch, names)) or not (step_column(names) or epoch_column(names)):
        return None
    return names if any(role_of(name) in LOSSES for name in names) else None


def row_cells(lower: str) -> list[str] | None:
    """Returns the cells of a line that consists mostly of numbers. A progress bar after them is left out."""
    if not _ROW_START.match(lower) or len(lower) > MAX_ROW_CHARS:
        return None
    cells = _cells(lower.partition(": ")[0].replace("no log", "-"), " +")
    numbers = sum(_CELL.fullmatch(cell) is not None for cell in cells)
    return cells if numbers > 1 and 2 * numbers > len(cells) else None


def read_row(cells: list[str], header: Header | None, text: str) -> Row | None:
    """Returns what the cells mean under the last header, or None if they are no row of it."""
    if header and len(header.names) - 1 <= len(cells) <= len(header.names):
        names = header.names
    elif _YOLO_ROW.match(text):
        # After the epoch and the memory come the losses, up to the count of objects.
        losses = takewhile(lambda cell: not cell.isdigit() or cell == "0", cells[2:])
        names = ["epoch", "memory", *(f"loss {number}" for number, _ in enumerate(losses, 1))]
    else:
        return None
    named = dict(zip(names, cells, strict=False))
    step, epoch = (_count(named.get(column(names) or "", "")) for column in (step_column, epoch_column))
    numbers = {name: float(cell) for name, cell in named.items() if _NUMBER.fullmatch(cell)}
    numbers = {name: number for name, number in numbers.items() if number or not is_rounded_rate(name, named[name])}
    values = [(name, role, number) for name, number in numbers.items() if (role := role_of(name))]
    return Row(without_placeholders(values), step, epoch) if values and (step, epoch) != (None, None) else None


def without_placeholders(values: list[tuple[str, Role, float]]) -> list[tuple[str, Role, float | None]]:
    """Returns a row's values, where an evaluation's NaN beside a training loss may only fill an empty cell."""
    is_training = any(role in ("loss", "part") and math.isfinite(number) for _, role, number in values)
    return [
        (name, role, None if is_training and role == "eval" and math.isnan(number) else number)
        for name, role, number in values
    ]


def _cells(lower: str, gap: str) -> list[str]:
    text = lower.strip(" |│┃")
    if _BORDER.search(text):
        return [cell.strip('"') for cell in _BORDER.split(text)]
    return re.split(gap, _TWO_WORDS.sub(r"\1_", text) if gap == " " else text)


def _count(cell: str) -> int | None:
    digits = cell.partition("/")[0].partition(".")[0]
    return int(digits) if digits.isdecimal() and len(digits) < 13 else None
