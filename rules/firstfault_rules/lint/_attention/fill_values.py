"""Classifies the values with which masks hide keys."""

import ast
import math

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import helper_of
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.operator_table import CASTS
from firstfault_engine.analysis.precision import FP16_MAX
from firstfault_engine.fixes.rewriting.unavailable import require

# A milder fill, such as -1e4, lets a masked key back in among scores that are large enough to overflow fp16.
HIDING_FILL = -1e9


def hides_key(def_use: DefUse, value: ast.expr | None) -> bool:
    levels = [_level(def_use, origin, 1) for origin in def_use.origins(value, CASTS)] if value else [None]
    return all(level is not None and level <= HIDING_FILL for level in levels)


def is_huge_and_finite(def_use: DefUse, value: ast.expr) -> bool:
    levels = (_level(def_use, origin, 1) for origin in def_use.origins(value, CASTS))
    return any(level is not None and FP16_MAX < abs(level) < math.inf for level in levels)


def is_finite_fill(def_use: DefUse, value: ast.expr) -> bool:
    """Whether the fill is finite, and not -inf. Raises FixUnavailable for a value that may not hide its key."""
    levels = {_level(def_use, origin, 1) for origin in def_use.origins(value, CASTS)}
    level = require(levels.pop() if len(levels) == 1 else None, "the value that masks the scores is not known")
    require(level <= HIDING_FILL, f"a fill of {level:g} lets large scores through, and its mask would hide them")
    return level != -math.inf


def _level(def_use: DefUse, node: Node | None, sign: int) -> float | None:
    """The value of a fill, with a dtype's lowest counted as one that hides."""
    operation = def_use.operation(node)
    if operation and operation.name in ("neg", "tensor", "full", "full_like", "builtins.max", "new_tensor"):
        inner = operation.argument(0 if operation.name in ("neg", "tensor", "builtins.max") else 1, "fill_value")
        origins = def_use.origins(inner, CASTS) if inner else []
        return _level(def_use, origins[0], -sign if operation.name == "neg" else sign) if len(origins) == 1 else None
    if isinstance(node, ast.Attribute) and [found.name for found in def_use.sources(node.value)] == ["finfo"]:
        return {"min": HIDING_FILL * sign, "max": -HIDING_FILL * sign}.get(node.attr)
    if (helper := helper_of(def_use, node)) and isinstance(body := helper.function.body[-1], ast.Return):
        is_one_liner = len(helper.function.body) == 1 and not isinstance(body.value, ast.Call)
        return _level(helper.def_use, body.value, sign) if is_one_liner else None
    if node and def_use.module.qualified(node) in ("math.inf", "torch.inf", "numpy.inf"):
        return math.inf * sign
    if operation and operation.name == "builtins.float" and literal(operation.subject) in ("inf", "-inf"):
        return float(str(literal(operation.subject))) * sign
    numbers = def_use.numbers(node) if isinstance(node, ast.expr) else []
    return numbers[0] * sign if len(numbers) == 1 else None
