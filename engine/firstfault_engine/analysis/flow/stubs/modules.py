"""Models what every `torch.nn.Module` has: parameters, attributes, and a run of one of its methods."""

import re
from collections.abc import Callable

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    AUTOCAST,
    DEFAULT_DTYPE,
    HALVED,
    HAS_RUN,
    LAYERS,
    NONE,
    NUMBER,
    UNKNOWN_TENSOR,
    WEIGHTS,
    Const,
    DictValue,
    DType,
    Instance,
    ListValue,
    OneOf,
    Tensor,
    Unknown,
    Value,
    as_tensor,
    join_all,
    weights_of,
)
from firstfault_engine.analysis.flow.stubs.autocast import entered
from firstfault_engine.analysis.flow.stubs.casts import (
    descendants,
)
from firstfault_engine.analysis.flow.stubs.demands import (
    note_model,
    note_run,
)
from firstfault_engine.analysis.flow.stubs.tensors import note_work, under_autocast, unknown_result
from firstfault_engine.analysis.flow.stubs.unseen import is_installed_model
from firstfault_engine.analysis.precision import NO_FACTS, WIDE

MAX_LOCAL_MODULE_DEPTH = 2  # with no caller in view, deeper submodules are taken to keep their input's dtype

_MODULE_CLASS = re.compile(r"^torch\.nn\.|(?:Module|Model|ModelMixin|Layer)$|^(?:transformers|timm|diffusers)\..*For")


def is_module_class(name: str) -> bool:
    return _MODULE_CLASS.search(name) is not None


def as_parameter(state: State, value: Value | None, is_learned: bool) -> Value:
    if value == NONE:
        return NONE
    tensor = as_tensor(value) or UNKNOWN_TENSOR
    dtype = state.supposed_weights if tensor.dtype != "other" else None
    dtype = dtype or DType(tensor.dtype, tensor.origin)
    state.recording.sources.update(tensor.casts)
    facts = tensor.facts if tensor.facts.meaning and not is_learned else NO_FACTS  # the rest is trained or loaded
    return Tensor(dtype.dtype, dtype.origin, facts=facts, learned=is_learned, scalar=tensor.scalar, stored=True)


def parameter_of(module: Instance) -> Tensor:
    weights = weights_of(module)
    if module.parameter is None or module.parameter[0] is not weights:
        known = Tensor(weights.dtype, weights.origin, learned=True, guessed=True, varies=weights.varies)
        module.parameter = weights, known._replace(owner=module.number)
    return module.parameter[1]


def module_attribute(instance: Instance, name: str) -> Value:
    """Returns an attribute that the project's code does not set."""
    if instance.is_module:
        layers = instance.attributes.get(LAYERS)
        if type(layers) is DictValue and name in layers.entries:
            return layers.entries[name]
        if name in ("weight", "bias", "in_proj_weight"):
            return parameter_of(instance)
        if name == "dtype":
            return weights_of(instance)
        if name == "device":
            return NUMBER
        if name in ("module", "_orig_mod"):  # wrappers are taken for what they wrap
            return instance
    if name == "__class__" and instance.kind:
        return instance.kind
    return instance.attributes.setdefault(name, Unknown(name, is_installed=is_installed_model(instance)))


def run_module(state: State, module: Instance, call: Call, code: object, body: Callable[[Call], Value]) -> Value:
    """Runs one of a module's methods. Within one outermost call, equal arguments are followed only once."""
    if state.is_local and len(state.running) >= MAX_LOCAL_MODULE_DEPTH and module.kind:
        return result_of_unknown_model(state, module, call)
    note_run(state)
    arguments = (*call.args, *call.keywords.values())
    alike = (
        as_tensor(value) if type(value) in (Unknown, OneOf, ListValue, DictValue) else value for value in arguments
    )
    key = (module, code, state.autocast, *call.keywords, *map(_without_maker, alike))
    if module.kind and key in state.results_of_modules:
        return state.results_of_modules[key]
    if getattr(code, "name", "forward") == "forward":
        module.attributes[HAS_RUN] = Const(True)
    outer = state.autocast
    if AUTOCAST in module.attributes:
        state.set_autocast(entered(outer, module.attributes[AUTOCAST]))
    default = state.process[WEIGHTS]
    if DEFAULT_DTYPE in module.attributes:
        state.write(state.process, WEIGHTS, module.attributes[DEFAULT_DTYPE])
    state.running.append((module, state.site(call.node)))
    result = body(call)
    state.running.pop()
    if DEFAULT_DTYPE in module.attributes:
        state.write(state.process, WEIGHTS, default)
    if AUTOCAST in module.attributes:
        state.set_autocast(outer)
        result = result._replace(dtype="fp32", origin=None) if type(result) is Tensor else result
    if not state.running and not state.audit:
        state.results_of_modules.clear()
    elif state.running and module.kind and as_tensor(result):
        state.results_of_modules[key] = result
    return result


def _without_maker(value: Value | None) -> Value | None:
    """Returns what a run of a module depends on. Which line made an unbounded activation is no part of that."""
    if type(value) is not Tensor:
        return value
    facts = value.facts
    is_plain = facts.range == NO_FACTS.range and not (facts.meaning or facts.guard or facts.step)
    return value._replace(facts=NO_FACTS) if is_plain else value


def is_mixed(state: State) -> bool:
    return state.autocast is not None and state.autocast.dtype is not None


def through_weights(given: Tensor, weights: Tensor) -> Tensor:
    leader = weights
    if weights.dtype == "unknown" and given.dtype not in ("other", "unknown"):
        leader = given  # the two must agree for the layer to run at all
    elif weights.dtype in WIDE and given.dtype == "fp16":
        leader = UNKNOWN_TENSOR  # they do not, so one of them is cast out of view
    return Tensor(leader.dtype, leader.origin, unscaled=given.unscaled, product=True, varies=leader.varies)


def result_of_unknown_model(state: State, model: Instance, call: Call) -> Tensor:
    weights, given = parameter_of(model), as_tensor(unknown_result(state, call)) or UNKNOWN_TENSOR
    note_work(state, [given, weights], call.node)
    note_model(state, weights, call)
    result = under_autocast(state, "linear", through_weights(given, weights))
    return result._replace(guessed=True, product=False, varies=result.varies or is_mixed(state))


def mark_saved(state: State, module: Instance) -> None:
    """Marks a model as saved. One that is halved and then saved is not taken to run in fp16."""
    for part in descendants(module):
        if HALVED in part.attributes:
            state.write(part.attributes, HALVED, Const(False))


COMPUTED = "<attributes with computed names>"


def set_computed_attribute(state: State, instance: Instance, value: Value) -> None:
    earlier = instance.attributes.get(COMPUTED)
    state.write(instance.attributes, COMPUTED, join_all([earlier, value] if earlier else [value]))
