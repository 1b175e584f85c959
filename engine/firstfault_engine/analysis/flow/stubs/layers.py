"""Models torch's own layers, and the forward pass of a library's model."""

import re
from functools import cache

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    LAYERS,
    NONE,
    UNKNOWN_TENSOR,
    Const,
    DictValue,
    Instance,
    ListValue,
    Tensor,
    Unknown,
    Value,
    as_tensor,
    constants,
    elements,
)
from firstfault_engine.analysis.flow.stubs import unseen
from firstfault_engine.analysis.flow.stubs.arithmetic import fits_fp16, with_facts
from firstfault_engine.analysis.flow.stubs.casts import (
    cast_module,
)
from firstfault_engine.analysis.flow.stubs.demands import (
    Argument,
    arguments_of,
    note_call,
    note_operator,
    note_unknown,
)
from firstfault_engine.analysis.flow.stubs.dtypes import as_dtype
from firstfault_engine.analysis.flow.stubs.modules import (
    as_parameter,
    is_mixed,
    parameter_of,
    result_of_unknown_model,
    run_module,
    through_weights,
)
from firstfault_engine.analysis.flow.stubs.tensors import compute, note_use, note_work, under_autocast, unknown_result
from firstfault_engine.analysis.operator_table import LAYER_FUNCTIONS, OPERATORS, RANGE_DEPENDS_ON_OPTIONS

_PRODUCT_LAYER = re.compile(r"Linear|Bilinear|Conv|LSTM|GRU|RNN|MultiheadAttention")
_PASSES_THROUGH = re.compile(r"Identity|Dropout|Flatten|Unflatten|Pad")
_CONTAINERS = ("Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict")
OPTIONS = "<made with arguments>"
_SHAPED_BY_OPTIONS = RANGE_DEPENDS_ON_OPTIONS | {"hardtanh"}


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
    layer.attributes |= {
        name: call.keywords[name] for name in ("eps", "reduction", "padding_idx") if name in call.keywords
    }
    if kind.endswith("Loss") and type(weight := call.get(0, "weight")) is Tensor:
        layer.attributes["weight"] = as_parameter(state, weight, is_learned=False)
    if False in constants(call.get(None, "elementwise_affine", "affine")) and "Batch" not in kind:
        layer.attributes["weight"] = NONE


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
        result = result_of_unknown_model(state, layer, call)
        return Unknown() if layer.library == "transformers.pipeline" else result  # it gives texts and numbers
    if "Embedding" in kind:
        note_work(state, [weights], call.node)
        rows = Tensor(weights.dtype, weights.origin, varies=weights.varies)
        padding = {"padding_idx": layer.attributes["padding_idx"]} if "padding_idx" in layer.attributes else {}
        return with_facts(state, "embedding", Call(call.node, [value], padding), rows)
    if _PRODUCT_LAYER.search(kind):
        operation = kind.lower() if kind in ("Bilinear", "LSTM") else "linear"
        inputs = call.args[: 3 if "Attention" in kind else None] or [value]
        note_operator(state, operation, [*map(Argument, inputs), Argument(weights)], call.node)
        note_work(state, [given, weights], call.node)
        result = under_autocast(state, operation, through_weights(given, weights))
        if "Linear" in kind or "Conv" in kind:
            return with_facts(state, _as_function(kind), Call(call.node, [value, weights]), result)
        return result._replace(guessed=True, varies=result.varies or (is_mixed(state) and "Attention" not in kind))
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


@cache
def _as_function(layer: str) -> str:
    """A layer's name in `torch.nn.functional`: `layer_norm` for `LayerNorm`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|(?<=[A-Z1])(?=Norm|Loss)", "_", re.sub(r"[123]d$", "", layer))
    with_axes = words.lower() + layer[-2:]
    return LAYER_FUNCTIONS.get(layer) or (with_axes if with_axes in OPERATORS else words.lower())
