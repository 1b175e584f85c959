"""Reads what a call does to the axes of its operand."""

import ast
import re
from collections.abc import Sequence

from firstfault_engine.analysis import axes
from firstfault_engine.analysis.axes import ANY_AXES, Axes, Terms
from firstfault_engine.analysis.flow.core.state import Call
from firstfault_engine.analysis.flow.core.values import NONE, Const, ListValue, Value, facts_of
from firstfault_engine.analysis.module import last_name

_SIDES = ({"h", "w"}, {"height", "width"})
_SAME_AXES = frozenset({"contiguous", "clone", "detach", "cpu", "cuda", "flip", "roll", "requires_grad", "pin_memory"})


def integer(value: Value | None) -> int | None:
    return value.value if type(value) is Const and type(value.value) is int else None


def sizes(values: Sequence[Value]) -> list[int | None] | None:
    """Returns the sizes in `2, 3` or `(2, 3)`, with None for each that is not constant. None if it is a shape."""
    if len(values) == 1 and type(values[0]) is ListValue:
        return [integer(item) for item in values[0].items] if values[0].exact else None
    if len(values) == 1 and integer(values[0]) is None:  # it may be a whole shape
        return None
    return [integer(value) for value in values] or None


def after_view(name: str, call: Call, given: Axes) -> Axes:
    if name in _SAME_AXES:
        return given
    if name in ("t", "T", "mT"):
        return axes.transposed(given, -2, -1)
    if name in ("view_as", "reshape_as", "expand_as"):
        return facts_of(call.get(1)).axes
    if name == "rearrange":
        return _rearranged(call.get(1, "pattern"))
    if name == "flatten":
        start, end = integer(call.get(1, "start_dim") or Const(0)), integer(call.get(2, "end_dim") or Const(-1))
        return ANY_AXES if start is None or end is None else axes.flattened(given, start, end)
    if name in ("chunk", "split"):
        is_of_features = integer(call.get(2, "dim")) == -1 and axes.axis_at(given, -1) == "features"
        return given if is_of_features else ANY_AXES
    numbers = None if call.is_open else sizes(call.args[1:] or list(call.keywords.values()))
    if numbers and name in ("view", "reshape"):
        result = axes.reshaped(given, numbers)
        written = call.node.args if isinstance(call.node, ast.Call) else []
        written = written[-1].elts if written and isinstance(written[-1], ast.Tuple | ast.List) else written
        if len(written) != len(result):
            return result
        return tuple("pixels" if _counts_pixels(size) else axis for axis, size in zip(result, written, strict=True))
    dims = [dim for dim in numbers or () if dim is not None]
    if not numbers or len(dims) != len(numbers):
        return ANY_AXES
    if name in ("transpose", "swapaxes", "swapdims") and len(dims) == 2:
        return axes.transposed(given, *dims)
    if name == "permute":
        return tuple(axes.axis_at(given, dim % len(dims) - len(dims)) for dim in dims)
    if name == "unsqueeze" and (at := axes.index_of((*given, 1), dims[0])) is not None:
        return (*given[:at], 1, *given[at:])
    return ANY_AXES


def _rearranged(pattern: Value | None) -> Axes:
    """Returns the axes after one of einops' patterns, if it merges the sides of an image."""
    text = pattern.value if type(pattern) is Const and type(pattern.value) is str else ""
    groups = [set(group.strip("()").split()) for group in re.findall(r"\(.*?\)|\S+", text.partition("->")[2])]
    found = tuple(any(sides <= group for sides in (*_SIDES, {"x", "y"})) for group in groups)
    return tuple("pixels" if each else None for each in found) if any(found) and "..." not in text else ANY_AXES


def _counts_pixels(size: ast.expr) -> bool:
    """Whether it is written as a height times a width."""
    is_product = isinstance(size, ast.BinOp) and isinstance(size.op, ast.Mult)
    return is_product and {last_name(part).lower() for part in ast.iter_child_nodes(size)} - {""} in _SIDES


def after_reduction(name: str, call: Call, given: Axes) -> tuple[Axes, Terms]:
    position = 2 if name in ("norm", "vector_norm") else 1
    dim = call.get(position, "dim", "axis")
    keeps = call.get(position + 1, "keepdim", "keepdims") == Const(True)
    if (dim is None or dim == NONE) and not call.is_open:
        return axes.reduced(given, None, keeps)
    dims = sizes([dim]) if dim else None
    if not dims or None in dims:
        return ANY_AXES, Terms()
    return axes.reduced(given, [each for each in dims if each is not None], keeps)


def of_literal(data: Value) -> Axes:
    """Returns the axes of `torch.tensor(data)`."""
    found: list[int] = []
    while type(data) is ListValue and data.exact and data.items and len(found) < 8:
        found.append(len(data.items))
        data = data.items[0]
    return tuple(found) if type(data) is Const else ANY_AXES
