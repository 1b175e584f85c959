"""Works out the facts of an operation's result from those of its operands, and records the operation."""

import ast
from collections.abc import Sequence
from functools import reduce

from firstfault_engine.analysis import axes, ranges
from firstfault_engine.analysis import operator_table as table
from firstfault_engine.analysis.axes import ANY_AXES, Axes, Terms
from firstfault_engine.analysis.flow.core.recording import Evaluated
from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    NONE,
    Const,
    DType,
    ListValue,
    Plain,
    Tensor,
    Unknown,
    Value,
    as_tensor,
    facts_of,
    seen_as_tensor,
)
from firstfault_engine.analysis.flow.stubs import shapes
from firstfault_engine.analysis.flow.stubs.autocast import policy_of
from firstfault_engine.analysis.flow.stubs.factories import MAX_LITERALS, facts_of_made
from firstfault_engine.analysis.flow.stubs.meanings import is_side_of_box, meaning_after
from firstfault_engine.analysis.flow.stubs.safeguards import (
    exceeded_after,
    gain_after,
    guard_after,
    limit_after,
    name_of_operand,
    norm_step_after,
)
from firstfault_engine.analysis.module import span_of
from firstfault_engine.analysis.precision import (
    FP16_MAX,
    NARROW,
    NO_FACTS,
    ROUNDS_TO_ZERO,
    Facts,
    Meaning,
    Rounding,
)
from firstfault_engine.analysis.ranges import ANY, Range

FITS_FP16 = Range(-FP16_MAX, FP16_MAX)
_MAX_EVALUATIONS = 8  # kept of one operation; beyond them, only another dtype is news
_MOVES = (table.VIEWS | table.PARTS | table.COPIES) - {"pad", "tril", "triu"}
_ADDENDS = ("addmm", "baddbmm", "addbmm", "addmv")


def with_facts(state: State, name: str, call: Call, result: Tensor, is_in_place: bool = False) -> Tensor:
    """Returns the result of an operation with its facts. The call has the tensor as its first argument."""
    if state.audit:
        return result
    name = table.SYNONYMS.get(name, name)
    if name in _MOVES:
        facts = facts_of(call.get(0, "input", "tensor"))
        moved = shapes.after_view(name, call, facts.axes)
        facts = facts if moved == facts.axes else facts._replace(axes=moved)
        return result if facts is result.facts else result._replace(facts=facts)
    if name in ("max", "min") and isinstance(call.get(1, "other"), Tensor | Unknown) and len(call.args) < 3:
        name += "imum"
    values = _operands(name, call)
    if name in table.CASTS or name in table.INTEGER_CASTS:
        name, facts = "cast", _after_cast(state, name, call, values[0], result)
    elif (
        name in table.FACTORIES or name in table.COPYING_FACTORIES or name.endswith("_like") or name.startswith("new_")
    ):
        facts = _rounded(state, facts_of_made(state, name, call), call.node, result)
    else:
        facts = _computed(state, name, call, values, result)
    result = result._replace(facts=in_dtype(facts, result))
    if call.node is not None:
        _record(state, name, call.node, values, result, is_in_place)
    return result


def fits_fp16(tensor: Tensor) -> bool:
    return tensor.facts.range.is_within(FP16_MAX)


def in_dtype(facts: Facts, tensor: Tensor) -> Facts:
    """Returns the facts once the value is stored in the tensor's dtype, where a tiny lower bound may be 0."""
    if not 0 < facts.range.low <= ROUNDS_TO_ZERO and facts.guard is None:
        return facts
    guard = facts.guard
    if tensor.dtype not in ("fp16", "unknown") or facts.range.low > ROUNDS_TO_ZERO:
        return facts
    if guard and guard.dtype != "fp16":
        guard = guard._replace(dtype=tensor.dtype, origin=tensor.origin if tensor.dtype == "fp16" else None)
    if facts.range.low <= 0:
        return facts._replace(guard=guard)
    return facts._replace(range=facts.range._replace(low=0, zero=guard.zero if guard else "underflow"), guard=guard)


def _operands(name: str, call: Call) -> list[Value]:
    """Returns the arguments that are computed with, in the order that `Evaluation.operands` documents."""
    first = call.get(0, "input", "tensor", "tensors", "condition") or NONE
    if name in table.JOINS:
        return list(first.items[:MAX_LITERALS]) or [NONE] if type(first) is ListValue else [first]
    if name == "einsum":
        rest = call.args[1:]
        return list(rest[0].items if len(rest) == 1 and type(rest[0]) is ListValue else rest) or [NONE]
    if name in ("clamp", "hardtanh"):
        low, high = (Const(-1.0), Const(1.0)) if name == "hardtanh" else (NONE, NONE)
        return [first, call.get(1, "min", "min_val") or low, call.get(2, "max", "max_val") or high]
    if name == "addcdiv":
        return [first, call.get(1, "tensor1") or NONE, call.get(2, "tensor2") or NONE]
    if name == "where":
        return [call.get(1, "input") or NONE, call.get(2, "other") or NONE]
    if name in table.FILLS:
        return [first, call.get(table.FILLS[name], "value", "fill_value") or NONE]
    if name in table.BINARY or name in table.MULTIPLIES:
        second = call.get(1, "other", "exponent", "min", "max", "mat2", "weight", "vec2") or NONE
        return [first, second, *call.args[2:3]] if name in _ADDENDS else [first, second]
    return [first]


