"""The backward pass, which walks the graph that the forward pass left, and optimizers."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from firstfault_engine.analysis.origin.core.machine import Machine
from firstfault_engine.analysis.origin.core.sources import Node
from firstfault_engine.analysis.origin.core.stubs import Call, attempt, stub
from firstfault_engine.analysis.origin.core.values import Items, Operation, Step, Table, Tensor, Value, is_a, type_name
from firstfault_engine.analysis.origin.library.creation import need_single
from firstfault_engine.analysis.origin.library.modules import members, parameters, unregistered

Edge = tuple[Value, Operation | None]


@stub("Tensor.backward", "loss gradient retain_graph")
def backward(call: Call) -> None:
    machine, loss = call.machine, call["loss"]
    machine.backward_calls += 1
    if load := machine.latest.get("loading"):
        load.data.attributes["is_trained_on"] = machine.new(True)
    tensor = call.tensor("loss")
    cut = Value("cut", tensor.cut) if tensor.cut else None
    machine.need("has-gradient", tensor.needs_grad, loss=loss, cut=cut)
    if not call.get("gradient"):
        need_single(machine, loss, "loss")
    deferred, machine.deferred = machine.deferred, []
    for demand in deferred:
        with attempt():
            demand()
    reached = _walk(machine, loss, frees=not (call.constant("retain_graph") or call.constant("create_graph")))
    if wrapper := machine.latest.get("replicated"):
        machine.need("in-step", None)
        layers = (each for _, each in members(wrapper) if is_a(each.data, "Layer"))
        idle = (each for each in layers if _is_trained(each) and each.data.attributes["weight"].data not in reached)
        wrapper.data.state["idle"] = next(idle, None)


def _is_trained(layer: Value) -> bool:
    weight = layer.data.attributes.get("weight")
    return bool(weight and isinstance(weight.data, Tensor) and weight.data.needs_grad and weight.data.is_parameter)


def _walk(machine: Machine, loss: Value, frees: bool) -> set[Tensor]:
    """Notes what the graph lacks, and returns the tensors in it."""
    here, earlier = machine.step("backward"), machine.latest.get("backward")
    # Each with the value by which the walk crossed into what an earlier call may have freed.
    pending: list[tuple[Edge, Edge | None]] = [((loss, loss.data.operation), None)]
    seen: set[Operation] = set()
    reached: set[Tensor] = set()
    recomputed: set[Node] = set()  # the calls that this step has made
    while pending:
        (value, operation), entry = pending.pop()
        reached.add(value.data)
        if operation is None or operation in seen:
            continue
        seen.add(operation)
        machine.spend()
        entry = entry or ((value, operation) if earlier and operation.step.time < earlier.step.time else None)
        recomputed.update([] if entry else [operation.step.node])
        if operation.freed:
            value, kept = entry or (value, operation)
            _note_kept(machine, value, kept, operation.freed, is_recurrent=bool(kept and kept.step.node in recomputed))
            continue
        operation.used_as = operation.used_as or value
        for tensor, count in operation.saved:
            if len(tensor.writes) > count:
                write = Value("write", tensor.writes[count])
                machine.need("unmodified", False, write=write, saver=Value(operation.step.by, operation.step))
        pending += ((edge, entry) for edge in operation.inputs)
    for operation in seen if frees else ():
        operation.freed = operation.freed or (here if operation.saved else None)
    start = min((operation.step.time for operation in seen), default=here.time)
    for demand in takewhile(lambda demand: demand.step.time > start, reversed(machine.demands)):
        demand.operands["is_within_step"] = Value(True, here)  # between this step's forward and backward passes
    machine.latest["backward"] = Value("backward", here)
    return reached


def _note_kept(machine: Machine, value: Value, operation: Operation | None, freed: Step, is_recurrent: bool) -> None:
    """`value` enters this graph from one that an earlier backward call has freed."""
    trail = value.step.trail()
    older = [step for step in trail if step.time <= freed.time] or trail[:1]
    stored = next((step for step in reversed(older) if step.by in ("assignment", "unpacking")), older[-1])
    earlier_way = operation.used_as.step.trail() if operation and operation.used_as else []
    used = earlier_way[earlier_way.index(stored) + 1] if stored in earlier_way[:-1] else None
    loop = max((start for start in machine.loops if start <= freed.time), default=0)
    machine.need(
        "graph",
        False,
        kept=Value(value.data, replace(stored, before=None, by=trail[0].by)),
        first_use=Value(value.data, replace(used, before=None)) if used else None,
        earlier=Value("backward", freed),
        is_same_call=freed.node is machine.frames[-1].node,
        is_part=any(step.by == "part" for step in trail[trail.index(stored) :]),
        is_from_loop=stored.time > loop,
        is_state=is_recurrent and value.data.sizes != [],
    )


@stub("Accelerator.backward Fabric.backward LightningModule.manual_backward", "self loss")
def _backward_for(call: Call) -> None:
    call.machine.call(call.machine.attribute(call["loss"], "backward"), (), call.keywords)


@stub("GradScaler.scale Accelerator.gather Accelerator.gather_for_metrics Accelerator.unwrap_model", "self value")
def _same_value(call: Call) -> Any:
    return call["value"]


@stub("torch.no_grad torch.inference_mode torch.enable_grad torch.set_grad_enabled", "mode")
def _gradient_mode(call: Call) -> Any:
    is_off = call.name in ("no_grad", "inference_mode") or call.constant("mode") is False
    if call.name == "set_grad_enabled":
        call.machine.no_grad = call.machine.step("no_grad") if is_off else None
    return call.machine.build(call.name, "no_grad" if is_off else "enable_grad")


@stub("torch..autocast Accelerator.autocast")
def _autocast(call: Call) -> Any:
    return call.machine.build("autocast")


@stub("Optimizer.__init__")
def _build_optimizer(call: Call) -> None:
    machine, given = call.machine, call["params"]
    for name in ("lr", "weight_decay", "momentum", "eps"):
        if (value := call.get(name)) and type_name(value.data) == "str":
            machine.uses(value, "number", False, name)
    found = machine.iterate(given)
    machine.latest["built_optimizer"] = call.arguments[0]
    module = machine.latest.get("parameters of")
    cuts = (each.data.cut for each in parameters(module).values.values()) if module else ()
    frozen = next(filter(None, cuts), None)
    machine.need(
        "parameters",
        True if found.items else None if found.skipped != 0 else False,
        value=given,
        module=module,
        bare=module and next((each for each in module.data.attributes.values() if isinstance(each.data, Tensor)), None),
        plain=module and unregistered(module),
        frozen=frozen and Value("frozen", frozen),
    )
    groups = [
        machine.iterate(each.data.values["params"]).items if isinstance(each.data, Table) else [each]
        for each in found.items
    ]
    weights = call.receiver.state["weights"] = [
        each for group in groups for each in group if isinstance(each.data, Tensor)
    ]
    for weight in weights:
        machine.need("leaf", weight.data.operation is None, input=weight)


@stub("Optimizer.step")
def _step(call: Call) -> None:
    for weight in call.receiver.state["weights"]:
        if weight.data.needs_grad:
            weight.data.writes.append(call.machine.step("step"))


@stub("torch.autograd.grad", "outputs inputs")
def _gradients(call: Call) -> Any:
    inputs = call["inputs"].data.items if isinstance(call["inputs"].data, Items) else [call["inputs"]]
    for each in inputs:
        call.machine.need("differentiable", each.data.needs_grad, input=each)
    graph = call.tensor("outputs").operation if call.constant("create_graph") else None
    made = [
        replace(each.data, needs_grad=bool(graph), operation=graph, writes=[], is_parameter=False) for each in inputs
    ]
    return Items("tuple", [*map(call.new, made)])
