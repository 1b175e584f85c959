"""One value that stands for several: the results of two branches, or the items of a list."""

from collections.abc import Sequence, Sized
from dataclasses import replace

from firstfault_engine.analysis.origin.core.values import (
    CONSTANTS,
    Items,
    Name,
    Object,
    Table,
    Tensor,
    Unknown,
    Value,
    bounds,
    span_of,
    type_name,
)

MAX_DEPTH = 4


def join(values: Sequence[Value], depth: int = 0) -> Value:
    """What they have in common. A None among them is kept as the other possibility."""
    present = [value for value in values if value.data is not None]
    if present and len(present) < len(values):
        return replace(join(present, depth), other=next(value for value in values if value.data is None))
    first, data = values[0], values[0].data
    if all(each.data is data or (isinstance(data, CONSTANTS) and each.data == data) for each in values):
        return first
    types = {type_name(each.data) for each in values}
    if all(isinstance(each.data, Name) for each in values):  # as `torch.cuda.LongTensor` and `torch.LongTensor` are
        is_one = len({each.data.name.rpartition(".")[2] for each in values}) == 1
        return min(values, key=lambda each: len(each.data.name)) if is_one else Value(Unknown(), first.step)
    if len(types) > 1 or (depth > MAX_DEPTH and isinstance(data, Items | Table)):
        return Value(Unknown("float" if types == {"int", "float"} else ""), first.step)
    if all(isinstance(each.data, Tensor) for each in values):
        return Value(_tensor([each.data for each in values]), first.step)
    if all(isinstance(each.data, Items) for each in values):
        return Value(_items([each.data for each in values], depth), first.step)
    if all(isinstance(each.data, Table) and each.data.keys.keys() == data.keys.keys() for each in values):
        joined = {
            key: join([each.data.values[key] for each in values], _below(depth, data.values)) for key in data.values
        }
        return Value(replace(data, values=joined), first.step)
    if isinstance(data, Object):
        return first
    return _scalar(values, types.pop())


def _below(depth: int, parts: Sized) -> int:
    """A wide container counts for several levels, since the work multiplies with each."""
    return depth + 1 + len(parts) // 16


def _scalar(values: Sequence[Value], kind: str) -> Value:
    lows, highs = zip(*(bounds(each.data) for each in values), strict=True)
    low, high = None if None in lows else min(lows), None if None in highs else max(highs)
    varies = low != high or any(getattr(each.data, "varies", False) for each in values)
    spans = [*map(span_of, values)]
    joined = Unknown(kind, low, high, varies, _under_gap(spans), any(span.has_fractions for span in spans))
    return Value(joined, values[0 if high is None else highs.index(high)].step)


def _under_gap(spans: Sequence[Unknown]) -> int | None:
    ranges: set[tuple[int, int]] = set()
    for span in spans:
        if span.low is None or span.high is None:
            return None
        ends = [span.high] if span.under_gap is None else [span.under_gap, span.high]
        ranges.update(zip([span.low, span.high], ends, strict=False))
    under_gap, reached = None, min(ranges)[0]
    for low, high in sorted(ranges):
        under_gap, reached = reached if low > reached + 1 else under_gap, max(reached, high)
    return under_gap


def _tensor(tensors: list[Tensor]) -> Tensor:
    first = tensors[0]
    shapes = [each.sizes for each in tensors if each.sizes is not None and len(each.sizes) == len(first.sizes or ())]
    sizes = [join(axis) for axis in zip(*shapes, strict=True)] if len(shapes) == len(tensors) else None
    needs_grad = first.needs_grad if len({each.needs_grad for each in tensors}) == 1 else None
    dtype, span = join([each.dtype for each in tensors]), _scalar([each.span for each in tensors], "")
    return replace(first, sizes=sizes, dtype=dtype, span=span, needs_grad=needs_grad)


def _items(lists: list[Items], depth: int) -> Items:
    first = lists[0]
    if all((len(each.items), each.skipped) == (len(first.items), first.skipped) for each in lists):
        columns = zip(*(each.items for each in lists), strict=True)
        return replace(first, items=[join(column, _below(depth, first.items)) for column in columns])
    inner = [item for each in lists for item in each.items]
    return Items(first.type, [join(inner, _below(depth, inner))] if inner else [], None)
