"""Indexes a block of whole lines by template, without making an object of each line.

A line's template is what remains without hexadecimal digits, signs, padding and the glyphs of a bar. Here a line also
ends at a carriage return, and then shares its number with the next.
"""

from bisect import bisect_right
from collections.abc import Iterator, Set
from functools import cached_property
from io import BytesIO
from itertools import compress, count, groupby
from operator import attrgetter

MAX_LINE_BYTES = 128 * 1024  # a longer line is read in pieces

_SEGMENT_BYTES = 16 * 1024  # asking for one line costs the splitting of this much
_BAR_BYTES = 4096  # without a line feed
_VARYING = b"0123456789abcdef -+#" + bytes(range(128, 256))
_NEWLINE, _RETURN = b"\n\r"  # as numbers, which are found fastest
_NO_LINE_END = bytes(range(256)).translate(None, b"\r\n")


def template_of(line: bytes) -> bytes:
    """Returns the template of a line."""
    return line.translate(None, _VARYING)


class _Segment:
    """Consecutive lines of a block. Most segments of a large log repeat one template, and are never split."""

    _lines: list[bytes] | None = None
    _templates: list[bytes] | None = None
    _line_ends: bytes | None = None

    def __init__(self, block: bytes, offset: int, end: int, index: int, number: int) -> None:
        self._block, self.offset, self.end, self.index, self._number = block, offset, end, index, number
        stripped = block[offset:end].translate(None, _VARYING)
        has_newlines = _NEWLINE in stripped
        self._is_mixed = has_newlines and _RETURN in stripped
        if self._is_mixed and b"\r\n" in stripped:
            # Only the text itself tells a CRLF from the two ends of a line that has nothing left.
            stripped = block[offset:end].replace(b"\r\n", b"\n").translate(None, _VARYING)
            self._is_mixed = _RETURN in stripped
        self._stripped = stripped
        # A piece of a long line has no end.
        first = stripped[: stripped.find(_NEWLINE if has_newlines else _RETURN) + 1] or stripped + b"\r"
        self.size = len(stripped) // len(first) or 1
        self.width = 0  # of each line, if they repeat one template and seem equally long
        if not self._is_mixed and (first * self.size).startswith(stripped):
            self.distinct = {first[:-1]}
            width, rest = divmod(end - offset, self.size)
            if not rest and block[offset + width - 1] in b"\r\n":
                self.width = width
        else:
            self._templates = stripped.replace(b"\r", b"\n").splitlines()
            self.distinct, self.size = set(self._templates), len(self._templates)
        self._newlines = stripped.count(_NEWLINE) if self._is_mixed else self.size * has_newlines
        self.next_number = number + self._newlines

    @property
    def templates(self) -> list[bytes]:
        self._templates = self._templates or [*self.distinct] * self.size
        return self._templates

    def line(self, before: int) -> bytes:
        """Returns the line that has so many before it."""
        if self._lines is None:
            text = self._block[self.offset : self.end]
            if _RETURN in text:
                text = (text.replace(b"\r\n", b"\n") if self._newlines else text).replace(b"\r", b"\n")
            self._lines = BytesIO(text).readlines()  # several times as fast as `splitlines`
        return self._lines[before].rstrip(b"\n")

    def number(self, before: int) -> int:
        """Returns the number of the line that has so many before it."""
        if not self._is_mixed:
            return self._number + min(before, self._newlines)
        self._line_ends = self._line_ends or self._stripped.translate(None, _NO_LINE_END)
        return self._number + self._line_ends.count(b"\n", 0, before)


