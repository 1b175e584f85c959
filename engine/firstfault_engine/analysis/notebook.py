"""Makes one module of a notebook's cells. IPython's own syntax is masked in place, so that every offset stays."""

import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from firstfault_engine.analysis.module import Module, parse
from firstfault_engine.errors import InputError

_PYTHON_CELL_MAGICS = ("time", "timeit", "capture", "prun", "debug", "px")
_CELL_MAGIC = re.compile(r"\s*%%(\w+)")
_TIMED_STATEMENT = re.compile(r"(?m)^([ \t]*)(%time(?:it)? +)(?=\w)")
_MAGIC = re.compile(
    r"(?m)^([ \t]*(?:\w[\w, ]*= *)?)((?:[%!?](?![ =])|! )(?:[^\r\n\\]|\\\r?\n|\\)*|[\w.]+\?{1,2}(?=\r?$))"
)
_AUTOMAGIC = re.compile(r"(?m)^()((?:pip|conda|cd|ls|cat|mkdir) [^=(\r\n][^\r\n]*)")
_VISIBLE = re.compile(r"[^\r\n]")


def notebook_module(path: Path, cells: Sequence[str]) -> tuple[Module, list[str]]:
    """Returns the module, and the reason for each cell that had to be left out."""
    texts, problems = [], []
    for number, cell in enumerate(cells, 1):
        try:
            texts.append(_as_python(cell))
        except InputError as error:
            texts.append(_blank(cell))
            problems.append(f"cell {number} {error}")
    starts = [0, *accumulate(len(text) + 1 for text in texts[:-1])]
    return Module(path, "".join(f"{text}\n" for text in texts), starts), problems


def is_python(cell: str) -> bool:
    """Whether the cell parses, its magics aside."""
    try:
        _as_python(cell)
    except InputError:
        return False
    return True


def _as_python(cell: str) -> str:
    magic = _CELL_MAGIC.match(cell)
    if magic and magic[1] not in _PYTHON_CELL_MAGICS:
        return _blank(cell)
    try:
        parse(cell)
    except InputError:
        cell = _TIMED_STATEMENT.sub(lambda match: match[1] + "0;".ljust(len(match[2])), cell)
        for pattern in (_MAGIC, _AUTOMAGIC):
            cell = pattern.sub(lambda match: f"{match[1]}0{_blank(match[2])[1:]}", cell)
        parse(cell)
    return cell


def _blank(text: str) -> str:
    return _VISIBLE.sub(" ", text)
