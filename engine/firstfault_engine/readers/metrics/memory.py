"""The memory in use, as a line of a log states it."""

from functools import lru_cache

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.readers.metrics.names import role_of

MEBIBYTES = {"k": 1 / 1024, "m": 1.0, "g": 1024.0, "t": 1024.0**2}

# Patterns run on the lower-cased line.
_WORD = lazy_pattern(r"mem|rss|ram\b|alloc")
_AMOUNT = r"((?:\d{1,3}(?:,\d{3}){1,4}(?!\d)|\d{1,15})(?:\.\d{1,20})?) ?(?:([kmgt])i?b?)?(?![a-z\d]|\.\d)"
_FIGURE = lazy_pattern(
    r"(?P<name>[\w/.-]{0,30}(?: (?:allocated|reserved|used|usage))?(?: ?\([kmgt]i?b\))?)['\"]?(?: ?[:=] {0,8}| {1,8})"
    rf"['\"]?{_AMOUNT}(?P<share> ?%)?(?: ?/ ?{_AMOUNT}| ?\( ?(?P<percent>\d{{1,3}}(?:\.\d{{1,9}})?)%\))?"
)
_QUALIFIER = lazy_pattern(
    r"(?:\b(?:gpu|cuda|cpu|host|max|maximum|peak|free|total|available|avail|allocated|reserved|used|shared) ){0,3}"
    r"[\w/.-]*$"
)
_ONES = str.maketrans("023456789", "1" * 9)
_UNIT = lazy_pattern(r"(?<![a-z])(?:([kmgt])i?b|(?:giga)?bytes)(?![a-z])")


def memory_in(lower: str) -> list[tuple[str, float, float | None]]:
    """Returns the name, amount and capacity of each figure. One with a unit comes in MiB, as its name says."""
    figures, end = [], 0
    for word in _WORD.finditer(lower, 0, 2000):
        before = lower[max(word.start() - 40, 0) : word.start()]
        start = word.start() - _qualifier_length(before.translate(_ONES))
        if word.start() < end or not (found := _FIGURE.match(lower, word.start())):
            continue
        end, name = found.end(), lower[start : found.end("name")]
        if role_of(name) != "memory":
            continue
        _, amount, unit, share, total, total_unit, percent = found.groups()
        scale = MEBIBYTES.get(unit or total_unit, 1)
        value = float(amount.replace(",", "")) * scale
        capacity = (
            float(total.replace(",", "")) * MEBIBYTES.get(total_unit, scale) if total else 100.0 if share else None
        )
        if percent and float(percent):
            capacity = value * 100 / float(percent)
        figures.append((f"{name} (%)" if share else f"{name} (mib)" if unit or total_unit else name, value, capacity))
    return figures


@lru_cache(maxsize=1024)
def _qualifier_length(before: str) -> int:
    found = _QUALIFIER.search(before)
    return len(found[0]) if found else 0


def mebibytes_of(name: str) -> float | None:
    """Returns how many MiB one unit of a metric is, where its name says so."""
    units = list(_UNIT.finditer(name))
    if not units:
        return None
    return MEBIBYTES[units[-1][1] or "g"] if units[-1][0] != "bytes" else 1 / 1024**2
