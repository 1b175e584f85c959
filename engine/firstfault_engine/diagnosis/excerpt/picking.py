"""Collects lines for an excerpt, in the order in which they are needed, until its room is used up."""

from collections.abc import Collection, Iterable

from firstfault_engine.diagnosis.quoting import MAX_QUOTE
from firstfault_engine.excerpts import start_of
from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.lines import Line, template_of
from firstfault_engine.model.report import ExcerptFile, ExcerptLine
from firstfault_engine.model.run import Run

USUAL_WIDTH = 400  # characters of a line that is only context

_LINE_COST = 8  # for its number
_MAX_NAMED_RANKS = 4096
_PADDING = lazy_pattern(r"([^\w^~])\1{23,}")  # of boxes, rules and bars. Carets keep their length.


class Picker:
    def __init__(self, run: Run, room: int, withheld: Collection[str]) -> None:
        self._run = run
        self._withheld = withheld  # sources
        self._room = room
        self._picked: dict[tuple[str, int, str], tuple[Line, ExcerptLine]] = {}
        self._templates: set[str] = set()
        self._sources: set[str] = set()

    def take(self, lines: Iterable[Line], share: int, width: int = USUAL_WIDTH, only_new: bool = False) -> None:
        """Picks lines until they fill `share` characters. `only_new` passes over one that is like a picked one."""
        for line in lines:
            if min(share, self._room) <= 0:
                return
            if line.source in self._withheld:
                continue
            key, template = (line.source, line.number, line.text), template_of(line.text)
            if key in self._picked or not line.text.strip() or (only_new and template in self._templates):
                continue
            text = start_of(_PADDING.sub(r"\1" * 8, line.raw.rstrip()), min(width, MAX_QUOTE))
            self._picked[key] = line, ExcerptLine(line=line.cited_number, text=text, priority=len(self._picked))
            cost = len(text) + _LINE_COST + (0 if line.source in self._sources else len(line.source))
            share, self._room = share - cost, self._room - cost
            self._templates.add(template)
            self._sources.add(line.source)

    def files(self) -> list[ExcerptFile]:
        """Returns the picked lines in each file's order. The file with the most needed line comes first."""
        self._count_those_left_out()
        files: dict[str, list[tuple[Line, ExcerptLine]]] = {}
        for picked in self._picked.values():
            files.setdefault(picked[0].source, []).append(picked)
        return [
            ExcerptFile(source=source, lines=[quoted for _, quoted in sorted(lines, key=self._order)])
            for source, lines in files.items()
        ]

    def _order(self, picked: tuple[Line, ExcerptLine]) -> tuple[bool, int, int]:
        """A line that is in no file, such as the one on the exit code, has no position and goes last."""
        line = picked[0]
        return not line.position and line.number > 1, line.position, line.number

    def _count_those_left_out(self) -> None:
        """Has the first picked line of each kind stand for the others. Frames and steps always repeat."""
        log, seen = self._run.log, set()
        framed = {line for traceback in self._run.tracebacks for line in traceback.quoted}
        for line, quoted in self._picked.values():
            template = template_of(line.text)
            if template in seen or line.progress or line in framed or not any(map(str.isalpha, template)):
                continue
            seen.add(template)
            others = [each for each in log.like(line) if (each.source, each.number, each.text) not in self._picked]
            quoted.alike = len(others)
            ranks = {self._run.ranks.rank_of(each) for each in others[:_MAX_NAMED_RANKS]}
            quoted.alike_ranks = sorted(rank for rank in ranks if rank is not None)
