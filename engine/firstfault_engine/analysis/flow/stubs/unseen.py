"""Notes where 16 bits run a model whose class is out of view. `flow/candidates.py` says what it may be."""

import ast
import re
from functools import lru_cache

from firstfault_engine.analysis.flow.core.recording import UnseenModel
from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    WEIGHTS,
    Autocast,
    DType,
    Instance,
    Tensor,
    Unknown,
    Value,
    as_tensor,
    options,
)
from firstfault_engine.analysis.module import FunctionNode, last_name
from firstfault_engine.analysis.precision import DTypeName, Origin

OUT_OF_VIEW = "<out of view>"  # set on a library's model that may be one which the project has registered

_MODEL = re.compile(
    r"(?i)(?:^|_)(?:model|module|u?net|network|backbone|neck|head|encoder|decoder|transformer|generator|discriminator"
    r"|student|teacher|policy|actor|critic|detector|classifier|predictor|diffusion|denoiser|vae|dit|l?lm|block"
    r"|attention|criterion)s?(?:_?\d|_ema|_[a-z]|_without_ddp)?$|(?-i:^(?:net)?[GD](?:_\w+)?$)"
)
_OF_A_MODULE = re.compile(r"\.(?:eval\(\)|(?:named_)?parameters\()")
_HANDLES = re.compile(r"_?(?:get|load|build|create|make|save|unwrap|init)")
_PARTS = re.compile(r"unet|transformer|controlnet|text_encoder(?:_\d)?|encoder|decoder|model|lm_head")
_RUNS = re.compile(r"^_?(?:forward|generate|predict|infer|encode|decode|sample|extract|detect|__call__)|_step$|loss")
_COMPUTES = re.compile(r"backward\(|no_grad|inference_mode|set_grad_enabled")
_SAVES = re.compile(r"save|export|dump")
_FINDS_ANY_CLASS = re.compile(r"^(?:hydra|importlib|pydoc|pkgutil|builtins|pickle|dill|joblib)\.|^torch\.load$")
_BUILDS = re.compile(r"(?i)build|create|registry|setup|^init_|^get_model|^load_model")


def may_build_own_class(state: State, function: str) -> bool:
    """Whether a library's function can return one of the project's classes: by its path, or from a registry."""
    package = function.partition(".")[0]
    if _FINDS_ANY_CLASS.search(function):
        return True
    if function.startswith("transformers.Auto") and not state.is_local:
        return bool(state.workspace.mentions.watched_files_with(f"{function.split('.')[1]}.register("))
    if state.is_local or package == "torch" or not _BUILDS.search(function.rpartition(".")[2]):
        return False
    mentions = state.workspace.mentions
    return any(package in mentions.text(path) for path in mentions.registering_files())


def narrow_dtype(precision: Value | None) -> DTypeName | None:
    """Returns the 16-bit dtype that an autocast or a model's weights are seen to be able to have."""
    if not isinstance(precision, Autocast | DType | Tensor) or precision.origin is None:
        return None
    return "fp16" if precision.dtype == "fp16" else "bf16" if precision.origin.is_bf16 else None


def note(state: State, precision: Value | None, node: ast.expr | None) -> Origin | None:
    """Notes that a model out of view runs under this autocast, or with these weights.

    Returns the origin of what is supposed of its result. None if that is no 16 bits.
    """
    dtype = narrow_dtype(precision)
    if dtype is None or state.audit or state.is_local:
        return None
    assert isinstance(precision, Autocast | DType | Tensor) and precision.origin
    place = state.place(node)
    model = UnseenModel(place, dtype, precision.origin, type(precision) is Autocast, state.records_gradients)
    state.recording.unseen_models.setdefault((dtype, precision.origin.kind, *model[3:]), model)
    message = f"supposed: the model that runs here is out of view, and returns {dtype}"
    return Origin("assumed", place, message, precision.origin, is_bf16=dtype == "bf16")


def note_call(state: State, callee: Value, call: Call, result: Value) -> Value:
    """Notes a call of code out of view if it runs a model in 16 bits, and returns what that makes of its result."""
    node = call.node
    if not (state.autocast or state.has_met_fp16 or state.supposed_model or _weights_of(callee)):
        return result
    if not isinstance(node, ast.Call) or (type(callee) is Unknown and callee.is_installed) or state.audit:
        return result
    if not _runs_a_model(state, node, call):
        return result
    weights = next(filter(None, map(_weights_of, (callee, *models_in(call)))), None)
    precision = weights or state.autocast
    if state.supposed_model:
        dtype, origin = state.supposed_model[:2]
        origin = origin if state.autocast or not state.supposed_inputs else None  # unless autocast is off here
    else:
        dtype, origin = narrow_dtype(precision) or "unknown", note(state, precision, node)
    if origin is None or _weights_of(callee) or _gives_a_loss(state, node):
        return result
    given = as_tensor(result)
    return Tensor(dtype, origin, unscaled=given.unscaled if given else None, guessed=True)


def note_abstract_call(state: State, method: FunctionNode, call: Call) -> None:
    """Notes a forward pass that is left to a subclass, and is called under autocast."""
    is_abstract = isinstance(method.body[-1], ast.Raise) and len(method.body) <= 2
    if is_abstract and re.search("forward|_step$|loss", method.name) and call.node and state.frame.caller:
        frame, state.frame = state.frame, state.frame.caller
        note(state, state.autocast, call.node)
        state.frame = frame


