"""Reads the many ways to name a dtype."""

import ast
import math
import sys

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    ANY_DTYPE,
    NONE,
    NUMBER,
    Const,
    DType,
    Library,
    Tensor,
    Value,
    join_all,
    options,
)
from firstfault_engine.analysis.flow.stubs.command_line import ABSL_FLAGS, absl_flags
from firstfault_engine.analysis.flow.stubs.configuration import configured
from firstfault_engine.analysis.precision import DTypeName, Facts, Limit, Origin
from firstfault_engine.analysis.ranges import ANY, Range

_NAMES: dict[DTypeName, str] = {
    "fp16": "float16 half fp16 HalfTensor",
    "bf16": "bfloat16 bf16 BFloat16Tensor",
    "fp32": "float32 float fp32 FloatTensor complex64 cfloat",
    "fp64": "float64 double fp64 DoubleTensor",
    "other": "long int int8 int16 int32 int64 uint8 short bool byte LongTensor IntTensor BoolTensor ByteTensor",
}
DTYPES: dict[str, DTypeName] = {name: dtype for dtype, names in _NAMES.items() for name in names.split()}
HALF_WORDS = frozenset(
    {"fp16", "float16", "half", "torch.float16", "torch.half", "torch.HalfTensor", "torch.cuda.HalfTensor"}
    | {"16", "16-mixed", "16-true"}
)
# The small ones are taken to suit the tensor that they guard, so they are given the size that they have in fp16.
_LIMITS = {"max": ANY, "min": ANY, **dict.fromkeys(("eps", "tiny", "smallest_normal"), Range(2**-14, 2**-7, "never"))}
_NUMBERS = {
    **dict.fromkeys(("math.inf", "torch.inf", "numpy.inf"), math.inf),
    **{f"math.{name}": getattr(math, name) for name in ("pi", "e")},
    **{f"sys.float_info.{name}": getattr(sys.float_info, name) for name in ("epsilon", "min")},
}


def names_precision(text: str) -> bool:
    return text in HALF_WORDS or text.rpartition(".")[2] in DTYPES


def library_value(state: State, name: str, node: ast.expr | None) -> Value:
    package, _, last = name.rpartition(".")
    if package == "torch" and last in DTYPES and last.islower():
        origin = state.origin("dtype", node, "fp16 is chosen here") if DTYPES[last] == "fp16" else None
        if DTYPES[last] == "bf16":
            origin = state.bf16_origin("dtype", node, "bf16 is chosen here")
        state.mention(DTYPES[last])
        return DType(DTYPES[last], origin, literal=True, integer=last if DTYPES[last] == "other" else "")
    if name == ABSL_FLAGS:
        return absl_flags(state)
    return Const(_NUMBERS[name]) if name in _NUMBERS else Library(name)


def limits_of(state: State, dtype: DTypeName, node: ast.expr | None) -> dict[str, Value]:
    """Returns the numbers of `finfo`, each of which says what dtype it is taken from."""
    place = state.place(node)
    return {
        name: NUMBER._replace(facts=Facts(bounds, (), limit=Limit(name, dtype, place)))
        for name, bounds in _LIMITS.items()
    }


def as_dtype(state: State, value: Value | None, node: ast.expr | None) -> DType | None:
    """Returns the dtype that an argument stands for. None if it is absent."""
    if value is None or value == NONE:
        return None
    each = [_one_dtype(state, option, node) for option in options(configured(state, value)) if option != NONE]
    result = join_all(each)
    return result if type(result) is DType else ANY_DTYPE


def promote_types(state: State, call: Call) -> Value:
    """Models `torch.promote_types`. Beside fp32, even an unknown dtype gives one that is at least as wide."""
    given = [as_dtype(state, call.get(at, f"type{at + 1}"), call.node) or ANY_DTYPE for at in (0, 1)]
    if {each.dtype for each in given} == {"fp16", "bf16"}:
        return DType("fp32")
    widest = min(given, key=lambda each: ("fp64", "fp32", "unknown", "fp16", "bf16", "other").index(each.dtype))
    return widest._replace(literal=False)


def _one_dtype(state: State, value: Value, node: ast.expr | None) -> DType:
    if type(value) is DType:
        return value
    if type(value) is Tensor:
        return DType(value.dtype, value.origin, varies=value.varies)
    name = value.name if type(value) is Library else value.value if type(value) is Const else ""
    dtype = DTYPES.get(str(name).rpartition(".")[2], "unknown")
    if dtype != "fp16":
        chosen = state.bf16_origin("dtype", node, "bf16 is chosen here") if dtype == "bf16" else None
        return DType(dtype, chosen, literal=dtype != "unknown")
    origin = state.origin("dtype", node, "fp16 is chosen here")
    if type(value) is Const and value.place:
        origin = Origin("dtype", value.place, origin.message)
    return DType(dtype, origin, literal=True)
