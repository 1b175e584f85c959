"""Limits how much of a job's logs is decoded and held in memory."""

from typing import NamedTuple

from firstfault_engine.model.lines import Line

MAX_KEPT_BYTES = 80_000_000
_LINE_OVERHEAD = 450  # of the object, its numbers and its two strings, and of indexing it later
_LONG_LINE = 500
_LONG_LINE_FACTOR = 10  # long lines seldom repeat, and later stages hold an object for each of their words


class Allowance(NamedTuple):
    """How many lines one source may read of those that are of use only in bulk."""

    plain: int = 5000  # lines of no known interest, from its start
    measured: int = 4000  # lines before metric lines are sampled
    tail: int = 400
    routine_repeats: int = 40  # metric lines of one template that are all read, and those around a turn for the worse

    @classmethod
    def among(cls, sources: int) -> "Allowance":
        whole = cls()
        share = max(sources // 4, 1)
        return cls(
            max(whole.plain // share, 100),
            max(whole.measured // share, 16),
            max(whole.tail * 8 // max(share, 8), 40),
            max(whole.routine_repeats * 8 // max(share, 8), 6),
        )


class Budget:
    """Counts the memory of a job's kept lines. Once it is crowded, only known messages are kept; once full, none."""

    def __init__(self, limit: int = MAX_KEPT_BYTES) -> None:
        self.limit = limit
        self.used = 0
        self._templates: set[int] = set()

    @property
    def is_crowded(self) -> bool:
        return self.used * 3 > self.limit * 2

    @property
    def is_full(self) -> bool:
        return self.used > self.limit

    def spend(self, line: Line) -> None:
        width = 1 if line.raw.isascii() else 4
        self.used += _LINE_OVERHEAD + width * len(line.raw) * (1 if line.raw is line.text else 2)
        self.used += _LONG_LINE_FACTOR * max(len(line.text) - _LONG_LINE, 0)

    def is_first(self, template: int) -> bool:
        """Whether this template comes for the first time, and there is room to remember it."""
        if self.is_full or template in self._templates:
            return False
        self._templates.add(template)
        return True
