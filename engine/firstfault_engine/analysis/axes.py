"""What is known of a tensor's axes, and so of how many terms a reduction or a product sums."""

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Literal, NamedTuple

LONG_SUM = 1024  # terms
_FEW = 16  # such as the coordinates of a box

# A length, or what the axis runs over. "side" is an image's height or width, and "rows" are tokens or samples.
Axis = int | Literal["features", "side", "pixels", "rows"] | None
Axes = tuple[Axis | EllipsisType, ...]  # a leading `...` stands for any number of unknown axes
ANY_AXES: Axes = (...,)
FEATURES: Axes = (..., "features")
IMAGE: Axes = (None, "features", "side", "side")


class Terms(NamedTuple):
    """How many terms are summed into each element of a result."""

    length: Literal["long", "short", "unknown"] = "unknown"
    over: Literal["all elements", "pixels", "rows", "features", ""] = ""
    number: int | None = None  # if the shapes are constant


def known(axes: Axes) -> list[Axis]:
    return [axis for axis in axes if axis is not ...]


def is_open(axes: Axes) -> bool:
    return bool(axes) and axes[0] is ...


def index_of(axes: Axes, dim: int) -> int | None:
    """Returns where an axis stands in `axes`, if it is among those that are known."""
    if dim >= 0:
        return dim if dim < len(axes) and not is_open(axes) else None
    return len(axes) + dim if -dim <= len(axes) - is_open(axes) else None


def axis_at(axes: Axes, dim: int) -> Axis:
    index = index_of(axes, dim)
    return None if index is None or (axis := axes[index]) is ... else axis


def merged(axes: Sequence[Axis]) -> Axis:
    """Returns the one axis that these are flattened into."""
    lengths = [axis for axis in axes if type(axis) is int]
    if len(lengths) == len(axes):
        return math.prod(lengths)
    rest = [axis for axis in axes if axis != 1]
    if len(rest) == 1:
        return rest[0]
    return "pixels" if "pixels" in axes or axes.count("side") > 1 else "rows" if "rows" in axes else None


def terms_along(axis: Axis) -> Terms:
    if type(axis) is int:
        return Terms("long" if axis >= LONG_SUM else "short", "", axis)
    if axis == "pixels" or axis == "rows":
        return Terms("long", axis)
    return Terms("short", "features") if axis == "features" else Terms()


def reduced(axes: Axes, dims: Sequence[int] | None, keeps: bool) -> tuple[Axes, Terms]:
    """Returns the axes and the terms of a reduction. With no `dims` it is over all elements."""
    if dims is None:
        whole = terms_along(None if is_open(axes) else merged(known(axes)))
        is_long = whole.length == "unknown"
        return ANY_AXES if keeps else (), whole._replace(
            length="long" if is_long else whole.length, over="all elements"
        )
    summed = [axis_at(axes, dim) for dim in dims]
    terms = terms_along(merged(summed))
    if terms.length == "unknown" and len(dims) > 1 and set(summed) == {None}:
        is_spatial = {2, 3} <= set(dims) or {-1, -2} <= set(dims) or set(dims) == {1, 2}
        terms = Terms("long", "pixels") if is_spatial else terms
    elif list(dims) == [-2] and summed == [None] and axis_at(axes, -1) == "features":
        terms = Terms("long", "rows")
    gone = {index_of(axes, dim) for dim in dims}
    if None in gone:
        return ANY_AXES, terms
    return tuple(1 if at in gone else axis for at, axis in enumerate(axes) if keeps or at not in gone), terms


def broadcast(one: Axes, other: Axes) -> Axes:
    if one == other or not other:
        return one
    if not one:
        return other
    result: list[Axis] = []
    for dim in range(-max(len(known(one)), len(known(other))), 0):
        pair = [axis_at(side, dim) for side in (one, other) if is_open(side) or -dim <= len(side)]
        result.append(next((axis for axis in pair if axis not in (None, 1)), None if None in pair else 1))
    return (..., *result) if is_open(one) or is_open(other) else tuple(result)


