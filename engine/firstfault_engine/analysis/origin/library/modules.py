"""torch.nn.Module and its containers: calling them, and finding their parameters."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from firstfault_engine.analysis.origin.core.machine import Machine
from firstfault_engine.analysis.origin.core.stubs import Call, stub
from firstfault_engine.analysis.origin.core.values import (
    Items,
    Name,
    Object,
    Table,
    Tensor,
    Unknown,
    Value,
    bounds,
    is_a,
    type_name,
)
from firstfault_engine.analysis.origin.library.table import rows
from firstfault_engine.analysis.origin.library.tensors import FLOATS, apply, derive, device_named, dtype_named

MAX_MODULES = 2_000
LAYER_WORK = 40  # a layer's call costs about as much as so many expressions

_SIZES = frozenset({"kernel_size", "num_layers", "input_size", "hidden_size", "embed_dim", "d_model", "nhead"})
_MOVES = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16"}
# The kinds whose parameters are all known from their attributes.
_TRANSPARENT = ("Layer", "Sequential", "ModuleList", "ModuleDict", "ParameterList", "Wrapper")


def members(module: Value, prefix: str = "") -> Iterator[tuple[str, Value]]:
    """The module and each that is registered in it, with the prefix of its parameters' names."""
    pending = [(prefix, module)]
    seen: set[Object] = set()
    while pending and len(seen) < MAX_MODULES:
        name, each = pending.pop()
        if each.data not in seen:
            seen.add(each.data)
            yield name, each
            inner = [
                (f"{name}{key}.", child) for key, child in each.data.attributes.items() if is_a(child.data, "Module")
            ]
            pending += reversed(inner)


def parameters(module: Value) -> Table:
    found = Table()
    for prefix, each in members(module):
        data = each.data
        found.is_complete &= is_a(data, *_TRANSPARENT) or (
            data.cls is not None and not is_a(data, "?", "PreTrainedModel")
        )
        for name, value in data.attributes.items():
            if isinstance(value.data, Tensor) and value.data.is_parameter:
                found.put(Value(prefix + name, each.step), value)
            elif isinstance(value.data, Unknown) and not value.data.type and data.cls:
                found.is_complete = False
    return found


def unregistered(module: Value) -> Value | None:
    """A plain list or dict of layers among the attributes."""
    for _, each in members(module):
        attributes: dict[str, Value] = each.data.attributes if each.data.cls else {}
        for value in attributes.values():
            data = value.data
            inner = data.items if isinstance(data, Items) else data.values.values() if isinstance(data, Table) else ()
            if any(is_a(item.data, "Module") for item in inner):
                return value
    return None


def add_weight(call: Call, sizes: list[Value] | None) -> Value:
    bare = Call(
        call.machine,
        call.name,
        "torch",
        (),
        Table(),
        {name: call[name] for name in ("dtype", "device") if call.get(name)},
    )
    weight = derive(bare, sizes)
    weight.needs_grad = weight.is_parameter = True
    call.receiver.attributes["weight"] = value = Value(weight, call.receiver.built)
    return value


@stub("Layer.__init__")
def _build_layer(call: Call) -> None:
    layer = call.receiver
    names = rows("layers")[layer.kinds[0]].get("weight", "").split()
    for name, value in layer.attributes.items():
        if name in names or name in _SIZES:
            if isinstance(value.data, Tensor) and len(ends := set(bounds(value.data))) == 1 and None not in ends:
                value = layer.attributes[name] = Value(ends.pop(), value.step)
            is_whole = type_name(value.data) in ("int", "", "tuple", "list", "Size", "Tensor", "ndarray")
            call.machine.uses(value, "size", None if is_whole else False, name)
            call.machine.use_size(value)
    if names:
        add_weight(call, None if names == ["?"] else [layer.attributes[name] for name in names])


@stub("Layer.__call__ Layer.forward")
def _call_layer(call: Call) -> Any:
    layer = call.receiver
    row = rows("layers")[layer.kinds[0]]
    inner = Call(call.machine, layer.kinds[0], "torch", call.arguments[1:], call.keywords, {}, call.arguments[0], row)
    inner.bind(row.get("takes", "input"))
    inner.named |= {name: value for name, value in layer.attributes.items() if name not in ("dtype", "device", "bias")}
    result = apply(inner)
    return result if isinstance(result, Value) else inner.new(result)


@stub("Module.__call__")
def _call_module(call: Call) -> Any:
    machine, module = call.machine, call.arguments[0]
    if not any(
        each.function and each.function.owner and "forward" in each.function.owner.names for each in machine.frames
    ):
        machine.latest["model_called"] = module
    if forward := machine.method(module, "forward"):
        return machine.call(forward, call.arguments[1:], call.keywords)
    names = module.data.cls.names if module.data.cls else {}
    machine.need("forward", None, module=module, methods=machine.new(Table(dict(names), _keys(names))))
    return Unknown()


