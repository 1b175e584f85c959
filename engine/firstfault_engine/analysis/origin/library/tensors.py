"""Makes the result of a call on tensors: its dtype, its range of values and its place in the autograd graph."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from firstfault_engine.analysis.origin.core.joining import join
from firstfault_engine.analysis.origin.core.machine import Machine
from firstfault_engine.analysis.origin.core.stubs import STUBS, UNFORESEEN, Call
from firstfault_engine.analysis.origin.core.values import (
    Items,
    Name,
    Operation,
    Table,
    Tensor,
    Unclear,
    Unknown,
    Value,
    bounds,
    is_a,
    type_name,
    unknown_tensor,
)
from firstfault_engine.analysis.origin.library.table import function_row

FLOATS = ("float16", "bfloat16", "float32", "float64")
INDEX_DTYPES = ("int64", "int32")
_RANKED = ("bool", "uint8", "int8", "int16", "int32", "int64", *FLOATS)
_DTYPE_NAMES = {
    "float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32", "short": "int16",
    "FloatTensor": "float32", "DoubleTensor": "float64", "LongTensor": "int64", "bool_": "bool",
}  # fmt: skip
_PYTHON_DTYPES = {"float": "float64", "int": "int64", "bool": "bool"}
_OPERANDS = ("input", "target", "mask")


def apply(call: Call, is_operator: bool = False) -> Any:
    """Runs the rule of the call's row, on arguments that are bound already. An operator takes numbers too."""
    for name in _OPERANDS if call.package == "torch" and not is_operator else ():
        value = call.named.get(name)
        if value and not (call.name == "where" and type_name(value.data) in ("int", "float")):
            call.named[name] = require_tensor(call.machine, value, name)
    if (observed := call.machine.setting.observed) and call.machine.is_at_crash:
        observed.fill_operands(call.name, call.named)
    try:
        result = STUBS[f"rule.{call.row.get('rule', 'same')}"][0](call)
    except UNFORESEEN:
        result = derive(call, None)
    is_in_place = call.name.endswith("_") or getattr(call.get("inplace"), "data", None) is True
    if is_in_place and isinstance(result, Tensor) and isinstance(call["input"].data, Tensor):
        return written(call, call["input"], result)
    return result


def run(machine: Machine, name: str, *arguments: Value, is_operator: bool = False) -> Value:
    """Calls a function of the table. It is NumPy's where its operands are arrays and no tensors."""
    types = {type_name(each.data) for each in arguments}
    package = "numpy" if "ndarray" in types and "Tensor" not in types else "torch"
    row = function_row(name) or {}
    call = Call(machine, name, package, arguments, Table(), row=row).bind(row["takes"])
    result = apply(call, is_operator)
    return result if isinstance(result, Value) else call.new(result)


def require_tensor(machine: Machine, value: Value, role: str) -> Value:
    """The value as a tensor. One that is not known to be a tensor becomes a tensor of which nothing is known."""
    if isinstance(value.data, Tensor) and value.data.type == "Tensor":
        if value.other:
            machine.uses(value.other, "tensor", None, role)
        return value
    is_open = type_name(value.data) in ("", "int", "float", "bool")
    machine.uses(value, "tensor", None if is_open else False, role)
    return Value(unknown_tensor(value), value.step)