def transposed(axes: Axes, first: int, second: int) -> Axes:
    if {first, second} == {-1, -2} and axis_at(axes, -2) is None and axis_at(axes, -1) in (None, "features"):
        return (*(axes[:-2] or (ANY_AXES if is_open(axes) else ())), "features", "rows")  # torch's usual layout
    one, other = index_of(axes, first), index_of(axes, second)
    if one is None or other is None:
        return ANY_AXES
    return tuple(axes[other if at == one else one if at == other else at] for at in range(len(axes)))


def sliced(axes: Axes) -> Axes:
    """Returns the axes of a slice, where only a short axis is known to stay so."""
    return tuple(("features" if axis <= _FEW else None) if type(axis) is int else axis for axis in axes)


def flattened(axes: Axes, start: int, end: int) -> Axes:
    first, last = index_of(axes, start), index_of(axes, end)
    if first is not None and last is not None:
        return (*axes[:first], merged(known(axes[first : last + 1])), *axes[last + 1 :])
    if end == -1 and 0 <= start <= 2:
        return (*[None] * start, "pixels" if start == 2 else None)
    return ANY_AXES


def reshaped(axes: Axes, sizes: Sequence[int | None]) -> Axes:
    """Returns the axes after `view`. `sizes` has None for each that is not constant."""
    result: list[Axis] = [None if size == -1 else size for size in sizes]
    whole = None if is_open(axes) else merged(known(axes))
    given = [size for size in sizes if size and size > 0]
    if type(whole) is int and -1 in sizes and len(given) == len(sizes) - 1:
        result[sizes.index(-1)] = whole // math.prod(given)
    elif result and result[-1] is None:
        if merged([axis_at(axes, -2), axis_at(axes, -1)]) == "pixels" and len(sizes) <= 3:
            result[-1] = "pixels"
        elif axis_at(axes, -1) == "features":
            result[-1] = "features"
    return tuple(result)


def multiplied(left: Axes, right: Axes) -> tuple[Axes, Terms]:
    """Returns the axes and the terms of a matrix product."""
    inner = {axis_at(left, -1), axis_at(right, -2)} - {None}
    lengths = [axis for axis in inner if type(axis) is int]
    terms = terms_along(lengths[0] if lengths else inner.pop() if len(inner) == 1 else None)
    if any(len(side) < 2 and not is_open(side) for side in (left, right)):
        return ANY_AXES, terms
    batch = broadcast(*(side[:-2] or (ANY_AXES if is_open(side) else ()) for side in (left, right)))
    return (*batch, axis_at(left, -2), axis_at(right, -1)), terms


def contracted(equation: str, operands: Sequence[Axes]) -> tuple[Axes, Terms]:
    """Returns the axes and the terms of an `einsum`."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    words = [word.rpartition("...")[2] for word in inputs.split(",")]
    if not arrow or len(words) != len(operands):
        return ANY_AXES, Terms()
    lengths: dict[str, Axis] = {}
    for word, axes in zip(words, operands, strict=True):
        for dim, letter in enumerate(word, -len(word)):
            if lengths.get(letter) in (None, 1):
                lengths[letter] = axis_at(axes, dim)
    summed = [letter for letter in lengths if letter not in output]
    if len(summed) == 1 and lengths[summed[0]] is None and len(words) == 2:
        # Features come last, unless the operands are known to be laid out as images are.
        if all(word.endswith(summed[0]) for word in words):
            lengths[summed[0]] = "features"
        elif all(word[-2:-1] == summed[0] and word[-1] in output for word in words) and words[0] != words[1]:
            lengths[summed[0]] = "rows"
    result = tuple(lengths.get(letter) for letter in output.rpartition("...")[2])
    terms = terms_along(merged([lengths[letter] for letter in summed]))
    return (..., *result) if "..." in output else result, terms
