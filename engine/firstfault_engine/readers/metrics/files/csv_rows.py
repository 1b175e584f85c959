"""Metrics as CSV: Lightning's metrics.csv, Ultralytics' results.csv, Keras' and hand-written ones."""

import csv
import math
from collections.abc import Iterator
from typing import BinaryIO

from firstfault_engine.decoding import decode
from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.readers.metrics.files.records import DamagedError, Format, Record
from firstfault_engine.readers.metrics.files.text_rows import NAME_COLUMNS, lines_of, named_in_full
from firstfault_engine.readers.metrics.memory import memory_in
from firstfault_engine.readers.metrics.names import LOSSES, epoch_column, is_rounded_rate, role_of, step_column

_SPREADSHEET_NAN = ("#num!", "#div/0!", "#name?")  # the last is what becomes of -inf
_HISTORY = lazy_pattern(r"(?:metric|history|loss|log)[^/]*$")


def _header(line: str) -> tuple[list[str], str]:
    """Returns the names of the columns, and the delimiter."""
    delimiter = max(",;\t", key=line.count)
    return [name.strip(' "\r\n').lower() for name in line.split(delimiter)], delimiter


def _matches(path: str, head: bytes) -> bool:
    if not path.endswith((".csv", ".tsv")):
        return False
    first, *rows = decode(head).splitlines() or [""]
    names, delimiter = _header(first)
    is_counted = bool(step_column(names) or epoch_column(names))
    if is_counted and "value" in names and not set(NAME_COLUMNS).isdisjoint(names):
        names = [cell for row in rows for cell in row.lower().split(delimiter)]
    # A data set may have a column of losses too, and a table of trials one row for each run.
    is_history = _HISTORY.search(path) and all(not name or role_of(name) or "acc" in name for name in names)
    return bool(is_counted or is_history) and any(role_of(name.strip('"')) in LOSSES for name in names)


def _records(file: BinaryIO) -> Iterator[Record]:
    lines = lines_of(file)
    first = next(lines, "")
    names, delimiter = _header(first)
    if names[0] == "" and not (step_column(names) or epoch_column(names)):
        names[0] = "epoch"  # pandas' index
    unfinished = False

    def noting_the_end(line: str) -> str:
        nonlocal unfinished
        unfinished = not line.endswith("\n")
        return line

    rows = csv.reader(map(noting_the_end, lines), delimiter=delimiter)
    try:
        for row in rows:
            if not any(row) or (unfinished and (len(row) < len(names) or _may_be_cut(row[-1]))):
                continue
            cells = {name: cell.strip().lower() for name, cell in zip(names, row, strict=False)}
            yield Record(rows.line_num + 1, named_in_full(dict(_numbers(cells)), cells))
    except csv.Error:
        raise DamagedError(f"is damaged in line {rows.line_num + 1}") from None


def _may_be_cut(cell: str) -> bool:
    """A running job's last row may end in the first digits of a number, which must not be taken for a zero."""
    return not cell.strip(" 0.")


def _has_decimal_point(cells: dict[str, str]) -> bool:
    """Whether a row's commas part thousands, and not decimals. A loss shows it, as it is never a whole number."""
    return any(cell.rfind(".") > cell.rfind(",") for name, cell in cells.items() if role_of(name) in LOSSES)


def _numbers(cells: dict[str, str]) -> Iterator[tuple[str, float | None]]:
    comma: str | None = None
    for name, cell in cells.items():
        if not cell or cell in _SPREADSHEET_NAN:
            yield name, math.nan if cell else None
            continue
        if cell[-1] == "0" and is_rounded_rate(name, cell):
            continue
        digits = cell.removeprefix("tensor(").partition(", ")[0].rstrip(")").partition("/")[0]
        if comma is None and "," in digits:
            comma = "" if _has_decimal_point(cells) else "."
        try:
            yield name, float(digits.replace(",", comma or ""))
        except ValueError:
            if role_of(name) == "memory":  # with its unit
                yield from (figure[:2] for figure in memory_in(f"{name} {cell}"))


FORMAT = Format(_matches, _records, is_table=True)
