"""Indexing a tensor, and writing into one."""

from typing import Any

from firstfault_engine.analysis.origin.core.joining import join
from firstfault_engine.analysis.origin.core.stubs import UNFORESEEN, Call, stub
from firstfault_engine.analysis.origin.core.values import (
    Items,
    Tensor,
    Unclear,
    Unknown,
    Value,
    bounds,
    span_of,
    type_name,
)
from firstfault_engine.analysis.origin.library.creation import nested
from firstfault_engine.analysis.origin.library.tensors import (
    INDEX_DTYPES,
    derive,
    need_dtype,
    need_within,
    size_of,
    written,
)


@stub("Tensor.__getitem__ ndarray.__getitem__", "input key")
def _get(call: Call) -> Any:
    key = call.named.pop("key")
    keys = key.data.items if type_name(key.data) == "tuple" else [key]
    is_basic = not any(isinstance(each.data, Tensor) or type_name(each.data) == "list" for each in keys)
    old = call.tensor().sizes
    try:
        sizes = _indexed(call, keys)
    except UNFORESEEN:
        sizes = None
    # Choosing rows of data leaves the layout as it was. Taking columns, or one row of a result, does not.
    keeps_layout = len(keys) == 1 and key.data is not None and not (call.tensor().operation and key.number is not None)
    is_reshaped = not keeps_layout and (sizes is None or old is None or len(sizes) != len(old))
    call.row = {"flags": f"keeps {'view' * is_basic} {'layout' * is_reshaped}"}
    result = derive(call, sizes)
    if is_basic and len(keys) > 1:
        result.strided = call.machine.step("slice")
    if keeps_layout and isinstance(key.data, Tensor) and key.data.sizes and sizes != old:
        result.layout = call.new(result, **({"input": call["input"]} if call.tensor().layout.step.by == "eye" else {}))
        result.layout.step.by = "one_hot" if call.tensor().layout.step.by == "eye" else "index"
    return result


def _indexed(call: Call, keys: list[Value]) -> list[Value]:
    old = call.sizes()
    if not all(type_name(each.data) for each in keys):
        raise Unclear
    used = sum(_axes_used(each) for each in keys)
    call.machine.need("axis", used <= len(old), input=call["input"])
    sizes: list[Value] = []
    chosen: list[Value] | None = None
    for key in keys:
        if key.data is None:
            sizes.append(call.new(1))
        elif key.data is ...:
            count = len(call.sizes()) - used
            sizes, old = sizes + old[:count], old[count:]
        elif type_name(key.data) == "slice":
            sizes.append(_sliced(call, old.pop(0), key.data.items))
        elif isinstance(key.data, Tensor) and key.data.dtype.data == "bool":
            old = old[_axes_used(key) :]
            sizes.append(size_of(call, None))
        elif isinstance(key.data, Tensor | Items):
            if isinstance(key.data, Tensor):
                need_dtype(call, "indices", key, INDEX_DTYPES)
            need_within(call, "index", key, old.pop(0), indexed=call["input"])
            if chosen is None:
                chosen = key.data.sizes if isinstance(key.data, Tensor) else nested(call, key)[0]
                if chosen is None:
                    raise Unclear
                sizes += chosen
        elif type_name(key.data) == "int":
            need_within(call, "index", key, old.pop(0), indexed=call["input"])
        else:
            call.machine.uses(key, "index")
            raise Unclear
    return sizes + old


def _axes_used(key: Value) -> int:
    if isinstance(key.data, Tensor) and key.data.dtype.data == "bool":
        return len(key.data.sizes)  # type: ignore[arg-type]
    return key.data is not None and key.data is not ...


def _sliced(call: Call, size: Value, parts: list[Value]) -> Value:
    ends = [each.data for each in parts[:3]]
    if ends == [None] * 3:
        return size
    if len(parts) > 3:  # the width of `i : i + n`
        return parts[3] if type_name(parts[3].data) == "int" else size_of(call, None)
    if size.number is not None and all(each is None or type(each) is int for each in ends):
        return size_of(call, len(range(size.number)[slice(*ends)]), size, parts[1])
    is_head = ends[0] is None and ends[2] is None and type_name(ends[1]) == "int" and (parts[1].number or 0) >= 0
    return parts[1] if is_head and parts[1].number is None else size_of(call, None)


@stub("Tensor.__setitem__ ndarray.__setitem__", "input key other")
def _set(call: Call) -> Any:
    tensor, given = call.tensor(), call["other"]
    _get(Call(call.machine, call.name, call.package, (), call.keywords, {"input": call["input"], "key": call["key"]}))
    del call.named["key"]
    span = join([tensor.span, call.new(span_of(given))])
    if bounds(span.data) != bounds(tensor):
        span = call.new(span.data, marker=given)
    return written(call, call["input"], derive(call, tensor.sizes, span=span))


@stub("Tensor.__len__ ndarray.__len__", "input")
def _length(call: Call) -> Any:
    sizes = call.tensor().sizes
    call.machine.need("axis", None if sizes is None else bool(sizes), input=call["input"])
    return sizes[0] if sizes else Unknown("int")


@stub("Tensor.__iter__ ndarray.__iter__", "input")
def _rows(call: Call) -> Any:
    sizes = call.tensor().sizes
    count = _length(call).number if sizes else None
    call.row = {"flags": "keeps view"}
    listed = 1 if count is None else min(count, 4)
    rows = [call.new(derive(call, sizes and sizes[1:])) for _ in range(listed)]
    return Items("tuple", rows, None if count is None else count - listed)
