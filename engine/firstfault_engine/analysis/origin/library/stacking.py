"""The rules of calls that split, join, pad or resize tensors."""

from dataclasses import replace
from typing import Any

from firstfault_engine.analysis.origin.core.joining import join
from firstfault_engine.analysis.origin.core.stubs import Call, stub
from firstfault_engine.analysis.origin.core.values import (
    Items,
    Unclear,
    Unknown,
    Value,
    bounds,
    same_size,
)
from firstfault_engine.analysis.origin.library.tensors import (
    axis_of,
    derive,
    is_arranged,
    require_tensor,
    size_of,
)


@stub("rule.split")
def _split(call: Call) -> Any:
    sizes = call.tensor().sizes
    if sizes is None or call.package == "numpy":
        return Items("tuple", [call.new(derive(call, None))], None)
    axis = axis_of(call, len(sizes))
    total, chunks = sizes[axis].number, call.constant("chunks")
    each = call.get("split_size") or call.get("split_size_or_sections") or size_of(call, total and -(-total // chunks))
    if isinstance(each.data, Items):
        parts, skipped = each.data.items, each.data.skipped
    elif total is None or each.number is None:
        parts, skipped = [each] * (chunks or 1), 0 if chunks else None
    else:
        whole, rest = divmod(total, each.number)
        parts, skipped = [each] * min(whole, 8) + [call.new(rest)] * bool(rest), max(whole - 8, 0)
    pieces = [call.new(derive(call, [*sizes[:axis], part, *sizes[axis + 1 :]])) for part in parts]
    return Items("tuple", pieces, skipped)


def _parts(call: Call) -> tuple[Items, list[Value]]:
    found = call.machine.iterate(call["tensors"])
    if call.package == "numpy":
        return found, found.items
    return found, [require_tensor(call.machine, each, "element") for each in found.items]


def _need_alike(call: Call, parts: list[Value], but: int | None = None) -> list[Value]:
    """Notes the demand that the parts have the same sizes on every other axis, and returns those."""
    first = parts[0]
    for part in parts[1:]:
        is_met = len(part.data.sizes) == len(first.data.sizes)
        call.machine.need("same-rank", is_met, left=first, right=part)
        for axis, (one, other) in enumerate(zip(first.data.sizes, part.data.sizes, strict=True)):
            if axis != but:
                operands = {"left": first, "right": part, "wanted": one, "got": other, "dim": call.get("dim")}
                call.machine.need("alike", same_size(one, other), axis=axis, joined=but, **operands)
                if same_size(one, other) is False:
                    raise Unclear
    return list(first.data.sizes)


@stub("rule.cat")
def _cat(call: Call) -> Any:
    found, parts = _parts(call)
    axis = axis_of(call, len(parts[0].data.sizes))
    sizes = _need_alike(call, parts, axis)
    lengths = [part.data.sizes[axis].number for part in parts]
    sizes[axis] = size_of(call, None if None in lengths or found.skipped != 0 else sum(filter(None, lengths)))
    return derive(call, sizes)


@stub("rule.stack")
def _stack(call: Call) -> Any:
    found, parts = _parts(call)
    if parts[0].data.sizes is None:
        return replace(derive(call, None), layout=parts[0].data.layout)
    sizes = _need_alike(call, parts)
    sizes.insert(axis_of(call, len(sizes) + 1), size_of(call, found.length))
    result, first = derive(call, sizes), parts[0].data
    result.layout = first.layout if is_arranged(first) and not call.constant("dim") else result.layout
    return result


@stub("rule.pad_sequence")
def _pad_sequence(call: Call) -> Any:
    found, parts = _parts(call)
    longest, *rest = join(parts).data.sizes
    sizes = [size_of(call, found.length), longest if call.constant("batch_first") else call.new(longest.data)]
    padding = call.get("padding_value") or call.new(0)
    span = join([join(parts).data.span, Value(Unknown("", *bounds(padding.data)), padding.step)])
    if (bounds(padding.data)[0] or 0) < 0 or (padding.number or 0) > (bounds(join(parts).data)[1] or 0):
        span = Value(span.data, replace(padding.made, about={"marker": padding}))
    return derive(call, [*(sizes if call.constant("batch_first") else sizes[::-1]), *rest], span=span)


@stub("rule.pad")
def _pad(call: Call) -> Any:
    sizes, amounts = call.sizes(), call["pad"].data.items
    for at in range(len(amounts) // 2):
        numbers = [sizes[-1 - at].number, amounts[2 * at].number, amounts[2 * at + 1].number]
        sizes[-1 - at] = size_of(call, None if None in numbers else sum(filter(None, numbers)), sizes[-1 - at])
    return derive(call, sizes)


@stub("rule.resize")
def _resize(call: Call) -> Any:
    sizes = call.sizes()
    if wanted := call.get("size"):
        return derive(
            call, [*sizes[:2], *(wanted.data.items if isinstance(wanted.data, Items) else [wanted] * len(sizes[2:]))]
        )
    scale = call.constant("scale_factor")
    return derive(call, [*sizes[:2], *(size_of(call, each.number and int(each.number * scale)) for each in sizes[2:])])


@stub("Tensor.@T ndarray.@T", "input")
def _reversed_axes(call: Call) -> Any:
    call.row = {"flags": "layout keeps view strided"}
    return derive(call, call.sizes()[::-1])
