"""Models `torch.nn.Module` and torch's own layers."""

import re
from collections.abc import Callable
from functools import cache

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    ANY_DTYPE,
    AUTOCAST,
    DEFAULT_DTYPE,
    HALVED,
    HAS_RUN,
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
    OneOf,
    Tensor,
    Unknown,
    Value,
    as_tensor,
    constants,
    elements,
    join_all,
    options,
    weights_of,
)
from firstfault_engine.analysis.flow.stubs import unseen
from firstfault_engine.analysis.flow.stubs.arithmetic import fits_fp16, with_facts
from firstfault_engine.analysis.flow.stubs.autocast import entered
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
    Argument,
    arguments_of,
    note_call,
    note_model,
    note_operator,
    note_run,
    note_unknown,
)
from firstfault_engine.analysis.flow.stubs.dtypes import as_dtype
from firstfault_engine.analysis.flow.stubs.tensors import compute, note_use, note_work, under_autocast, unknown_result
from firstfault_engine.analysis.operator_table import LAYER_FUNCTIONS, OPERATORS, RANGE_DEPENDS_ON_OPTIONS, SAVERS
from firstfault_engine.analysis.precision import NO_FACTS, WIDE

HALVES_ITSELF = "convert_to_fp16"  # the method of OpenAI's diffusion models, and of the many that derive from them
MAX_LOCAL_MODULE_DEPTH = 2  # with no caller in view, deeper submodules are taken to keep their input's dtype

_MODULE_CLASS = re.compile(r"^torch\.nn\.|(?:Module|Model|ModelMixin|Layer)$|^(?:transformers|timm|diffusers)\..*For")
_PRODUCT_LAYER = re.compile(r"Linear|Bilinear|Conv|LSTM|GRU|RNN|MultiheadAttention")
_PASSES_THROUGH = re.compile(r"Identity|Dropout|Flatten|Unflatten|Pad")
_CONTAINERS = ("Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict")
_RETURN_SELF = frozenset(
    {"eval", "train", "cuda", "cpu", "xpu", "requires_grad_", "to_empty", "share_memory", "merge_and_unload"}
)
_RUN_THE_MODEL = re.compile(r"forward|generate|predict|encode|decode|sample|__call__|^(?:train|eval)_batch$")
_LANGUAGE_MODEL = re.compile(r"^transformers\..*(?:CausalLM|Seq2Seq|LMHead|T5For|BartFor|WhisperFor)")
OPTIONS = "<made with arguments>"
_SHAPED_BY_OPTIONS = RANGE_DEPENDS_ON_OPTIONS | {"hardtanh"}
_CHANGES_DTYPES = re.compile(r"half|float|dtype")


def is_module_class(name: str) -> bool:
    return _MODULE_CLASS.search(name) is not None


def set_up_layer(state: State, layer: Instance, call: Call) -> None:
    kind = layer.library.rpartition(".")[2]
    if kind in _CONTAINERS:
        given = call.get(0, "modules", "parameters", "values")
        if kind == "Sequential" and type(given) is DictValue:
            layer.attributes[LAYERS] = ListValue(list(given.entries.values()), given.exact)
        elif kind == "Sequential":
            layer.attributes[LAYERS] = ListValue(list(call.args), not call.is_open)
        elif kind.endswith("Dict"):
            layer.attributes[LAYERS] = (
                DictValue(dict(given.entries), given.exact) if type(given) is DictValue else DictValue({})
            )
        else:
            known = elements(given) if given else ListValue([])
            layer.attributes[LAYERS] = ListValue(list(known.items), known.exact)
    if call.args or call.keywords.keys() - {"inplace"}:
        layer.attributes[OPTIONS] = Const(True)
    dtype = as_dtype(state, call.get(None, "dtype"), call.node)
    if dtype and (dtype.dtype != "unknown" or not state.supposed_weights):
        cast_module(state, layer, dtype, call.node)
    layer.attributes |= {name: call.keywords[name] for name in ("eps", "reduction") if name in call.keywords}
    if kind.endswith("Loss") and type(weight := call.get(0, "weight")) is Tensor:
        layer.attributes["weight"] = as_parameter(state, weight, is_learned=False)
    if False in constants(call.get(None, "elementwise_affine", "affine")) and "Batch" not in kind:
        layer.attributes["weight"] = NONE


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
    return instance.attributes.setdefault(name, Unknown(name))


def run_module(state: State, module: Instance, call: Call, code: object, body: Callable[[Call], Value]) -> Value:
    """Runs one of a module's methods. Within one outermost call, equal arguments are followed only once."""
    if state.is_local and len(state.running) >= MAX_LOCAL_MODULE_DEPTH and module.kind:
        return _result_of_unknown_model(state, module, call)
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


def call_layer(state: State, layer: Instance, call: Call) -> Value:
    """Models the forward pass of a module whose code is outside the project."""
    if not layer.is_module:
        note_unknown(state, layer.library, call)
        return unknown_result(state, call, layer.library)
    if state.running and state.running[-1][0] is layer:  # through `super().forward`
        return _forward(state, layer, call)
    return run_module(state, layer, call, None, lambda given: _forward(state, layer, given))


