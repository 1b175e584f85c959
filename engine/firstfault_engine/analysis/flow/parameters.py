"""Binds arguments to parameters, and guesses those that a caller out of view passes."""

import ast
import re

from firstfault_engine.analysis.flow.attributes import evaluate_in
from firstfault_engine.analysis.flow.core.state import Call, State, Store
from firstfault_engine.analysis.flow.core.values import (
    ANY_DTYPE,
    FOREIGN,
    FP32,
    INTEGERS,
    NONE,
    NUMBER,
    UNKNOWN_TENSOR,
    Class,
    Const,
    DictValue,
    DType,
    Function,
    Instance,
    ListValue,
    Tensor,
    Unknown,
    Value,
    constants,
    join,
    join_all,
    weights_of,
)
from firstfault_engine.analysis.flow.stubs.dispatch import FOREIGN_PACKAGES
from firstfault_engine.analysis.flow.stubs.dtypes import HALF_WORDS
from firstfault_engine.analysis.flow.stubs.meanings import lengths_in, seeded
from firstfault_engine.analysis.flow.stubs.unseen import narrow_dtype
from firstfault_engine.analysis.module import Module, last_name

_ARRAY_TYPE = re.compile(r"ndarray|NDArray|\b(?:tf|jax|jnp|mx|tl)\.")
_INTEGER_TYPE = re.compile(r"(?:Long|Int|Bool)Tensor")
_PLAIN_TYPE = re.compile(r"\b(?:int|float|str|Size|device)\b")
_INTEGER_NAME = re.compile(r"(?:^|_)(?:ids?|idx|index|indices|labels?|positions?|pos|lengths|lens|timesteps?|t)$")
_DATA_NAME = re.compile(
    r"target|tgt|label|(?:^|_)(?:gts?|y|true)(?:_|$)|mask|weight|noise|sigma|time|coord|anchor|batch|sample|freq|_pos"
)
_EMBEDS_DATA = re.compile(r"SinusoidalPosEmb$|Time(?:step)?Embed")
_SETTING_NAME = re.compile(
    r"config|cfg|args|opts?$|dtype|device|^(?:n|num|is|use|return|output)_|(?:^|_)(?:dim|len|length|size|shape|heads)$"
    r"|^(?:module|model|cache|ctx|eps|scale|scaling|dropout|p|axis)$|past_key"
)


def bind(state: State, function: Function, call: Call) -> Store:
    signature = function.node.args
    args = list(call.args) if function.receiver is None else [function.receiver, *call.args]
    keywords = _declared_options(state, function) | call.keywords
    positional = [*signature.posonlyargs, *signature.args]
    defaults = [None] * (len(positional) - len(signature.defaults)) + signature.defaults + signature.kw_defaults
    names: Store = {}
    for index, (parameter, default) in enumerate(zip(positional + signature.kwonlyargs, defaults, strict=True)):
        is_given = index < min(len(args), len(positional)) and not (call.is_open and parameter.arg in call.keywords)
        value = args[index] if is_given else keywords.pop(parameter.arg, None)
        if value is None and default is None and index < len(positional) and _ends_in_spread_tensor(call):
            value = call.args[-1]
        elif value is None:
            value = evaluate_in(state, function.scope, default) if default else None
            if value is None or call.is_open:
                value = _guess(state, function, parameter, value)
        elif type(value) is Unknown and _computes_in_fp16(state, function):
            guess = _guess(state, function, parameter, None)
            if type(guess) is Tensor:  # it has the model's dtype now, and keeps it if an edit changes the model's
                value = join(value, UNKNOWN_TENSOR if state.audit else guess)
        if type(value) is Unknown and parameter.arg in lengths_in(function):
            value = NUMBER
        names[parameter.arg] = value if state.audit else seeded(parameter.arg, value)
    if signature.vararg:
        rest = args[len(positional) :]
        names[signature.vararg.arg] = ListValue(rest or [Unknown()], False) if call.is_open else ListValue(rest)
    if signature.kwarg:
        names[signature.kwarg.arg] = DictValue(dict(keywords), not call.is_open)
    return names