class Block:
    """Lines are known by their index in the block."""

    def __init__(self, data: bytes, length: int, number: int) -> None:
        """The first `length` bytes of `data` are whole lines, of which the first has that number."""
        self.data = data
        self.text = memoryview(data)[:length]
        self.has_long_line = False
        self.size = 0
        self._segments: list[_Segment] = []
        start = 0
        while start < length:
            end = self._segment_end(start, length)
            segment = _Segment(data, start, end, self.size, number)
            self._segments.append(segment)
            self.size += segment.size
            number = segment.next_number
            start = end
        self.next_number = number
        self._indices = [segment.index for segment in self._segments]

    def templates(self) -> set[bytes]:
        return {template for segment in self._segments for template in segment.distinct}

    @cached_property
    def even_stretches(self) -> list[tuple[int, int, int]]:
        """Returns the start, end and line width of each stretch of one template whose lines seem equally long."""
        stretches = []
        for (width, _), group in groupby(self._segments, attrgetter("width", "distinct")):
            if width:
                segments = list(group)
                stretches.append((segments[0].offset, segments[-1].end, width))
        return stretches

    def last_of_each_template(self) -> dict[bytes, int]:
        last: dict[bytes, int] = {}
        for segment in reversed(self._segments):
            if new := segment.distinct.difference(last):
                indices = dict(zip(segment.templates, count(segment.index)))
                last.update({template: indices[template] for template in sorted(new)})
        return last

    def find(self, wanted: Set[bytes]) -> Iterator[tuple[int, bytes, bytes]]:
        """Yields the index, template and text of lines with these templates. The caller may drop some meanwhile."""
        for segment in self._segments:
            if not segment.distinct.isdisjoint(wanted):
                first, templates = segment.index, segment.templates
                for index in compress(count(), map(wanted.__contains__, templates)):
                    yield first + index, templates[index], segment.line(index)

    def find_backwards(self, wanted: Set[bytes]) -> Iterator[tuple[int, bytes]]:
        """Yields the index and text of lines with these templates, the last one first."""
        for segment in reversed(self._segments):
            if not segment.distinct.isdisjoint(wanted):
                for index in compress(
                    count(segment.size - 1, -1), map(wanted.__contains__, reversed(segment.templates))
                ):
                    yield segment.index + index, segment.line(index)

    def indices(self, wanted: Set[bytes], start: int, end: int) -> Iterator[int]:
        """Yields the indices from `start` to before `end` of lines with these templates."""
        first = bisect_right(self._indices, max(start, 0)) - 1
        for segment in self._segments[first : bisect_right(self._indices, end - 1)]:
            if not segment.distinct.isdisjoint(wanted):
                skipped = max(start - segment.index, 0)
                templates = segment.templates[skipped : end - segment.index]
                yield from compress(count(segment.index + skipped), map(wanted.__contains__, templates))

    def line(self, index: int) -> bytes:
        segment = self._segment_of(index)
        return segment.line(index - segment.index)

    def template(self, index: int) -> bytes:
        segment = self._segment_of(index)
        return segment.templates[index - segment.index]

    def number(self, index: int) -> int:
        """Returns the line's number in its file."""
        segment = self._segment_of(index)
        return segment.number(index - segment.index)

    def index_at(self, offset: int) -> int:
        """Returns the index of the line that holds this byte of the text."""
        segment = self._segments[bisect_right(self._segments, offset, key=attrgetter("offset")) - 1]
        return segment.index + len(self.data[segment.offset : offset + 1].splitlines()) - 1

    def _segment_of(self, index: int) -> _Segment:
        return self._segments[bisect_right(self._indices, index) - 1]

    def _segment_end(self, start: int, length: int) -> int:
        data = self.data
        for size in (_SEGMENT_BYTES, MAX_LINE_BYTES):
            limit = min(start + size, length)
            newline = data.find(b"\n", start, limit)
            # A bar's redraws, each after a carriage return, are kept apart from what is printed between them.
            if not 0 <= newline < start + _BAR_BYTES and (
                end := data.rfind(b"\r", start, newline - 1 if newline >= 0 else limit) + 1
            ):
                return end
            if newline >= 0:
                end = data.rfind(b"\n", newline, limit) + 1
                return end + (data.startswith(b"\r", end, length) and not data.startswith(b"\r\n", end))
        self.has_long_line = True
        # A cut at a space leaves a secret in one piece, where it is recognised.
        return max(data.rfind(b" ", start, limit), limit - 1000)
