"""Finds a report's line in a file that may have been edited since."""

import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.analysis.text_edits import split_lines
from firstfault_engine.model.report import Location
from firstfault_engine.readers.files.reading import clean_text

ALIKE_IN_PLACE, ALIKE_ELSEWHERE = 0.6, 0.85  # the share of an edited line that is left
MAX_LOG_BYTES = 64 * 1024**2  # that are searched
QUOTED_CHARACTERS = 60  # a log may cut a line short

_DEFINITION = re.compile(r"\s*(?:async +)?def +(\w+)")


class Found(NamedTuple):
    cell: int | None
    line: int
    is_edited: bool = False


class _Line(NamedTuple):
    cell: int | None
    number: int
    code: str
    function: str | None


def find_code(texts: Mapping[int | None, str], place: Location) -> Found | None:
    """Returns where the place's line is now, or what has become of it. None if it is gone.

    Of several that read the same, it is the one in the same function and cell, and then the nearest.
    """
    lines = [line for cell, text in texts.items() for line in _lines(cell, text)]
    code = _squeezed((place.code or "").strip().partition("\n")[0]).removesuffix("…")
    in_place = next((line for line in lines if (line.cell, line.number) == (place.cell, place.line)), None)
    if not code or (in_place and code in in_place.code):
        return in_place and Found(in_place.cell, in_place.number)
    lines = [line for line in lines if line.function == place.function] or lines if place.function else lines
    same = [line for line in lines if line.code == code or (len(code) > QUOTED_CHARACTERS and code in line.code)]
    if same:
        nearest = min(same, key=lambda line: (line.cell != place.cell, abs(line.number - place.line)))
        return Found(nearest.cell, nearest.number)
    alike = difflib.get_close_matches(code, [line.code for line in lines], 2, ALIKE_ELSEWHERE)
    if len(alike) == 1:
        edited = next(line for line in lines if line.code == alike[0])
        return Found(edited.cell, edited.number, True)
    if in_place and difflib.SequenceMatcher(None, code, in_place.code).ratio() >= ALIKE_IN_PLACE:
        return Found(in_place.cell, in_place.number, True)
    return None


def find_logged(file: Path, line: int, quoted: str) -> int | None:
    """Returns the line of a log that is nearest to `line` and shows the quoted text. Raises OSError."""
    with file.open("rb") as stream:
        rows = stream.read(MAX_LOG_BYTES).decode(errors="replace").split("\n")
    wanted = _squeezed(re.split(r"\*\*\*|…|\n", quoted.strip())[0])[:QUOTED_CHARACTERS]
    word = max(re.findall(r"[A-Za-z0-9]+", quoted.strip()[: len(wanted)]), key=len, default="")
    showing = (
        number
        for number, row in enumerate(rows, 1)
        if word in row and any(wanted in _squeezed(clean_text(part)) for part in row.split("\r"))
    )
    return min(showing, key=lambda number: abs(number - line), default=None)


def _lines(cell: int | None, text: str) -> Iterator[_Line]:
    around: list[tuple[int, str]] = []  # the open functions, each with its indent
    for number, line in enumerate(split_lines(text), 1):
        indent = len(line) - len(line.lstrip())
        if line.strip() and line.lstrip()[0] not in "#)":
            around = [each for each in around if each[0] < indent]
        if definition := _DEFINITION.match(line):
            around.append((indent, definition[1]))
        yield _Line(cell, number, _squeezed(line), around[-1][1] if around else None)


def _squeezed(code: str) -> str:
    return "".join(code.split())