def _keys(names: dict[str, Value]) -> dict[str, Value]:
    return {name: Value(name, value.step) for name, value in names.items()}


@stub("Sequential.__init__")
def _build_sequence(call: Call) -> None:
    given = call.arguments[1:]
    is_named = len(given) == 1 and isinstance(given[0].data, Table)
    call.receiver.attributes = dict(given[0].data.values) if is_named else {str(n): v for n, v in enumerate(given)}
    call.receiver.state["is_partial"] = not call.keywords.is_complete
    call.machine.spend(len(given))
    for each in call.receiver.attributes.values():
        call.machine.uses(each, "module", None if type_name(each.data) == "" or is_a(each.data, "Module") else False)


@stub("Sequential.__call__ Sequential.forward", "self input")
def _call_sequence(call: Call) -> Any:
    value = call["input"]
    call.machine.latest.setdefault("model_called", call["self"])
    for each in [each for each in call.receiver.attributes.values() if not isinstance(each.data, Tensor)]:
        call.machine.spend(LAYER_WORK)
        value = call.machine.call(each, [value])
        if isinstance(value.data, Items):  # so that it leads to the layer that gave it
            value = Value(value.data, replace(each.made, by=value.made.by, about={"layer": each}))
    return Unknown() if call.receiver.state.get("is_partial") else value


@stub("ModuleList.__init__ ParameterList.__init__ ModuleList.extend Sequential.extend", "self modules")
def _extend(call: Call) -> Any:
    if call.name == "__init__":
        call.receiver.attributes = {}
    found = call.machine.iterate(call["modules"]) if call.get("modules") else Items("list", [])
    call.machine.spend(len(found.items))
    for each in found.items:
        call.receiver.attributes[str(len(call.receiver.attributes))] = each
    call.receiver.state["is_partial"] = found.skipped != 0
    return call.arguments[0]


@stub("ModuleList.append ParameterList.append Sequential.append", "self module")
def _append(call: Call) -> Any:
    call.receiver.attributes[str(len(call.receiver.attributes))] = call["module"]
    return call.arguments[0]


@stub("ModuleDict.__init__", "self modules")
def _build_dict(call: Call) -> None:
    call.receiver.attributes = dict(call["modules"].data.values) if call.get("modules") else {}


@stub("Module.add_module Module.register_buffer Module.register_parameter ModuleDict.__setitem__", "self name value")
def _register(call: Call) -> None:
    name = call["name"].data if isinstance(call["name"].data, str) else f"?{len(call.receiver.attributes)}"
    call.receiver.attributes[name] = call.get("value") or call["tensor"]
    call.receiver.state.setdefault("buffers", set()).add(name)


@stub("Sequential.__setitem__ ModuleList.__setitem__", "self key value")
def _replace(call: Call) -> None:
    call.receiver.attributes[list(call.receiver.attributes)[call.constant("key")]] = call["value"]


@stub("Sequential.__iter__ ModuleList.__iter__ ParameterList.__iter__ Module.children ModuleDict.values")
def _children(call: Call) -> Any:
    inner = [
        each for each in call.receiver.attributes.values() if is_a(each.data, "Module") or isinstance(each.data, Tensor)
    ]
    return Items("list", inner, None if call.receiver.state.get("is_partial") else 0)


@stub("Sequential.__getitem__ ModuleList.__getitem__ ParameterList.__getitem__ ModuleDict.__getitem__", "self key")
def _child(call: Call) -> Any:
    if isinstance(call["key"].data, str):
        return call.receiver.attributes[call["key"].data]
    found = call.machine.item(call.new(_children(call)), call["key"])
    if isinstance(found.data, Items):
        return call.machine.call(
            call.new(Name(f"torch.nn.{call.receiver.kinds[0]}")),
            found.data.items if is_a(call.receiver, "Sequential") else [found],
        )
    return found


@stub("Module.modules")
def _modules(call: Call) -> Any:
    return Items("generator", [each for _, each in members(call.arguments[0])])


@stub("Module.parameters Module.named_parameters")
def _parameters(call: Call) -> Any:
    found = parameters(call.arguments[0])
    items = list(found.values.values())
    if call.name == "named_parameters":
        names = [
            call.machine.unknown("str") if each.data.sizes is None else key
            for key, each in zip(found.keys.values(), items, strict=True)
        ]
        items = [call.new(Items("tuple", list(pair))) for pair in zip(names, items, strict=True)]
    call.machine.latest["parameters of"] = call.arguments[0]
    return Items("generator", items, 0 if found.is_complete else None)


