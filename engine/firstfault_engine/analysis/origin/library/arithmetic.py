"""The rules of calls that work on the elements of tensors, and of products."""

from itertools import zip_longest
from typing import Any

from firstfault_engine.analysis.origin.core.stubs import Call, stub
from firstfault_engine.analysis.origin.core.values import (
    Tensor,
    Unknown,
    Value,
    bounds,
    same_size,
    span_of,
    type_name,
)
from firstfault_engine.analysis.origin.library.intervals import interval
from firstfault_engine.analysis.origin.library.tensors import (
    FLOATS,
    axis_of,
    derive,
    need_dtype,
)


@stub("rule.same")
def _same(call: Call) -> Any:
    return derive(call, call.tensor().sizes)


@stub("rule.other_sizes")
def _other_sizes(call: Call) -> Any:
    return derive(call, None)


@stub("rule.along")
def _along(call: Call) -> Any:
    need_dtype(call, "input", call["input"], FLOATS)
    axis_of(call, len(call.sizes()))
    return derive(call, call.sizes())


@stub("rule.clamp")
def _clamp(call: Call) -> Any:
    low, high = bounds(call.tensor())
    floor, ceiling = (getattr(call.get(name), "number", None) for name in ("min", "max"))
    low = low if floor is None else floor if low is None else max(low, floor)
    high = high if ceiling is None else ceiling if high is None else min(high, ceiling)
    return derive(call, call.tensor().sizes, span=call.new(Unknown("", low, high)))


def broadcast(call: Call, left: Value, right: Value) -> list[Value] | None:
    one, other = (each.data.sizes if isinstance(each.data, Tensor) else _scalar_sizes(each) for each in (left, right))
    if one is None or other is None:
        call.machine.need("broadcast", None, left=left, right=right)
        return None
    sizes = []
    for first, second in zip_longest(reversed(one), reversed(other)):
        if first and second and 1 not in (first.number, second.number):
            fits = same_size(first, second)
            call.machine.need(
                "broadcast", fits, left=left, right=right, first=first, second=second, is_loss="target" in call.named
            )
            if fits is False:
                return None
        present = [each for each in (first, second) if each]
        sizes.append(max(present, key=lambda each: 1.5 if each.number is None else each.number))
    return sizes[::-1]


def _scalar_sizes(value: Value) -> list[Value] | None:
    return [] if type_name(value.data) in ("int", "float", "bool") else None


@stub("rule.broadcast")
def _broadcast(call: Call) -> Any:
    left, right = call["input"], call["other"]
    span = Unknown("", *interval(call.name.rstrip("_"), bounds(left.data), bounds(right.data)))
    span.has_fractions = call.name != "floor_divide" and (span_of(left).has_fractions or span_of(right).has_fractions)
    if call.name == "mul" and span.high is not None and (factor := max(left.number or 1, right.number or 1)) > 1:
        span.under_gap = span.high - factor
    if call.row["dtype"] == "bool":
        span = Unknown("", 0, 1)
    result = derive(call, broadcast(call, left, right), span=call.new(span, input=left))
    wider = max((left, right), key=lambda each: len(getattr(each.data, "sizes", None) or ()))
    result.layout = wider.data.layout if isinstance(wider.data, Tensor) else result.layout
    if call.name.endswith("_") and result.dtype.data in FLOATS:
        need_dtype(call, "updated", left, FLOATS)
    return result


@stub("rule.where")
def _where(call: Call) -> Any:
    if not call.get("other"):
        return Unknown()
    need_dtype(call, "mask", call["mask"], ("bool",))
    values = call.new(derive(call, broadcast(call, call["input"], call["other"])))
    return derive(call, broadcast(call, call["mask"], values))


@stub("rule.masked")
def _masked(call: Call) -> Any:
    need_dtype(call, "mask", call["mask"], ("bool",))
    return derive(call, broadcast(call, call["input"], call["mask"]))


@stub("rule.matmul")
def _matmul(call: Call) -> Any:
    left, right = call.sizes(), call.sizes("other")
    inner = right[-2] if len(right) > 1 else right[0]
    fits = same_size(left[-1], inner)
    call.machine.need("product", fits, input=call["input"], other=call["other"], got=left[-1], wanted=inner)
    dtypes = [call.tensor(name).dtype.data for name in ("input", "other")]
    if call.package == "torch" and all(isinstance(each, str) for each in dtypes):
        odd = "other" if dtypes[0] == "float32" else "input"
        need_dtype(call, "input", call[odd], [dtypes[odd == "input"]])
    batch = max(left[:-2], right[:-2], key=len)
    return derive(call, [*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else [])])
