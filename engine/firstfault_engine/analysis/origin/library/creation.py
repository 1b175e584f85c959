"""The rules of calls that make tensors, or turn them into other things."""

from dataclasses import replace
from typing import Any

from firstfault_engine.analysis.origin.core.joining import join
from firstfault_engine.analysis.origin.core.machine import Machine
from firstfault_engine.analysis.origin.core.stubs import Call, stub
from firstfault_engine.analysis.origin.core.values import (
    Items,
    Name,
    Tensor,
    Unknown,
    Value,
    bounds,
    is_a,
    span_of,
    type_name,
    unknown_tensor,
)
from firstfault_engine.analysis.origin.library.tensors import (
    axis_of,
    derive,
    device_named,
    dtype_named,
    product,
    size_of,
)

_SCALAR_DTYPES = {"int": "int64", "bool": "bool"}


def given_sizes(call: Call, name: str = "size") -> list[Value] | None:
    value = call[name]
    if isinstance(value.data, Items) and value.data.skipped != 0:
        return None
    sizes: list[Value] = value.data.items if isinstance(value.data, Items) else [value]
    for size in sizes:
        call.machine.uses(size, "size", None if type_name(size.data) in ("int", "", "Tensor") else False)
        call.machine.use_size(size)
    if len(sizes) == 1 and not type_name(sizes[0].data):  # it may be a whole shape
        return None
    return [size if type_name(size.data) == "int" else Value(Unknown("int"), size.step) for size in sizes]


def span_below(call: Call, low: Value | None, end: Value) -> Value:
    high = bounds(end.data)[1]
    call.machine.use_size(end)
    end.made.draws_data |= call.name not in ("arange", "randperm")
    return call.new(Unknown("", bounds(low.data)[0] if low else 0, None if high is None else high - 1), end=end)


@stub("rule.create")
def _create(call: Call) -> Any:
    if call.package == "numpy" and call.name in ("zeros", "ones", "empty"):
        call.bind("size dtype")
    if not call.get("size") or (call.package == "numpy" and not call.arguments and not call.keywords.values):
        return Unknown("float", varies=True) if call.package == "numpy" else derive(call, None)
    fill = call["fill_value"].data if call.name == "full" else {"zeros": 0, "ones": 1}.get(call.name)
    is_whole = call.name == "full" and type_name(fill) in _SCALAR_DTYPES and not call.get("dtype")
    dtype = call.new(_SCALAR_DTYPES[type_name(fill)]) if is_whole else None
    return derive(call, given_sizes(call), dtype, call.new(Unknown("", *bounds(fill))))


@stub("rule.randint")
def _randint(call: Call) -> Any:
    named = call.named
    if call.package == "torch" and "size" not in named:
        named["size"] = named.pop("high")
    low, end = (named["low"], named["high"]) if "high" in named and "low" in named else (None, named.get("high"))
    span = span_below(call, low, end or named["low"])
    if "size" not in named:
        return replace(span.data, type="int", varies=True)
    return derive(call, given_sizes(call), span=span)


@stub("rule.choice")
def _choice(call: Call) -> Any:
    is_count = type_name(call["a"].data) == "int"
    item = span_below(call, None, call["a"]) if is_count else join(call.machine.iterate(call["a"]).items)
    if not call.get("size"):
        return replace(item.data, type="int") if is_count else item
    dtype = None if is_count or type_name(item.data) == "int" else call.new(Unknown())
    return derive(call, given_sizes(call), dtype, call.new(span_of(item)))


@stub("rule.arange")
def _arange(call: Call) -> Any:
    start, end = (call["start"], call["end"]) if "end" in call.named else (None, call["start"])
    given = [each for each in (start, end, call.get("step")) if each]
    if isinstance(end.data, Tensor) and end.data.sizes:
        return end.data
    if any(type_name(each.data) == "float" for each in given):
        return derive(call, [size_of(call, None)], None if call.get("dtype") else _float(call))
    numbers = [each.data for each in given]
    count = len(range(*numbers)) if all(type(each) is int for each in numbers) else None
    size = end if not start or (start.data == 0 and len(given) == 2) else size_of(call, count)
    return derive(call, [size], span=span_below(call, start, end))


@stub("rule.linspace")
def _linspace(call: Call) -> Any:
    return derive(call, [call.get("steps") or call["num"]])


@stub("rule.eye")
def _eye(call: Call) -> Any:
    return derive(call, [call["n"], call["n"]], span=call.new(Unknown("", 0, 1)))


@stub("rule.convert")
def _convert(call: Call) -> Any:
    data = call["data"]
    if call.name.endswith("Tensor") and type_name(data.data) == "int":
        return derive(call, given_sizes(call.bind("*size")))
    if is_a(data.data, "Image"):
        data = call.machine.call(call.machine.attribute(data, "__array__"))
    sizes, element = nested(call, data)
    call.machine.uses(element, "element", False if type_name(element.data) in ("str", "NoneType", "dict") else None)
    if isinstance(element.data, Tensor):
        sizes = None if element.data.sizes is None else [*sizes, *element.data.sizes]  # type: ignore[assignment]
        found = element.data.dtype.data
    else:
        found = _SCALAR_DTYPES.get(type_name(element.data), _float(call).data)
        if type_name(element.data) not in ("int", "bool", "float"):
            found, sizes = Unknown(), None  # type: ignore[assignment]
    dtype = None if call.get("dtype") or "dtype" in call.row else call.new(found)
    call.named["element"] = element
    result = derive(call, sizes, dtype, call.new(span_of(element)))
    # What was done to an array on purpose stays the origin of its layout.
    is_arranged = isinstance(data.data, Tensor) and "input" in (data.data.layout.step.about or {})
    result.layout = data.data.layout if is_arranged else call.new(result, data=data)
    return result


