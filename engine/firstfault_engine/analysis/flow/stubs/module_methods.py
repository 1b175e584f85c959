"""Models the methods that a module has from torch or from another library."""

import re

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    ANY_DTYPE,
    HALVED,
    INTEGERS,
    LAYERS,
    LOADED,
    MASTER_WEIGHTS,
    NONE,
    NUMBER,
    UNKNOWN_TENSOR,
    WEIGHTS,
    Const,
    DictValue,
    DType,
    Function,
    Instance,
    ListValue,
    Tensor,
    Unknown,
    Value,
    as_tensor,
    constants,
    join_all,
    options,
    weights_of,
)
from firstfault_engine.analysis.flow.stubs.casts import (
    CAST_METHODS,
    assign_data,
    cast_module,
    descendants,
    named_children,
    requested_dtype,
    wide_tensors,
)
from firstfault_engine.analysis.flow.stubs.demands import (
    note_model,
    note_unknown,
)
from firstfault_engine.analysis.flow.stubs.layers import call_layer
from firstfault_engine.analysis.flow.stubs.modules import (
    COMPUTED,
    as_parameter,
    mark_saved,
    module_attribute,
    parameter_of,
    set_computed_attribute,
)
from firstfault_engine.analysis.flow.stubs.tensors import unknown_result
from firstfault_engine.analysis.operator_table import SAVERS

HALVES_ITSELF = "convert_to_fp16"  # the method of OpenAI's diffusion models, and of the many that derive from them
_RETURN_SELF = frozenset(
    {"eval", "train", "cuda", "cpu", "xpu", "requires_grad_", "to_empty", "share_memory", "merge_and_unload"}
)
_RUN_THE_MODEL = re.compile(r"forward|generate|predict|encode|decode|sample|__call__|^(?:train|eval)_batch$")
_LANGUAGE_MODEL = re.compile(r"^transformers\..*(?:CausalLM|Seq2Seq|LMHead|T5For|BartFor|WhisperFor)")
_CHANGES_DTYPES = re.compile(r"half|float|dtype")


def call_module_method(state: State, module: Instance, name: str, call: Call) -> Value:
    """Models a method that a module has from torch or from another library."""
    name = "half" if name == HALVES_ITSELF else name
    if name in CAST_METHODS:
        if dtype := requested_dtype(state, name, call):
            cast_module(state, module, dtype, call.node)
        return module
    if name == "merge_and_unload" and MASTER_WEIGHTS in module.attributes:
        state.write(module.attributes, MASTER_WEIGHTS, Const(False))
    if name in _RETURN_SELF:
        return module
    if name in ("register_buffer", "register_parameter", "add_module", "register_module"):
        _register(state, module, name, call)
    elif name in ("parameters", "modules", "children", "named_parameters", "named_modules", "named_children"):
        if name.endswith("modules"):
            _suppose_layer(state, module, call)
        found = _parts(module, name.removeprefix("named_"))
        listed = [ListValue([path, part]) if name.startswith("named_") else part for path, part in found]
        return ListValue(listed, exact=not name.endswith("parameters"))
    elif name == "set_attn_processor":
        run_processors(state, weights_of(module), call)
    elif name == "get_submodule":
        return join_all(part for path, part in _parts(module, "modules") if path == call.get(0, "target"))
    elif name == "_apply":
        converted = state.call(call.get(0, "fn") or Unknown(), Call(None, [parameter_of(module)]))
        assign_data(state, parameter_of(module), converted, call.node)
        return module
    elif name == "apply":
        _apply(state, module, call.get(0, "fn"))
        return module
    elif name == "state_dict":
        mark_saved(state, module)
        return _state_of(state, module, call)
    elif name in SAVERS:
        mark_saved(state, module)
        note_unknown(state, name, call._replace(args=[module, *call.args]))
        return NONE
    elif name.endswith("_hook"):  # it is handed the module's inputs, results or gradients
        note_unknown(state, name, Call(call.node, [module]))
    elif name == "load_state_dict" and constants(call.get(2, "assign")) == [True]:
        cast_module(state, module, _dtype_of_state(call), call.node)
        state.write(module.attributes, LOADED, Const(True))
    elif LAYERS in module.attributes and name in ("append", "extend", "insert", "update", "items", "keys", "values"):
        return state.call(state.method(module.attributes[LAYERS], name), call)
    elif name in ("forward", "__call__"):
        return call_layer(state, module, call)
    elif _RUN_THE_MODEL.search(name) and (not state.running or module.library.startswith("diffusers.Autoenc")):
        note_model(state, parameter_of(module), call)
        result = state.call(module, Call(call.node, is_open=True))
        gives_ids = name == "generate" and "return_dict_in_generate" not in call.keywords
        return INTEGERS if gives_ids and _LANGUAGE_MODEL.search(module.library) else result
    elif type(value := module.attributes.get(name)) is not Unknown and value is not None:
        return state.call(value, call)
    elif module.library.endswith("ModuleDict"):
        return state.call(module_attribute(module, name), call)
    elif call.args and state.running:  # a submodule that a base class out of view has made
        return state.call(Unknown(name), call)
    else:
        note_unknown(state, name, call)
    return unknown_result(state, call, name)