def derive(call: Call, sizes: Sequence[Value] | None, dtype: Value | None = None, span: Value | None = None) -> Tensor:
    """The tensor of these sizes that the call gives. The rest follows from its row and its operands."""
    inputs = list(_tensors_among(call))
    first: Tensor | None = inputs[0].data if inputs else None
    if first and call.has("keeps") and not span:
        joined = [each.data.span for each in inputs] if "tensors" in call.named else [first.span]
        span = join(joined)
    kind = "ndarray" if call.package == "numpy" else "Tensor"
    layout = first.layout if first and not call.has("layout") else call.new(None, **call.named)
    sizes = None if sizes is None else list(sizes)
    call.machine.spend(len(sizes or ()) // 4 + len(inputs) // 4)
    result = Tensor(sizes, dtype or _dtype(call, inputs), layout, span or call.new(Unknown()), kind)
    if layout.data is None:
        layout.data = result
    if first and call.has("view"):
        result.writes, result.strided = first.writes, first.strided
    if call.has("strided"):
        result.strided = layout.step
    result.device = None if call.package == "numpy" else _device(call, inputs)
    _record(call, result, inputs)
    if getattr(call.get("requires_grad"), "data", None) is True:
        result.needs_grad = True
    return result


def written(call: Call, target: Value, result: Tensor) -> Value:
    """Changes a tensor in place, so that it is `result`."""
    machine, tensor = call.machine, target.data
    if tensor.needs_grad and not machine.no_grad:
        machine.need("not-leaf", tensor.operation is not None, input=target)
    switch = {"switch": call["inplace"]} if call.get("inplace") else {}
    tensor.writes.append(machine.step(call.name, **switch))
    tensor.span = result.span
    if not machine.no_grad:
        tensor.needs_grad, tensor.operation = result.needs_grad, result.operation
    if result.operation and call.has("saves-output"):
        result.operation.saved = [(tensor, len(tensor.writes))]
    elif result.operation:  # torch keeps a copy of what it overwrites
        result.operation.saved = [(replace(tensor, writes=[]), 0)] * call.has("saves-input")
    return target


def is_arranged(tensor: Tensor) -> bool:
    """Whether its axes were set by working on other data, and not by drawing or loading it."""
    return bool({"input", "data", "sample"} & set(tensor.layout.step.about or ()))


def dtype_named(value: Value | None, package: str = "torch") -> str | None:
    data = value and value.data
    name = data.name if isinstance(data, Name) else data if isinstance(data, str) else ""
    last = name.rpartition(".")[2]
    is_python = name.startswith("builtins.") or (package == "numpy" and last in _PYTHON_DTYPES)
    last = (_PYTHON_DTYPES if is_python else _DTYPE_NAMES).get(last, last)
    return last if last in _RANKED else None


def need_dtype(call: Call, role: str, value: Value, wanted: Sequence[str], **more: Value | None) -> None:
    dtype = value.data.dtype.data
    if isinstance(value.data, Tensor) and isinstance(wanted[0], str) and "autocast" not in call.machine.modes:
        is_met = dtype in wanted if isinstance(dtype, str) else None
        named = "float32" if "float32" in wanted else wanted[0]
        call.machine.need("dtype", is_met, input=value, role=role, wanted=named, layer=call.layer, **more)


def size_of(call: Call, number: int | None, *sources: Value) -> Value:
    """A size that the call works out. It is one of `sources` where it equals that."""
    same = next((each for each in sources if number is not None and each.number == number), None)
    return same or call.new(Unknown("int") if number is None else number)


def product(call: Call, sizes: Sequence[Value]) -> Value:
    numbers = [each.number for each in sizes]
    if len(sizes) == 1:
        return sizes[0]
    return call.new(Unknown("int") if None in numbers else prod(number or 0 for number in numbers))


def axis_of(call: Call, rank: int, name: str = "dim", default: int = 0) -> int:
    axis: int = call.constant(name, default)
    is_met = -max(rank, 1) <= axis < max(rank, 1)
    call.machine.need("axis", is_met, input=call.get("input"), axis=call.get(name))
    if not is_met:
        raise Unclear
    return axis % max(rank, 1)


def _tensors_among(call: Call) -> Iterator[Value]:
    values = [*([call["input"]] if "input" in call.named else []), *call.named.values()]
    for value in dict.fromkeys(values):
        for each in value.data.items if isinstance(value.data, Items) else [value]:
            if isinstance(each.data, Tensor):
                yield each if each is value else call.machine.part_of(value, each)


def _dtype(call: Call, inputs: list[Value]) -> Value:
    rule, given = call.row.get("dtype", ""), call.get("dtype")
    default = "float64" if call.package == "numpy" else "float32"
    if given:
        return call.new(dtype_named(given, call.package) or Unknown())
    if rule in _RANKED:
        return call.new(rule)
    if not inputs or not rule:
        return inputs[0].data.dtype if inputs else call.new(default)
    tensors = [each.data for each in inputs if each.data.sizes != []] or [each.data for each in inputs]
    if unknown := next((each.dtype for each in tensors if each.dtype.data not in _RANKED), None):
        return unknown  # type: ignore[no-any-return]
    widest: Value = max((each.dtype for each in tensors), key=lambda dtype: _RANKED.index(dtype.data))
    types = {type_name(each.data) for name in ("input", "other") if (each := call.get(name))}
    if widest.data in FLOATS:
        is_mixed = call.package == "numpy" and any(each.dtype.data in ("int32", "int64") for each in tensors)
        return call.new("float64") if is_mixed and widest.data != "float64" else widest
    if rule == "float" or "float" in types or any(each.data.dtype.data in FLOATS for each in inputs):
        return call.new(default)
    if "" in types:
        return call.new(Unknown())
    return call.new("int64") if widest.data == "bool" and "int" in types else widest


def device_named(call: Call, given: Value) -> Value | None:
    """The device that an argument of `to`, or `device=`, stands for. None where it is a dtype."""
    data = given.data.attributes["type"].data if is_a(given.data, "device") else given.data
    if isinstance(data, Tensor):
        return data.device
    if dtype_named(given):
        return None
    return call.new("cpu" if data == "cpu" else "moved", target=given)


def _device(call: Call, inputs: list[Value]) -> Value | None:
    """The result's device. Notes the demand that the operands are on one."""
    if given := call.get("device"):
        return device_named(call, given)
    if call.name in ("cpu", "cuda"):
        return call.new("cpu" if call.name == "cpu" else "moved")
    placed = {each.data.device.data: each for each in inputs if each.data.device and each.data.sizes != []}
    if not inputs or call.row.get("rule") == "convert":
        meta = call.machine.modes.get("meta")
        return Value("meta", meta) if meta else call.new("cpu")
    if len(placed) > 1 and "cpu" in placed:
        left = placed.pop("cpu")
        moved = next(iter(placed.values()))
        operands = {"left": left, "moved": moved, "layer": call.layer, "is_weight": left.data.is_parameter}
        call.machine.need("one-device", None, **operands)
    return next(iter(placed.values()), inputs[0]).data.device  # type: ignore[no-any-return]


def _record(call: Call, result: Tensor, inputs: list[Value]) -> None:
    machine, tracked = call.machine, [each for each in inputs if each.data.needs_grad]
    is_differentiable = result.dtype.data in FLOATS or isinstance(result.dtype.data, Unknown)
    if not tracked:
        is_open = any(each.data.needs_grad is None for each in inputs) or any(
            not type_name(each.data) for name in ("input", "other", "tensors") if (each := call.get(name))
        )
        result.needs_grad = None if is_open and is_differentiable and not call.has("cuts") else False
        cuts = [each.data.cut for each in inputs if each.data.cut]
        cuts += [each.made for each in call.named.values() if each.made.by == "item"]
        result.cut = cuts[0] if cuts else None
        # A loss's target is meant to have no gradient. Of any other two operands, either may be.
        if "target" not in call.named and (
            other := next((each for each in cuts if each.node is not cuts[0].node), None)
        ):
            result.cut = replace(cuts[0], about={**(cuts[0].about or {}), "second": Value("cut", other)})
    elif machine.no_grad or call.has("cuts") or not is_differentiable:
        result.cut = machine.no_grad or machine.step(call.name, input=tracked[0])
    else:
        for each in inputs if call.has("saves-input") else ():
            if each.data.cut and each.data.cut.by == "inference_mode":
                machine.need("savable", None, mode=Value("inference_mode", each.data.cut))
        saved = [each.data for each in inputs] if call.has("saves-input") else [result] * call.has("saves-output")
        edges = [(each, each.data.operation) for each in tracked]
        result.needs_grad = True
        result.operation = Operation(machine.step(call.name), edges, [(each, len(each.writes)) for each in saved])


def need_within(call: Call, role: str, indices: Value, size: Value, **more: Value | None) -> None:
    """Notes the demand that every index is below `size`."""
    low, high = bounds(indices.data)
    is_met = None if high is None or size.number is None else high < size.number
    if role != "index" and low is not None and low < 0 and (role, low) != ("label", -100):
        is_met = False
    added = call.machine.latest.get("tokens")
    if added and role == "token" and (added.step.time > size.made.time or size.made.by == "vocab_size"):
        more = {**more, "added": added}
    elif role == "token" and is_a(getattr((size.made.about or {}).get("of"), "data", None), "Tokenizer"):
        is_met = True
    needed = None if high is None else high + 1
    operands = {"input": indices, "size": size, "low": low, "high": high, "needed": needed, "layer": call.layer}
    operands["last"] = size.number and size.number - 1
    call.machine.need("within", is_met, role=role, **(operands | more))