def note_cast(state: State, receiver: Unknown, weights: DType, node: ast.expr | None) -> None:
    """Notes the cast of a model out of view."""
    if receiver.is_installed or not isinstance(node, ast.Call):
        return
    if _is_model(getattr(node.func, "value", node), state) and _is_there_to_run(state):
        note(state, weights, node)


def _is_there_to_run(state: State) -> bool:
    """Whether the current function's model is taken to be run: it is neither saved nor only handed back."""
    module, function = state.frame.scope.module, state.frame.function
    source = module.source(function.node) if function else module.text
    is_used = function is None or function.owner or (state.frame.caller and state.frame.caller.function)
    return bool(_COMPUTES.search(source) or (is_used and not _SAVES.search(source)))


def note_building(state: State, node: ast.expr | None) -> None:
    """Notes a model that code out of view builds while 16 bits are the default dtype."""
    default = state.process[WEIGHTS]
    statement = state.frame.scope.module.parent(node) if node and narrow_dtype(default) else None
    is_model = isinstance(statement, ast.Assign) and any(map(_is_model, statement.targets))
    if is_model and not state.running and _is_there_to_run(state):
        note(state, default, node)


def part_of(state: State, whole: Instance, name: str) -> Unknown | None:
    """Returns a part, such as `unet`, of a library's model or pipeline in 16 bits, which has its dtype."""
    weights = whole.attributes.get(WEIGHTS)
    if not weights or not whole.library.startswith(("diffusers.", "transformers.")) or not narrow_dtype(weights):
        return None
    if state.audit or name in whole.attributes or not _PARTS.fullmatch(name):
        return None
    part = whole.attributes[name] = Unknown(name, {WEIGHTS: weights}, is_installed=whole.kind is None)
    return part


def is_installed_model(instance: Instance) -> bool:
    """Whether an installed package has made a model and its parts. torch's containers hold the project's."""
    is_foreign = instance.is_module and instance.kind is None and OUT_OF_VIEW not in instance.attributes
    return is_foreign and not instance.library.startswith("torch.")


def is_unseen(value: Value | None) -> bool:
    """Whether what is known to be a model may be one of the project's, made out of view."""
    return value is not None and any(
        (type(option) is Unknown and not option.is_installed)
        or (type(option) is Tensor and option.guessed)
        or (type(option) is Instance and OUT_OF_VIEW in option.attributes)
        for option in options(value)
    )


def models_in(call: Call) -> list[Value]:
    """Returns the arguments that are named as models are."""
    written = call.node.args if isinstance(call.node, ast.Call) else []
    return [value for node, value in zip(written, call.args, strict=False) if _is_model(node)]


def is_handed_a_model(call: Call) -> bool:
    """Whether a library's function may be a wrapper of one of the project's models."""
    is_own = (type(value) is Instance and value.is_module and value.kind is not None for value in call.args)
    return any(is_own) or any(map(is_unseen, models_in(call)))


def _weights_of(model: Value) -> Value | None:
    """Returns the 16 bits that a model out of view has been cast to. The result of such a cast is a tensor."""
    weights = model.attributes.get(WEIGHTS) if type(model) is Unknown else model
    return weights if narrow_dtype(weights) else None


def _gives_a_loss(state: State, node: ast.Call) -> bool:
    """Whether a call or its result is named as a loss, which is mostly computed in fp32."""
    statement = state.frame.scope.module.parent(node)
    named = (node.func, *(statement.targets if isinstance(statement, ast.Assign) else ()))
    return any(re.search("(?i)loss|criterion", last_name(part)) for each in named for part in ast.walk(each))


def _runs_a_model(state: State, node: ast.Call, call: Call) -> bool:
    """Whether it reads as `model(x)`, `model.sample(x)` or `task.train_step(batch, model)`."""
    if _is_model(node.func, state) and not _HANDLES.match(last_name(node.func)):
        return bool(call.args or call.keywords or call.is_open)
    if not isinstance(node.func, ast.Attribute) or not _RUNS.search(node.func.attr):
        return False
    return _is_model(node.func.value, state) or any(map(is_unseen, models_in(call)))


def _is_model(node: ast.expr, state: State | None = None) -> bool:
    """Whether an expression is named as models are, such as `self.backbone` or `nets[0].cuda()`.

    With a state, so is any attribute that the current file uses as a module.
    """
    while isinstance(node, ast.Subscript | ast.Call):
        node = node.value if isinstance(node, ast.Subscript) else getattr(node.func, "value", node.func)
    name = last_name(node)
    if state and isinstance(node, ast.Attribute) and name in _modules_in(state.frame.scope.module.text):
        return True
    return _MODEL.search(name) is not None


@lru_cache(maxsize=64)
def _modules_in(text: str) -> frozenset[str]:
    """Returns the variables and attributes on which a text calls what only a module has."""
    before = (text[max(0, found.start() - 40) : found.start()] for found in _OF_A_MODULE.finditer(text))
    return frozenset(re.split(r"\W", each)[-1] for each in before) - {"", "self"}
