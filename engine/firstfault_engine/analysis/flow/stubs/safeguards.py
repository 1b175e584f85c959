"""Follows what keeps a value safe, or is meant to: guards, limits of `finfo`, gains and normalisations."""

import ast
from collections.abc import Sequence

from firstfault_engine.analysis import operator_table as table
from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    Value,
    as_tensor,
)
from firstfault_engine.analysis.precision import (
    ROUNDS_TO_ZERO,
    Facts,
    Guard,
    Limit,
    NormStep,
)

_KEEP_A_GUARD = frozenset({"sqrt", "abs", "neg", "pow", "square", "mul", "div", "sum", "mean", "cat", "stack"})
_KEEP_A_STEP = table.names("mul div add clamp clamp_min max maximum neg abs dropout pad tril triu topk sort")
_NORMS = ("norm", "vector_norm")


def guard_after(state: State, name: str, call: Call, operands: Sequence[Facts]) -> Guard | None:
    if name in ("add", "clamp", "clamp_min", "maximum") and len(operands) > 1:
        for guarded, floor in (operands[:2], operands[1::-1]):
            if 0 < floor.range.high <= ROUNDS_TO_ZERO and guarded.range.low <= 0:
                zero = "exact" if name != "add" and guarded.range.low < 0 else guarded.range.zero
                return Guard(floor.range.high, state.place(call.node), zero)
    if name in ("masked_fill", "where"):
        return filled_guard(state, call.node, min(operands, key=lambda each: each.range.size))
    if name in ("add", "sub") and all(each.range.low != each.range.high for each in operands):
        guarded, other = operands if operands[0].guard else operands[::-1]  # the eps may stand amid the terms
        is_amid = guarded.made_by in ("add", "sub") and other.range.zero != "never"
        return guarded.guard if is_amid else None
    if name in _KEEP_A_GUARD:
        return next((each.guard for each in (operands[:1] if name == "div" else operands) if each.guard), None)
    return None


def filled_guard(state: State, node: ast.expr | None, fill: Facts) -> Guard | None:
    """Returns the guard of a tensor whose zeros are replaced, as by `x[x == 0] = 1e-8`."""
    is_tiny = fill.range.low >= 0 and 0 < fill.range.high <= ROUNDS_TO_ZERO
    return Guard(fill.range.high, state.place(node), "exact") if is_tiny else None


def limit_after(name: str, operands: Sequence[Facts]) -> Limit | None:
    """Returns the number of `finfo` that a fill, a choice, a sum or a product with a mask puts into the result."""
    is_masking = name == "mul" and all(each.limit or each.range.low != each.range.high for each in operands)
    if name == "add" and not all(each.limit is None or each.made_by for each in operands):
        return None  # a number such as `finfo.eps` is only added
    if is_masking or name in table.FILLS or name in ("where", "triu", "tril", "add"):
        return next((each.limit for each in operands if each.limit), None)
    return None


def gain_after(name: str, operands: Sequence[Facts], are_numbers: Sequence[bool]) -> float:
    if name not in ("mul", "div"):
        return 1
    left, right = (
        each.range.size if is_number and 0 < each.range.low == each.range.high else each.gain
        for each, is_number in zip(operands, are_numbers, strict=True)
    )
    if name == "mul":
        return left * right
    return left / right if 0 < operands[1].range.low == operands[1].range.high and left and right else 1


def norm_step_after(name: str, values: Sequence[Value]) -> NormStep:
    if name == "normalize":
        return "unit"
    if name in _NORMS:
        return "length"
    if name == "sum":
        return "sum"
    tensors = filter(None, map(as_tensor, values))
    steps = [each.facts.step for each in tensors if not each.scalar and (each.facts.step or not each.learned)]
    if name in ("sqrt", "rsqrt"):
        return ("length" if name == "sqrt" else "inverse length") if steps == ["sum"] else ""
    if (name == "div" and steps[-1:] == ["length"]) or (name == "mul" and "inverse length" in steps):
        return "unit"
    if len(steps) == 1 and name in _KEEP_A_STEP:
        return "" if name == "add" and steps == ["unit"] else steps[0]
    return "unit" if name in table.JOINS and set(steps) == {"unit"} else ""


def exceeded_after(name: str, call: Call, operands: Sequence[Facts]) -> str:
    """Returns the variable whose magnitudes the result is at least as large as."""
    if name == "abs" or name in _NORMS:
        return name_of_operand(call.node)
    only_raises = name in ("amax", "max", "maximum", "clamp_min") or (name == "clamp" and not call.get(2, "max"))
    return operands[0].exceeds if only_raises or (name == "add" and operands[1].range.high > 0) else ""


def name_of_operand(node: ast.expr | None) -> str:
    match node:
        case ast.BinOp(left=ast.Name(id=name)) | ast.Name(id=name):
            return name
        case ast.Call(func=ast.Attribute(value=ast.Name(id=owner)), args=args):
            is_function = owner in ("torch", "F")
            return (args[0].id if args and isinstance(args[0], ast.Name) else "") if is_function else owner
    return ""
