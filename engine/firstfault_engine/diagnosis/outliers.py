"""What every comparison of ranks needs."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Literal

from firstfault_engine.model.event import Event, Severity
from firstfault_engine.model.lines import Line

Side = Literal["initiator", "collateral"]


def odd_one_out(values: Mapping[int, Hashable]) -> list[int]:
    """The ranks whose value differs from that of a clear majority."""
    ranking = Counter(values.values()).most_common(2)
    if len(ranking) < 2 or ranking[0][1] == ranking[1][1]:
        return []
    return sorted(rank for rank, value in values.items() if value != ranking[0][0])


def inferred(signal: str, line: Line, *evidence: Line | None, rank: int | None = None, **facts: object) -> Event:
    """An event that a comparison worked out, and that `rank` started."""
    known, quoted = known_facts(**facts), [each for each in evidence if each]
    return Event("inferred", line, signal, Severity.ERROR, known, quoted, rank, rank_is_certain=rank is not None)


def known_facts(**facts: object) -> dict[str, str]:
    """The facts as text, less those that are None or False."""
    return {name: str(value) for name, value in facts.items() if value is not None and value is not False}
