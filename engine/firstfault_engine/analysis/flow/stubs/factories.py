"""Works out the facts of what a factory such as `zeros` or `arange` gives."""

from functools import reduce

from firstfault_engine.analysis import axes, ranges
from firstfault_engine.analysis import operator_table as table
from firstfault_engine.analysis.axes import ANY_AXES
from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    NONE,
    Const,
    ListValue,
    Value,
    facts_of,
)
from firstfault_engine.analysis.flow.stubs import shapes
from firstfault_engine.analysis.layout import is_test
from firstfault_engine.analysis.precision import (
    Facts,
)
from firstfault_engine.analysis.ranges import ANY, Range

MAX_LITERALS = 64


def facts_of_made(state: State, name: str, call: Call) -> Facts:
    """Returns the facts of what a factory gives."""
    is_like, is_new = name.endswith("_like"), name.startswith("new_")
    kind, args = name.removesuffix("_like").removeprefix("new_"), call.args[is_like or is_new :]
    if kind == "arange":
        return _counted(state, call)
    if kind in ("tensor", "as_tensor", "asarray", "scalar_tensor"):
        data = args[0] if args else call.get(None, "data") or NONE
        if type(data) is not ListValue:
            return facts_of(data)
        numbers = _literals(data)
        bounds = reduce(ranges.hull, numbers)._replace(is_sample=True) if numbers else ANY
        return Facts(bounds, shapes.of_literal(data), name)
    sizes = None if call.is_open else shapes.sizes(args[:1] if kind == "full" else args)
    is_sized = sizes and kind in ("zeros", "ones", "full", "empty", "rand", "randn")
    shape = facts_of(call.get(0)).axes if is_like else tuple(sizes) if sizes and is_sized else ANY_AXES
    if shape != ANY_AXES and not is_like and is_test(state.frame.scope.module.path, state.workspace.project):
        shape = (None,) * len(shape)  # a test's sizes say nothing of real ones
    bounds = table.FACTORY_RANGES.get(kind, ANY)
    if kind == "full":
        fill = facts_of(call.get(2 if is_new else 1, "fill_value"))
        if fill.limit:
            return Facts(ANY, shape, name, state.place(call.node), limit=fill.limit)
        bounds = fill.range
    elif kind == "linspace" and len(args) > 2:
        bounds, shape = ranges.hull(*(facts_of(end).range for end in args[:2])), (shapes.integer(args[2]),)
        bounds = ranges.between(bounds.low, bounds.high)
    return Facts(bounds if bounds == ANY else bounds._replace(is_sample=True), shape, name, state.place(call.node))


def _counted(state: State, call: Call) -> Facts:
    ends = [*call.args[:2], *(call.keywords[key] for key in ("start", "end") if key in call.keywords)]
    start, end = (facts_of(each).range for each in [Const(0), Const(0), *ends][-2:])
    step = call.get(2, "step") or Const(1)
    if step != Const(1):  # the exponents of frequencies, or the steps of a grid
        whole = ranges.hull(start, end)
        spanned = ranges.between(whole.low, whole.high)._replace(is_sample=True)
        return Facts(spanned, (None,), "arange", meaning="positions" if facts_of(step).range.size >= 1 else None)
    count = end.high - start.low
    length: axes.Axis = int(count) if start.low == start.high and end.low == end.high and count % 1 == 0 else "rows"
    bounds = ranges.between(start.low, end.high, "exact")._replace(is_sample=True)
    return Facts(bounds, (length,), "arange", state.place(call.node), meaning="positions")


def _literals(data: ListValue) -> list[Range]:
    """Returns the ranges of the numbers in a nested list. Empty if there are many."""
    pending: list[Value] = list(data.items)
    for item in pending:
        if len(pending) > MAX_LITERALS:
            return []
        pending += item.items if type(item) is ListValue else ()
    return [facts_of(item).range for item in pending if type(item) is not ListValue]