def unknown_argument(name: str, default: Value | None) -> Value:
    """Returns a value that a caller may override.

    A flag can be either way; a number or dtype is likely to keep its default.
    """
    if type(default) is DType:
        return join(default, ANY_DTYPE)
    if type(default) is Const and type(default.value) in (int, float):
        return join(default, NUMBER)
    if default is None or default == NONE or (type(default) is Const and type(default.value) is bool):
        return Unknown(name)
    return join(default, Unknown(name))


def _ends_in_spread_tensor(call: Call) -> bool:
    """Whether the last argument is a spread tensor, as in `attend(*qkv.chunk(3))`: one value for all of the parts."""
    written = call.node.args if isinstance(call.node, ast.Call) and call.is_open and call.args else []
    return bool(written) and isinstance(written[-1], ast.Starred) and type(call.args[-1]) is Tensor


def _computes_in_fp16(state: State, function: Function) -> bool:
    """Whether it is the forward pass of a halved module, or in an audit of any module."""
    receiver = function.receiver
    is_halved = type(receiver) is Instance and (state.audit is not None or bool(narrow_dtype(weights_of(receiver))))
    return is_halved and getattr(function.node, "name", "") in ("forward", "__call__")


def _declared_options(state: State, function: Function) -> Store:
    """The arguments that a command's decorators pass to it."""
    decorators = getattr(function.node, "decorator_list", ())
    declared = (evaluate_in(state, function.scope, d) for d in decorators if last_name(d) in ("option", "argument"))
    return {name: value for table in declared if type(table) is DictValue for name, value in table.entries.items()}


def _guess(state: State, function: Function, parameter: ast.arg, default: Value | None) -> Value:
    module, name = function.scope.module, parameter.arg
    annotation = module.source(parameter.annotation) if parameter.annotation else ""
    if _ARRAY_TYPE.search(annotation) and "torch" not in annotation:
        return FOREIGN
    if _INTEGER_TYPE.search(annotation):
        return INTEGERS._replace(guessed=True)
    if isinstance(parameter.annotation, ast.Subscript) and last_name(parameter.annotation.value) == "Literal":
        choices = evaluate_in(state, function.scope, parameter.annotation.slice)
        if type(choices) is ListValue and any(word in HALF_WORDS for item in choices.items for word in constants(item)):
            return join_all([*choices.items, *filter(None, [default])])
    if default not in (None, NONE):
        return unknown_argument(name, default)
    if "Tensor" not in annotation and "[" not in annotation and _PLAIN_TYPE.search(annotation):
        return join(NUMBER, Unknown(name)) if "str" in annotation else NUMBER
    if is_foreign(module):
        return FOREIGN
    if isinstance(parameter.annotation, ast.Name) and not state.is_local and len(state.frame.call_context.calls) == 0:
        kind = evaluate_in(state, function.scope, parameter.annotation)
        if type(kind) is Class:
            return state.suppose_instance(kind)
    receiver = function.receiver
    weights = weights_of(receiver) if type(receiver) is Instance and receiver.is_module else state.supposed_weights
    if state.supposed_inputs:  # under autocast, where the weights say nothing of the inputs
        is_data = _DATA_NAME.search(name) or (function.owner and _EMBEDS_DATA.search(function.owner.node.name))
        weights = None if state.frame.caller else FP32 if is_data else state.supposed_inputs
    is_setting = _SETTING_NAME.search(name) or _INTEGER_NAME.search(name) or _is_other_type(annotation)
    is_known = weights is not None and (weights.dtype != "unknown" or weights.origin is not None)
    if weights and is_known and not is_setting and getattr(function.node, "name", "") != "__init__":
        return Tensor(weights.dtype, weights.origin, guessed=True)  # a module takes inputs of its own dtype
    return ANY_DTYPE if name == "dtype" and state.is_local else Unknown(name)


def _is_other_type(annotation: str) -> bool:
    return bool(annotation) and not re.search(r"Tensor|Any|Float|[Dd]ict|[Tt]uple|[Ll]ist", annotation)


def is_foreign(module: Module) -> bool:
    packages = {target.partition(".")[0] for target in module.imports.values()}
    return "torch" not in packages and not packages.isdisjoint(FOREIGN_PACKAGES)
