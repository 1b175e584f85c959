"""Works out which numbers a fill can be, and whether fp16 holds them."""

import ast
import math

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.kinds import (
    is_wide,
    kind_of,
)
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.precision import FP16_MAX

_LARGEST_INDEX = 10**6  # a smaller positive whole number may well be meant for a tensor of integers


def numbers_of(def_use: DefUse, value: ast.expr) -> list[float]:
    """Returns the constants that it can be, unless it is already bounded by a tensor's dtype."""
    match value:
        case ast.IfExp(test=ast.Compare(ops=[ast.Eq()], comparators=[dtype]), body=in_fp16):
            if def_use.module.qualified(dtype) in ("torch.float16", "torch.half"):
                value = in_fp16
    if not _may_be_large(def_use, value):
        return []
    for origin in filter(None, def_use.origins(value)):
        limits = (found for node in ast.walk(origin) if (found := def_use.operation(node)) and found.name == "finfo")
        if any(limit.subject and not is_wide(def_use, limit.subject) for limit in limits):
            return []
    return def_use.numbers(value)


def is_too_large(number: float) -> bool:
    return FP16_MAX < abs(number) < math.inf and (isinstance(number, float) or not 0 < number < _LARGEST_INDEX)


def _may_be_large(def_use: DefUse, value: ast.expr) -> bool:
    """Rules out by sight the tensors, indexes and infinities, which spares the analysis most fills."""
    if last_name(value).endswith(("_id", "_idx", "_index")):
        return False
    for origin in def_use.origins(value, {"neg", "tensor", "builtins.float"}):
        if origin is None or (isinstance(origin, ast.Attribute) and origin.attr != "inf"):
            return True
        if isinstance(text := literal(origin), str) and "inf" not in text.lower():  # float("-1e20")
            return True
        if not isinstance(origin, ast.Attribute) and kind_of(def_use, origin) == "number":
            return True
    return False