def run_processors(state: State, weights: Value | None, call: Call) -> None:
    """Runs the attention processors that a diffusers model in 16 bits is given."""
    if type(weights) is not DType or not weights.origin or state.audit:
        return
    given, hidden = call.get(0, "processor") or NONE, Tensor(weights.dtype, weights.origin)
    for processor in options(join_all(given.entries.values()) if type(given) is DictValue else given):
        if type(processor) is Instance and processor.kind:
            state.call(processor, Call(None, [Unknown("attn", is_installed=True), hidden], is_open=True))


def _suppose_layer(state: State, model: Instance, call: Call) -> None:
    """Gives a library's model in 16 bits one linear layer, for code that goes through its modules to find."""
    is_closed = model.kind is None and not model.library.startswith("torch.nn.")
    if is_closed and weights_of(model).origin and not state.audit and COMPUTED not in model.attributes:
        layer = model.attributes[COMPUTED] = state.new_instance(call.node, "torch.nn.Linear", True)
        layer.attributes[WEIGHTS] = weights_of(model)


def _state_of(state: State, module: Instance, call: Call) -> DictValue:
    parts = descendants(module) if state.audit else [module]
    saved = DictValue({Unknown(): parameter_of(part)._replace(owner=None) for part in parts}, exact=False)
    if state.audit and call.node:
        saved.entries |= {Unknown(): tensor for tensor in wide_tensors(module)}
        has_objects = any(type(state.method(part, "get_extra_state")) is Function for part in parts)
        state.audit.states[saved] = None if has_objects else state.place(call.node)
    return saved


def _dtype_of_state(load: Call) -> DType:
    """Returns a module's dtype after `load_state_dict`.

    `assign=True` takes the tensors as they are, where a plain load copies them into the module's own dtype.
    """
    state = load.get(0, "state_dict")
    if type(state) is DictValue and state.exact and constants(load.get(1, "strict")) == [False]:
        return ANY_DTYPE  # it replaces only the few that it names
    tensor = (as_tensor(join_all(state.entries.values())) if type(state) is DictValue else None) or UNKNOWN_TENSOR
    return DType(tensor.dtype, tensor.origin)


def _register(state: State, module: Instance, method: str, call: Call) -> None:
    value = call.get(1, "tensor", "param", "module") or Unknown()
    if method == "register_buffer":
        value = as_parameter(state, value, is_learned=False)
    names = constants(call.get(0, "name"))
    if method.endswith("module") and type(layers := module.attributes.get(LAYERS)) is ListValue:
        layers.items.append(value)
    elif len(names) == 1:
        state.write(module.attributes, names[0], value)
    else:
        set_computed_attribute(state, module, value)


def _parts(module: Instance, kind: str) -> list[tuple[Value, Value]]:
    """Returns a module's parts, each with its dotted name, by which code picks the layers that stay in fp32."""
    if kind == "parameters":
        return [(NUMBER, parameter_of(module))]
    paths: dict[Instance, Value] = {module: Const("")}
    for parent in descendants(module) if kind == "modules" else [module]:
        for key, child in named_children(parent):
            above = constants(paths[parent])
            is_known = above and isinstance(key, str | int) and key != COMPUTED
            paths.setdefault(child, Const(f"{above[0]}.{key}".lstrip(".")) if is_known else NUMBER)
    return [(path, part) for part, path in paths.items() if kind == "modules" or part is not module]


def _apply(state: State, module: Instance, function: Value | None) -> None:
    # Most such functions only initialise weights, and following one through every layer is costly.
    for option in options(function or NONE):
        if type(option) is Function and _CHANGES_DTYPES.search(option.scope.module.source(option.node)):
            halved = len(state.halved)
            for part in reversed(descendants(module)):
                state.call(option, Call(None, [part]))
            if len(state.halved) > halved:  # its layers are run as a part of it
                state.write(module.attributes, HALVED, Const(True))
                state.halved.insert(halved, module)