def _computed(state: State, name: str, call: Call, values: list[Value], result: Tensor) -> Facts:
    operands = [facts_of(value) for value in values]
    first = operands[0]
    shape, terms = _axes(name, call, operands)
    given = [each.range for each in operands]
    bounds = _range(name, call, values, given, terms, result)
    if any(each.is_sample for each in given):
        # Bounds that hold for any data are worth more than those of the data at hand.
        general = _range(name, call, values, [ANY if each.is_sample else each for each in given], terms, result)
        bounds = general if general.size <= FP16_MAX else bounds._replace(is_sample=True)
    is_whole_softmax = first.made_by == "softmax" and terms is not None and terms.over != "all elements"
    if name == "sum" and is_whole_softmax:
        bounds = bounds._replace(zero="never")
    elif name == "div" and operands[-1].exceeds and operands[-1].exceeds == name_of_operand(call.node):
        bounds = ranges.UNIT
    are_numbers = [_is_number(value, name) for value in values]
    meaning, is_scaled = meaning_after(name, operands, are_numbers)
    if name == "sub" and not meaning and is_side_of_box(call.node, first):
        meaning = "pixels"
    place = state.place(call.node)
    facts = Facts(
        bounds,
        shape,
        "mask" if name in table.COMPARISONS else name,
        place,
        terms,
        meaning,
        is_scaled,
        _rounded_before(meaning, operands),
        guard_after(state, name, call, operands),
        norm_step_after(name, values),
        exceeded_after(name, call, operands),
        limit_after(name, operands),
        gain_after(name, operands, are_numbers),
    )
    if not meaning or result.dtype not in NARROW:
        return facts
    size = next((each.range.size for each in operands if each.meaning == "positions" and is_scaled), None)
    return _rounded(state, facts, call.node, result, size)


def _rounded_before(meaning: Meaning | None, operands: Sequence[Facts]) -> Rounding | None:
    """Returns where what a result counts was rounded. Positions come before the frequencies that scale them."""
    own = [each.rounded for each in operands if each.meaning and each.meaning != "frequencies"]
    of_frequencies = [each.rounded for each in operands if each.meaning == "frequencies"]
    return next(filter(None, of_frequencies if meaning == "frequencies" else own), None) if meaning else None


def _is_number(value: Value, operation: str) -> bool:
    """Whether it is a number. What is unknown is taken for one only as a divisor."""
    if tensor := as_tensor(value):
        return tensor.scalar
    return type(value) is not Unknown or operation == "div"


def _range(
    name: str, call: Call, values: list[Value], given: list[Range], terms: Terms | None, result: Tensor
) -> Range:
    first, count = given[0], terms.number if terms else None
    if name in table.JOINS or name == "where" or name in table.FILLS:
        return given[-1] if name == "fill" else reduce(ranges.hull, given)
    if name in ("clamp", "hardtanh"):
        # A limit that is worked out at run time is taken to be chosen to fit.
        low, high = (FITS_FP16 if each == ANY else each for each in given[1:])
        first = first if values[1] == NONE else ranges.maximum(first, low)
        return first if values[2] == NONE else ranges.minimum(first, high)
    if name in ("sum", "nansum"):
        return ranges.total(first, count)
    if name == "cumsum":
        return ranges.hull(first, ranges.total(first, count))
    if name == "prod":
        return ranges.product(first, count)
    if name == "mul" and values[0] is values[1] and _has_twin_operands(call.node):
        return ranges.square(first)
    if name in table.CONTRACTIONS or name == "outer":
        return ranges.total(reduce(ranges.mul, given), 1 if name == "outer" else count)
    if name == "nan_to_num":
        return FITS_FP16 if result.dtype in ("fp16", "unknown") else ANY
    if name == "embedding":
        is_padded = (call.get(None, "padding_idx") or NONE) != NONE
        return FITS_FP16._replace(zero="exact" if is_padded else "unknown")  # weights are finite in their own dtype
    if name == "pad" and (fill := call.get(3, "value")):
        return ranges.hull(first, facts_of(fill).range)
    rule = table.RANGES.get(name)
    has_options = len(call.args) + len(call.keywords.keys() - {"inplace"}) > len(given)
    return ANY if rule is None or (has_options and name in table.RANGE_DEPENDS_ON_OPTIONS) else rule(*given)


