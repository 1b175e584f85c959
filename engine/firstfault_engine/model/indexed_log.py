"""One run's lines, with the means to search them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate

from firstfault_engine.model.lines import Line, template_of

_SHORT_CHARS = 20_000  # so little text is searched faster than a literal's template is made


class IndexedLog:
    """Lines that differ only in their numbers are searched once, since a thousand ranks may print them."""

    def __init__(self, lines: list[Line]) -> None:
        self.lines = lines
        self._positions = {line: position for position, line in enumerate(lines)}
        self._claimed: set[Line] = set()
        by_text: dict[str, list[Line]] = {}
        by_template: dict[str, list[Line]] = {}
        for line in lines:
            by_text.setdefault(line.text, []).append(line)
        for text, alike in by_text.items():
            by_template.setdefault(template_of(text), []).extend(alike)
        templates = [template.lower() for template in by_template]
        self._by_template = by_template
        self.groups = list(by_template.values())  # the lines of each template
        self._text = "\n".join(templates)
        self._ends = list(accumulate(len(template) + 1 for template in templates))  # of each, in that text
        self._vocabulary = " ".join(set(self._text.split()))
        self._short_text = "\n".join(by_text) if sum(map(len, by_text)) < _SHORT_CHARS else None

    def containing(self, *literals: str, even_claimed: bool = False) -> list[Line]:
        """The unclaimed lines that hold any of the literals, in order."""
        if self._short_text is not None:
            literals = tuple(filter(self._short_text.__contains__, literals))
        found = {line for literal in literals for line in self._lines_like(literal) if literal in line.text}
        return sorted(found if even_claimed else found - self._claimed, key=self.position)

    def mentioning(self, *words: str) -> list[Line]:
        """`containing` in any case and with any digits among the words, to narrow down where a pattern is tried."""
        return sorted({line for each in words for line in self._lines_like(each)} - self._claimed, key=self.position)

    def like(self, line: Line) -> list[Line]:
        """The lines that differ from this one only in their numbers, and itself."""
        return self._by_template.get(template_of(line.text), [])

    def claim(self, lines: Iterable[Line]) -> None:
        """Hides lines from searches: a reader has taken them for part of a traceback, a stack or a record."""
        self._claimed.update(lines)

    def is_claimed(self, line: Line) -> bool:
        return line in self._claimed

    def position(self, line: Line) -> int:
        """The line's index, or where a metric line that was not kept would be. One made for a dump comes last."""
        if (position := self._positions.get(line)) is not None:
            return position
        later = (index for index, each in enumerate(self.lines) if each.follows(line))
        return next(later, len(self.lines)) if line.progress else len(self.lines)

    def before(self, line: Line, count: int) -> list[Line]:
        """Up to `count` lines of the same file before `line`, the nearest first."""
        position = self.position(line)
        earlier = self.lines[max(position - count, 0) : position]
        return [each for each in reversed(earlier) if each.source == line.source]

    def after(self, line: Line, count: int) -> list[Line]:
        """Up to `count` lines of the same file after `line`."""
        position = self.position(line) + 1
        return [each for each in self.lines[position : position + count] if each.source == line.source]

    def _lines_like(self, literal: str) -> Iterator[Line]:
        wanted, longest_word = _search_terms(literal)
        offset = self._text.find(wanted) if self.lines and longest_word in self._vocabulary else -1
        while offset >= 0:
            group = bisect_right(self._ends, offset)
            yield from self.groups[group]
            offset = self._text.find(wanted, self._ends[group])


@cache
def _search_terms(literal: str) -> tuple[str, str]:
    wanted = template_of(literal).lower()
    return wanted, max(wanted.split(), key=len, default="")