@stub(
    "Module.to Module.cuda Module.cpu Module.float Module.double Module.half Module.bfloat16 Module.to_empty",
    "self target second",
)
def _move(call: Call) -> Any:
    named = (dtype_named(call.get(name)) for name in ("target", "second", "dtype"))
    dtype = _MOVES.get(call.name) or next(filter(None, named), None)
    target = call.get("target") or call.get("device")
    device = device_named(call, target) if target else call.new("cpu" if call.name == "cpu" else "moved")
    empty = next((each for each in _state_of(call.arguments[0]) if each.device and each.device.data == "meta"), None)
    if empty and not dtype and call.name != "to_empty":
        load = call.receiver.state.get("loaded")
        call.machine.need("has-data", False, module=call.arguments[0], meta=empty.device, load=load)
    if device and device.data == "moved":
        _note_moved(call.machine, call.arguments[0])
    for tensor in _state_of(call.arguments[0]):
        tensor.dtype = call.new(dtype) if dtype and tensor.dtype.data in FLOATS else tensor.dtype
        tensor.device = tensor.device if call.name in _MOVES else device or tensor.device
    return call.arguments[0]


def _state_of(module: Value) -> Iterator[Tensor]:
    """Its parameters and buffers."""
    for _, each in members(module):
        for name, value in each.data.attributes.items():
            if isinstance(value.data, Tensor) and (
                value.data.is_parameter or name in each.data.state.get("buffers", ())
            ):
                yield value.data


def place(machine: Machine, module: Value) -> None:
    """Moves a module as a framework does, which moves the batches too."""
    for tensor in _state_of(module):
        tensor.device = machine.new("moved")
    machine.latest["framework"] = machine.new("moved")
    _note_moved(machine, module)


def _note_moved(machine: Machine, module: Value) -> None:
    machine.latest |= {"moved_model": module} | ({"plain": plain} if (plain := unregistered(module)) else {})


@stub("Module.train Module.eval", "self mode")
def _set_mode(call: Call) -> Any:
    for _, each in members(call.arguments[0]):
        each.data.state["training"] = call.name == "train" and call.constant("mode", True)
    return call.arguments[0]


@stub("Module.@training")
def _training(call: Call) -> Any:
    return call.receiver.state.get("training", True)


@stub("Module.requires_grad_ Tensor.requires_grad_ Module.freeze", "self requires_grad")
def _set_trainable(call: Call) -> Any:
    owner = call["self"]
    wanted = call.get("requires_grad") or call.new(call.name != "freeze")
    for each in parameters(owner).values.values() if isinstance(owner.data, Object) else [owner]:
        set_trainable(call.machine, each.data, wanted)
    return owner


def set_trainable(machine: Machine, tensor: Tensor, wanted: Value) -> None:
    # A weight with no sizes stands for all those of a library's model, to which adapters may be added unseen.
    is_certain = isinstance(wanted.data, bool) and not machine.doubts and (wanted.data or tensor.sizes is not None)
    tensor.needs_grad = wanted.data if is_certain else None
    tensor.cut = None if wanted.data is True else machine.step("freeze")


@stub("Module.apply Module.zero_grad Module.share_memory")
def _unchanged(call: Call) -> Any:
    return call.arguments[0]


@stub("Wrapper.__init__")
def _wrap(call: Call) -> None:
    call.receiver.attributes = {"module": call["module"]}
    if is_a(call.receiver, "DistributedDataParallel") and not call.constant("find_unused_parameters"):
        call.machine.latest["replicated"] = call.arguments[0]


@stub("Wrapper.__call__")
def _call_wrapped(call: Call) -> Any:
    machine, inner = call.machine, call.receiver.attributes.get("module") or call.receiver.attributes["_orig_mod"]
    replicated = machine.latest.get("replicated")
    if replicated and replicated.data is call.receiver and (idle := call.receiver.state.get("idle")):
        machine.need("all-used", False, layer=idle, wrapper=call.arguments[0])
    return machine.call(inner, call.arguments[1:], call.keywords)


@stub("torch.compile", "model")
def _compile(call: Call) -> Any:
    is_module = is_a(call["model"].data, "Module")
    return (
        call.machine.build("OptimizedModule", "Wrapper", "Module", _orig_mod=call["model"])
        if is_module
        else call["model"]
    )


@stub("torch.device", "type")
def _device(call: Call) -> Any:
    return call.machine.build("device", type=call["type"])


@stub("DistributedDataParallel.__init__")
def _compare_replicas(call: Call) -> None:
    sizes = (size for each in parameters(call["module"]).values.values() for size in each.data.sizes or ())
    call.machine.need("same-model", None, size=next((each for each in sizes if each.number is None), None))


@stub("torch.multiprocessing.spawn torch.multiprocessing.start_processes", "fn args")
def _spawn(call: Call) -> None:
    given = call.machine.iterate(call["args"]).items if call.get("args") else []
    call.machine.call(call["fn"], [call.machine.unknown("int"), *given])