def nested(call: Call, value: Value) -> tuple[list[Value], Value]:
    """The sizes of lists within lists, and what their elements have in common."""
    sizes: list[Value] = []
    while isinstance(items := value.data, Items) and items.items and len(sizes) < 8:
        sizes.append(size_of(call, items.length))
        call.machine.spend(len(items.items) // 4)
        value = join(items.items)
    return sizes, value


@stub("rule.to")
def _to(call: Call) -> Any:
    tensor, dtype = call.tensor(), None
    device = tensor.device
    for given in filter(None, map(call.get, ("first", "second", "dtype", "device"))):
        if named := dtype_named(given, call.package):
            dtype = call.new(named)
        elif isinstance(given.data, Tensor):
            dtype, device = given.data.dtype, given.data.device
        elif call.name != "to" or "dtype" in given.step.source.code(given.step.node):
            dtype = call.new(Unknown())
        else:
            device = device_named(call, given)
    if not dtype:  # the same tensor to autograd, and to the chain
        return Value(replace(tensor, device=device), call["input"].step)
    call.named = {"input": call["input"]}
    return replace(derive(call, tensor.sizes, dtype), device=device)


@stub("Tensor.@device", "input")
def _device_of(call: Call) -> Any:
    device = call.tensor().device
    return call.machine.build(
        "device", type=call.new(device.data if device and device.data == "cpu" else Unknown("str"))
    )


def _float(call: Call) -> Value:
    return call.new("float64" if call.package == "numpy" else "float32")


@stub("Tensor.size Tensor.@shape ndarray.@shape", "input dim")
def _size(call: Call) -> Any:
    if call.tensor().sizes is None and call.get("dim"):
        return Unknown("int")
    sizes = call.sizes()
    if call.get("dim"):
        return sizes[axis_of(call, len(sizes))]
    return call.new(Items("Size", sizes), input=call["input"])


@stub("Tensor.dim Tensor.@ndim ndarray.@ndim", "input")
def _rank(call: Call) -> Any:
    return len(call.sizes())


@stub("Tensor.numel ndarray.@size", "input")
def _count(call: Call) -> Any:
    return product(call, call.sizes())


@stub("Tensor.@dtype ndarray.@dtype", "input")
def _dtype_of(call: Call) -> Any:
    return Name(f"torch.{call.tensor().dtype.data}")


@stub("Tensor.item ndarray.item", "input")
def _item(call: Call) -> Any:
    need_single(call.machine, call["input"], "number")
    return _element(call)


def need_single(machine: Machine, value: Value, role: str) -> None:
    """Notes the demand that the tensor has one element."""
    numbers = {None} if value.data.sizes is None else {each.number for each in value.data.sizes} - {1}
    machine.need("single", None if numbers == {None} else not numbers, input=value, role=role)


@stub("Tensor.tolist ndarray.tolist", "input")
def _tolist(call: Call) -> Any:
    value = call.new(_element(call))
    for size in reversed(call.sizes()):
        listed = 1 if size.number is None else min(size.number, 4)
        value = call.new(Items("list", [value] * listed, None if size.number is None else size.number - listed))
    return value


def _element(call: Call) -> Any:
    dtype = str(call.tensor().dtype.data)
    kind = next((kind for kind in ("int", "float", "bool") if kind in dtype[:6]), "")
    span = span_of(call["input"])
    is_fixed = kind == "int" and span.low is not None and span.low == span.high
    return span.low if is_fixed else replace(span, type=kind, varies=True)


@stub("Tensor.numpy", "input")
def _numpy(call: Call) -> Any:
    tensor = call.tensor()
    is_met = None if tensor.needs_grad is None else not tensor.needs_grad
    call.machine.need("detached", is_met or bool(call.machine.no_grad) or is_met, input=call["input"])
    return replace(tensor, type="ndarray", needs_grad=False, operation=None, cut=tensor.cut)


@stub("Tensor.@data", "input")
def _data(call: Call) -> Any:
    cut = call.machine.step("data", input=call["input"]) if call.tensor().needs_grad else call.tensor().cut
    return replace(call.tensor(), needs_grad=False, operation=None, cut=cut, writes=[], is_parameter=False)


@stub("Tensor.@requires_grad", "input")
def _requires_grad(call: Call) -> Any:
    return Unknown("bool") if call.tensor().needs_grad is None else call.tensor().needs_grad


@stub("Tensor.@grad", "input")
def _grad(call: Call) -> Any:
    if call.tensor().needs_grad is False or call.tensor().operation:
        return call.new(None, input=call["input"], is_parameter=call.new(call.tensor().is_parameter))
    return replace(call.tensor(), needs_grad=False, operation=None, writes=[], is_parameter=False)


@stub("torch..Parameter torch..Variable", "data requires_grad")
def _parameter(call: Call) -> Any:
    tensor = call.tensor("data") if isinstance(call["data"].data, Tensor) else unknown_tensor(call["data"])
    needs_grad = call.constant("requires_grad", call.name == "Parameter")
    if call.name == "Variable" and not needs_grad:
        return tensor
    return replace(tensor, needs_grad=needs_grad, operation=None, writes=[], is_parameter=call.name == "Parameter")


@stub("numpy.float32 numpy.float64 numpy.int64 numpy.int32", "input")
def _numpy_scalar(call: Call) -> Any:
    sizes = call.tensor().sizes if isinstance(call["input"].data, Tensor) else []
    return derive(call, sizes, call.new(call.name), call.new(span_of(call["input"])))
