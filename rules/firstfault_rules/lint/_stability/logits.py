"""Judges how large the argument of an exponential, a sigmoid or a softmax can be."""

import ast
import math
import re

from firstfault_engine.analysis.def_use.kinds import kind_of
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import CLAMPS, CONTRACTIONS
from firstfault_rules.lint._stability.steps import LOGS, Step, are_alike

_TEMPERATURE = re.compile(r"(?i)temp|^tau|_tau$|^t$")
_PEAKS = ("max", "amax", "maximum", "logsumexp")


def largest(step: Step, operand: ast.expr, either_sign: bool = False) -> float:
    """Returns the largest value, or magnitude, that an operand is likely to reach; inf if nothing bounds it.

    What its author keeps in check by a number that is out of sight, such as a clamp or a temperature, counts as 0.
    """
    precision = step.def_use.context.precision(operand)
    bounds = precision.range
    size = bounds.size if either_sign else bounds.high
    if precision.learned or precision.dtype == "other":
        return 0
    if size < math.inf and (not bounds.is_sample or bounds.low == -math.inf):  # made-up data has two bounds
        return size
    if precision.facts.meaning == "log-probabilities" and not either_sign:
        return 0
    return max((_largest_result(inner, either_sign) for inner in step.before(operand)), default=math.inf)


def is_cosine(step: Step) -> bool:
    """Whether it is a dot product of vectors of length 1."""
    if step.name == "cosine_similarity":
        return True
    if step.name == "sum":
        return any(inner.name == "mul" and _are_units(inner, inner.args) for inner in step.before())
    factors = step.args[1:] if step.name == "einsum" else step.args
    return (step.name in CONTRACTIONS or step.name in ("linear", "vecdot")) and _are_units(step, factors)


def _are_units(step: Step, factors: list[ast.expr]) -> bool:
    return len(factors) == 2 and all(step.def_use.context.precision(factor).is_unit for factor in factors)


def _largest_result(step: Step, either_sign: bool) -> float:
    name, args = step.name, step.args
    if is_cosine(step):
        return 1
    if name in CLAMPS - {"max", "min"}:
        is_capped = name in ("clamp_max", "minimum") or (name == "clamp" and step.operation.argument(2, "max"))
        return 0 if is_capped else largest(step, args[0], either_sign)
    if name in ("mul", "div") and len(args) == 2:
        return _largest_scaled(step, either_sign)
    if name == "neg":
        is_size = any(inner.name in ("abs", "square") for inner in step.before())
        return 0 if is_size and not either_sign else largest(step, args[0], True)
    if name == "where" and len(args) == 3 and not either_sign and _negates_by_sign(*args):
        return 0  # `-abs(x)`, written so that it has a gradient at 0
    if name == "sub" and len(args) == 2 and not either_sign and _is_peak(step, args[1]):
        return 0
    if name in ("add", "sub") and len(args) == 2:
        tensors = [arg for arg in args if not kind_of(step.def_use, arg)]
        return sum(largest(step, arg, either_sign or (name == "sub" and arg is args[1])) for arg in tensors)
    if name in ("masked_fill", "setitem"):
        return largest(step, args[0], either_sign)
    if name in ("cat", "stack") and isinstance(args[0], ast.List | ast.Tuple):
        return max((largest(step, part, either_sign) for part in args[0].elts), default=0)
    return 0 if name in LOGS else math.inf


def _negates_by_sign(test: ast.expr, one: ast.expr, other: ast.expr) -> bool:
    """Whether `where` picks `x` or `-x` by a test that is not plainly of something else, such as the labels."""
    for negated, plain in ((one, other), (other, one)):
        if isinstance(negated, ast.UnaryOp) and are_alike(negated.operand, plain):
            return not isinstance(test, ast.Compare) or any(are_alike(x, plain) for x in (test.left, *test.comparators))
    return False


def _largest_scaled(step: Step, either_sign: bool) -> float:
    left, right = step.args
    tensor, scale = (right, left) if step.name == "mul" and kind_of(step.def_use, left) else (left, right)
    number = step.number(scale)
    size = largest(step, tensor, either_sign or (number is not None and number < 0))
    is_temperature = _TEMPERATURE.search(last_name(scale)) or (step.name == "div" and number and 0 < number < 1)
    if size == math.inf and is_temperature and not _are_logits(step, tensor):
        size = 1  # similarities, of features that a caller has normalised
    if size == math.inf:
        return size
    if not number:
        return 0
    return size * abs(number if step.name == "mul" else 1 / number)


def _are_logits(step: Step, operand: ast.expr) -> bool:
    """Whether it comes straight from a layer, or is handed in under that name."""
    function, name = step.def_use.module.function_of(operand), last_name(operand)
    is_named = name.endswith("logits") and function is not None and any(arg.arg == name for arg in function.args.args)
    return is_named or any(inner.operation.is_layer for inner in step.before(operand))


def _is_peak(step: Step, operand: ast.expr) -> bool:
    is_named = any("max" in last_name(part).lower() for part in ast.walk(operand))
    unpacked = step.def_use.bindings(root) if isinstance(root := step.def_use.root(operand), ast.Name) else ()
    calls = (*(each.unpacked for each in unpacked), *step.def_use.origins(step.def_use.root(operand)))
    is_computed = any("max" in last_name(part) for call in calls if call for part in ast.walk(call))
    return is_named or is_computed or any(inner.name in _PEAKS for inner in step.before(operand))
