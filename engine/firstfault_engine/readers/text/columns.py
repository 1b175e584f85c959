"""Passes over the ordinary values of a metric in lines of one width, as a fixed format prints them.

There each digit has its column, and a slice with a step takes it from all lines at once.
"""

from binascii import unhexlify
from collections.abc import Iterator
from functools import cache

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.readers.text.block import Block

_DECIMAL = lazy_pattern(rb" *(?P<whole>\d+)\.\d+(?![\deE])")
_ODD = lazy_pattern(rb"\?\?*")  # a literal at its start is found fastest
_LABEL_COLUMNS = 3  # before a value, which show that it is the same metric in every line


def spans_to_search(block: Block, name: bytes, limit: float) -> Iterator[tuple[int, int]]:
    """Yields the parts of the text outside which all values after `name` are above zero and below `limit`."""
    done = 0
    for start, end, width in block.even_stretches:
        if marks := _marks(block.data, start, end, width, name, limit):
            yield done, start
            for odd in _ODD.finditer(marks):
                yield start + odd.start() * width, start + odd.end() * width
            done = end
    yield done, len(block.text)


def _marks(data: bytes, start: int, end: int, width: int, name: bytes, limit: float) -> bytes | None:
    """Returns `.` for each line whose value is ordinary and `?` for each other, or None if they share no column."""

    def column(index: int) -> bytes:
        return data[start + index : end : width]

    first, lines = data[start : start + width], (end - start) // width
    value = _DECIMAL.match(first, first.find(name) + len(name)) if first.count(name) == 1 else None
    if not value:
        return None
    lead, point = value.span("whole")
    fixed = (*range(max(lead - _LABEL_COLUMNS, 0), lead), point)
    if any(column(index) != first[index : index + 1] * lines for index in fixed):
        return None
    pairs = bytearray(2 * lines)
    pairs[::2], pairs[1::2] = column(lead), column(lead + 1 if lead + 1 < point else point + 1)
    # Read as hexadecimal, each line's first two digits become one byte.
    table = _marks_below(int(min(limit * 10.0 ** (2 - point + lead), 100)))
    return unhexlify(pairs).translate(table) if pairs.isdigit() else None


@cache
def _marks_below(limit: int) -> bytes:
    ordinary = {int(str(pair), 16) for pair in range(1, limit)}
    return b"".join(b"." if byte in ordinary else b"?" for byte in range(256))