def _forward(state: State, layer: Instance, call: Call) -> Value:
    kind = layer.library.rpartition(".")[2]
    value = call.get(0, "input", "x", "query", "src") or Unknown()
    if kind == "Sequential":
        for inner in list(elements(layer).items):
            value = state.call(inner, Call(None, [value]))
        return value
    if kind.startswith(("ReflectionPad", "ReplicationPad")) and type(value) is Tensor:
        return under_autocast(state, "reflection_pad", value)
    if kind in ("Flatten", "Unflatten") and type(value) is Tensor:
        return with_facts(state, "unflatten", Call(call.node, [value]), value)
    if _PASSES_THROUGH.search(kind):
        return value
    weights = parameter_of(layer)
    given = as_tensor(value) or UNKNOWN_TENSOR
    if not layer.library.startswith("torch.nn.") or "Transformer" in kind:
        note_use(state, layer.library, layer.made_at, call.node, given, weights)
        if unseen.OUT_OF_VIEW in layer.attributes:
            unseen.note(state, weights if unseen.narrow_dtype(weights) else state.autocast, call.node)
        result = _result_of_unknown_model(state, layer, call)
        return Unknown() if layer.library == "transformers.pipeline" else result  # it gives texts and numbers
    if "Embedding" in kind:
        note_work(state, [weights], call.node)
        rows = Tensor(weights.dtype, weights.origin, varies=weights.varies)
        return with_facts(state, "embedding", Call(call.node, [value]), rows)
    if _PRODUCT_LAYER.search(kind):
        operation = kind.lower() if kind in ("Bilinear", "LSTM") else "linear"
        inputs = call.args[: 3 if "Attention" in kind else None] or [value]
        note_operator(state, operation, [*map(Argument, inputs), Argument(weights)], call.node)
        note_work(state, [given, weights], call.node)
        result = under_autocast(state, operation, _through_weights(given, weights))
        if "Linear" in kind or "Conv" in kind:
            return with_facts(state, _as_function(kind), Call(call.node, [value, weights]), result)
        return result._replace(guessed=True, varies=result.varies or (_is_mixed(state) and "Attention" not in kind))
    operation = _as_function(kind)
    if state.audit:
        _note_layer(state, layer, operation, call._replace(args=call.args or [value]))
    if "Norm" in kind:
        if not fits_fp16(given):
            note_use(state, layer.library, layer.made_at, call.node, given, weights)
        note_work(state, [given, weights], call.node)
        leader = weights if given.dtype == "unknown" else given
        result = Tensor(leader.dtype, leader.origin, unscaled=given.unscaled, varies=leader.varies)
        return with_facts(state, operation, Call(call.node, [value]), under_autocast(state, operation, result))
    reduction = [layer.attributes["reduction"]] if "reduction" in layer.attributes and state.audit else []
    result = compute(state, operation, [*(call.args or [value]), *reduction], call.node)
    # Arguments that the layer was made with are out of view here, and may change the range.
    name = operation if OPTIONS not in layer.attributes or operation not in _SHAPED_BY_OPTIONS else "layer"
    result = with_facts(state, name, Call(call.node, call.args or [value], {}, is_open=True), result)
    return result._replace(casts=frozenset()) if fits_fp16(result) else result


def _note_layer(state: State, layer: Instance, operation: str, call: Call) -> None:
    operator = OPERATORS.get(operation)
    own = layer.attributes.get("weight")
    if operator and operator.role in ("normalizes", "multiplies"):
        note_operator(state, operation, [arguments_of(call, "")[0][0], Argument(own or parameter_of(layer))], call.node)
    else:
        note_call(state, operation, call._replace(keywords=call.keywords | ({"weight": own} if own else {})))


def _is_mixed(state: State) -> bool:
    return state.autocast is not None and state.autocast.dtype is not None


@cache
def _as_function(layer: str) -> str:
    """A layer's name in `torch.nn.functional`: `layer_norm` for `LayerNorm`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|(?<=[A-Z1])(?=Norm|Loss)", "_", re.sub(r"[123]d$", "", layer))
    with_axes = words.lower() + layer[-2:]
    return LAYER_FUNCTIONS.get(layer) or (with_axes if with_axes in OPERATORS else words.lower())


def _through_weights(given: Tensor, weights: Tensor) -> Tensor:
    leader = weights
    if weights.dtype == "unknown" and given.dtype not in ("other", "unknown"):
        leader = given  # the two must agree for the layer to run at all
    elif weights.dtype in WIDE and given.dtype == "fp16":
        leader = UNKNOWN_TENSOR  # they do not, so one of them is cast out of view
    return Tensor(leader.dtype, leader.origin, unscaled=given.unscaled, product=True, varies=leader.varies)


def _result_of_unknown_model(state: State, model: Instance, call: Call) -> Tensor:
    weights, given = parameter_of(model), as_tensor(unknown_result(state, call)) or UNKNOWN_TENSOR
    note_work(state, [given, weights], call.node)
    note_model(state, weights, call)
    result = under_autocast(state, "linear", _through_weights(given, weights))
    return result._replace(guessed=True, product=False, varies=result.varies or _is_mixed(state))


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
        found = _parts(module, name.removeprefix("named_"))
        listed = [ListValue([path, part]) if name.startswith("named_") else part for path, part in found]
        return ListValue(listed, exact=not name.endswith("parameters"))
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


def mark_saved(state: State, module: Instance) -> None:
    """Marks a model as saved. One that is halved and then saved is not taken to run in fp16."""
    for part in descendants(module):
        if HALVED in part.attributes:
            state.write(part.attributes, HALVED, Const(False))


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


COMPUTED = "<attributes with computed names>"


def set_computed_attribute(state: State, instance: Instance, value: Value) -> None:
    earlier = instance.attributes.get(COMPUTED)
    state.write(instance.attributes, COMPUTED, join_all([earlier, value] if earlier else [value]))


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
            for part in reversed(descendants(module)):
                state.call(option, Call(None, [part]))