def _axes(name: str, call: Call, operands: Sequence[Facts]) -> tuple[Axes, Terms | None]:
    first = operands[0].axes
    if name in table.REDUCTIONS:
        return shapes.after_reduction(name, call, first)
    if name in table.SOFTMAXES or name == "cumsum":
        return first, shapes.after_reduction(name, call, first)[1]
    if name in ("matmul", "mm", "bmm", *_ADDENDS[:2]) and len(operands) > 1:
        return axes.multiplied(operands[-2].axes, operands[-1].axes)
    if name == "einsum":
        equation = call.get(0)
        text = equation.value if type(equation) is Const and type(equation.value) is str else ""
        return axes.contracted(text, [each.axes for each in operands])
    if name == "outer":
        return (axes.axis_at(first, -1), axes.axis_at(operands[1].axes, -1)), axes.terms_along(1)
    if name == "linear":
        return axes.FEATURES, axes.terms_along("features")
    if name in ("conv2d", "conv_transpose2d") or (name == "interpolate" and len(first) == len(axes.IMAGE)):
        return axes.IMAGE, None
    if name in table.ELEMENTWISE:
        return reduce(axes.broadcast, (each.axes for each in operands)), None
    return ANY_AXES, None


def _has_twin_operands(node: ast.expr | None) -> bool:
    """Whether it is `x * x`. Equal values are not enough: two parts of one tensor have the same."""
    match node:
        case ast.BinOp(left=ast.Name(id=left), right=ast.Name(id=right)):
            return left == right
    return False


def _after_cast(state: State, name: str, call: Call, value: Value, result: Tensor) -> Facts:
    facts, before = facts_of(value), seen_as_tensor(value)
    named = [each.integer for each in (*call.args, *call.keywords.values()) if type(each) is DType]
    held = table.INTEGER_RANGES.get(named[0] if named else name)
    if held == ranges.MASK:
        return Facts(held, facts.axes, "mask")
    if held and not (held.low <= facts.range.low and facts.range.is_within(held.high)):
        return Facts(held, facts.axes, facts.made_by if facts.made_by == "mask" else "")
    if result.dtype == "other" and before.dtype != "other":
        bounds = ranges.whole(facts.range)._replace(is_sample=facts.range.is_sample)
        return facts._replace(range=bounds, guard=None, step="", exceeds="")
    return (
        facts if before.dtype == result.dtype and before.dtype in NARROW else _rounded(state, facts, call.node, result)
    )


def _rounded(state: State, facts: Facts, node: ast.expr | None, result: Tensor, size: float | None = None) -> Facts:
    """Notes that the value is put in the result's dtype here, if that is the first time that it may lose digits."""
    if result.dtype not in ("fp16", "bf16", "unknown"):
        return facts
    if facts.rounded and (facts.rounded.dtype != "unknown" or result.dtype == "unknown"):
        return facts
    return facts._replace(rounded=Rounding(state.place(node), result.dtype, result.origin, size or facts.range.size))


def on_unknowns(state: State, name: str, left: Value, right: Value, node: ast.expr, is_in_place: bool) -> Unknown:
    """Returns the result of an operator on values that may be tensors or numbers."""
    sides = (facts_of(left), facts_of(right))
    is_guard = name == "add" and any(0 < side.range.high <= ROUNDS_TO_ZERO for side in sides)
    if not is_guard and all(type(value) is not Unknown or value.facts is NO_FACTS for value in (left, right)):
        return Unknown()
    result = with_facts(state, name, Call(node, (left, right)), Tensor("unknown", guessed=True), is_in_place)
    return Unknown(facts=result.facts)


def indexed(facts: Facts, key: Value, is_slice: bool) -> Facts:
    """Returns the facts of a part of a tensor."""
    if facts.axes == ANY_AXES:
        return facts
    parts = key.items if type(key) is ListValue else [key]
    keeps_axes = is_slice or (len(parts) > 1 and all(type(part) is Plain or part == Const(...) for part in parts))
    return facts._replace(axes=axes.sliced(facts.axes) if keeps_axes else ANY_AXES)


def _record(state: State, name: str, node: ast.expr, values: list[Value], result: Tensor, is_in_place: bool) -> None:
    frame = state.frame
    earlier = state.recording.operations[frame.scope.module.path].setdefault(span_of(node), [])
    if len(earlier) < _MAX_EVALUATIONS or all(old.result.dtype != result.dtype for old in earlier):
        operands = tuple(map(seen_as_tensor, values))
        refused_by = state.autocast.origin if state.autocast and policy_of(state.autocast, name) == "refused" else None
        new = Evaluated(name, operands, result, frame.call_context, is_in_place, state.records_gradients, refused_by)
        if new not in earlier:
            earlier.append(new)
