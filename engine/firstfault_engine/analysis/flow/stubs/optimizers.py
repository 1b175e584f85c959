"""Models optimizers, and the precision of the parameters that they update."""

import ast
import re
from collections.abc import Iterator

from firstfault_engine.analysis.flow.core.recording import precision_of
from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    HAS_RUN,
    MASTER_WEIGHTS,
    UNKNOWN_TENSOR,
    Const,
    DictValue,
    Instance,
    ListValue,
    Tensor,
    Unknown,
    Value,
    options,
    weights_of,
)
from firstfault_engine.analysis.flow.stubs.casts import descendants
from firstfault_engine.analysis.flow.stubs.tensors import note_use
from firstfault_engine.analysis.precision import LayerUse

PARAMETERS = "<parameters>"
_MINDS_THE_DTYPE = re.compile(r"(?i)float\(\)|float(?:16|32)|half|fp16|fp32|dtype|master|kahan|stochastic_?round")


def make_optimizer(state: State, name: str, call: Call) -> Instance:
    optimizer = state.new_instance(call.node, name, is_module=False)
    _take_parameters(state, optimizer, call)
    return optimizer


def set_up_own(state: State, optimizer: Instance, call: Call) -> None:
    """Takes one of the project's own optimizers to work in its parameters' dtype, unless its file speaks of dtypes."""
    if optimizer.kind and not state.audit and not _MINDS_THE_DTYPE.search(optimizer.kind.scope.module.text):
        optimizer.library = f"torch.optim.{optimizer.kind.node.name}"
        _take_parameters(state, optimizer, call)


def _take_parameters(state: State, optimizer: Instance, call: Call) -> None:
    given = call.get(0, "params") or UNKNOWN_TENSOR
    optimizer.attributes[PARAMETERS] = ListValue(list(_tensors_in(state, given, depth=4)))


def step(state: State, optimizer: Instance, node: ast.expr | None) -> None:
    optimizer.attributes[HAS_RUN] = Const(True)
    now = [p if p.owner is None else trained_weights(state.instances[p.owner]) for p in parameters_of(optimizer)]
    if fp16 := next((weights for weights in now if weights.dtype == "fp16"), None):
        note_use(state, optimizer.library, optimizer.made_at, node, UNKNOWN_TENSOR, fp16)
    elif now and optimizer.made_at and all(weights.dtype == "bf16" for weights in now):
        given, weights = (precision_of(each, state.frame.call_context) for each in (UNKNOWN_TENSOR, now[0]))
        state.recording.uses.append(LayerUse(optimizer.library, optimizer.made_at, None, given, weights, None))


def parameters_of(optimizer: Instance) -> list[Tensor]:
    """Returns an optimizer's parameters as they were handed to it. Empty if it may have been given copies."""
    parameters = optimizer.attributes.get(PARAMETERS)
    if MASTER_WEIGHTS in optimizer.attributes or type(parameters) is not ListValue:
        return []
    return [parameter for parameter in parameters.items if type(parameter) is Tensor]


def state_of(state: State, optimizer: Instance) -> DictValue:
    """Returns an optimizer's state, which is in the dtypes of its parameters."""
    now = (p if p.owner is None else weights_of(state.instances[p.owner]) for p in parameters_of(optimizer))
    saved = DictValue({Unknown(): Tensor(each.dtype, guessed=True) for each in now}, exact=False)
    if state.audit:
        state.audit.optimizer_states.add(saved)
    return saved


def hand_over(state: State, value: Value) -> None:
    """Notes that an optimizer is wrapped, which may give it fp32 copies of the parameters."""
    if type(value) is Instance and PARAMETERS in value.attributes:
        state.write(value.attributes, MASTER_WEIGHTS, Const(True))


def trained_weights(model: Instance) -> Tensor:
    """Returns the weights that are trained.

    Unknown if the parts of a model differ, since those in fp16 are then likely to be frozen.
    """
    parts, weights = descendants(model), weights_of(model)
    if any(MASTER_WEIGHTS in part.attributes or weights_of(part).dtype != weights.dtype for part in parts):
        return UNKNOWN_TENSOR
    return Tensor(weights.dtype, weights.origin)


def _tensors_in(state: State, value: Value, depth: int) -> Iterator[Value]:
    state.spend()
    for option in options(value):
        if type(option) is Tensor:
            yield option
        elif depth and isinstance(option, ListValue | DictValue):
            for item in option.items if isinstance(option, ListValue) else option.entries.values():
                yield from _tensors_in(state, item, depth - 1)
