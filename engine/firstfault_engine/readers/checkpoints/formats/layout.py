"""Where a tensor's values lie in a file, and why a file gives none."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple


class NotReadable(ValueError):
    """The message completes a sentence that starts with the file's name."""


class CutShort(NotReadable):
    """The file is a checkpoint, and ends before its data does."""


class Layout(NamedTuple):
    name: str
    dtype: str  # as torch names it
    start: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    @property
    def extent(self) -> int:
        """The number of elements from its first to its last."""
        return 0 if 0 in self.shape else 1 + sum(stride * (size - 1) for stride, size in self._axes)

    @property
    def size(self) -> int:
        """The number of its elements, with those that `expand` repeats counted once."""
        return min(math.prod(size for _, size in self._axes), self.extent)

    def runs(self) -> Iterator[tuple[int, int]]:
        """Yields the offset and length of each unbroken stretch of its elements. A slice has gaps."""
        if self.size == self.extent:
            yield 0, self.extent
            return
        axes, length = self._axes, 1
        while axes[0][0] == length:
            length *= axes.pop(0)[1]
        (stride, size), *others = sorted(axes, key=lambda axis: -axis[1])  # `product` would hold the longest as a list
        for offsets in product(*(range(0, step * count, step) for step, count in others)):
            yield from ((sum(offsets) + offset, length) for offset in range(0, stride * size, stride))

    @property
    def _axes(self) -> list[tuple[int, int]]:
        return sorted(axis for axis in zip(self.strides, self.shape, strict=True) if axis[0] and axis[1] > 1)


def sizes_of(value: object) -> tuple[int, ...]:
    """Returns a list of sizes, strides or offsets. Raises NotReadable for anything else."""
    if isinstance(value, list) and len(value) <= 64 and all(type(each) is int and 0 <= each < 2**63 for each in value):
        return tuple(value)
    raise NotReadable("is damaged: a tensor has an impossible shape or place")
