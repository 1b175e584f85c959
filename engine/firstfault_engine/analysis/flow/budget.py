"""Decides which calls of the project's functions are worth following."""

import re

from firstfault_engine.analysis.flow.core.state import Call, Frame, State
from firstfault_engine.analysis.flow.core.values import (
    DType,
    Function,
    Instance,
    OneOf,
    Section,
    Tensor,
    Value,
    as_tensor,
    options,
    weights_of,
)
from firstfault_engine.analysis.flow.stubs.unseen import narrow_dtype

MAX_CALL_DEPTH = 40
MAX_LOCAL_CALL_DEPTH = 5  # with no caller in view, what lies deeper does not change what is known
_MAX_PLAIN_CALL_DEPTH = 4
_MAX_DRAFT_CALL_DEPTH = 2
_MAX_NESTINGS = 4
_MAX_EXTRA_CALLS = 2  # of a function that is followed only because 16 bits may be at stake

_CHOOSES = re.compile(r"fp16|bf16|float16|autocast|import_module")  # a precision, or a class by its name


def is_beside_the_point(state: State, function: Function, arguments: Call) -> bool:
    """Whether a call is not worth following.

    A call that is handed nothing of torch is followed only as far as settings and glue usually go, unless 16 bits are
    at stake.
    """
    module, depth = function.scope.module, len(state.frame.call_context.calls)
    if state.is_local and state.is_infrastructure(module):
        return not any(map(as_tensor, (*arguments.args, *arguments.keywords.values())))
    is_far = depth >= _MAX_PLAIN_CALL_DEPTH and not module.mentions_torch
    if not is_far and (state.steps < state.step_budget or state.frame.caller is None):
        return False
    given = [*filter(None, [function.receiver]), *arguments.args, *arguments.keywords.values()]
    if any(map(_is_of_torch, given)) or any(type(value) is Section for value in given):
        return False
    source = module.source(function.node)
    if not is_far and "nn." in source:
        return False
    if _is_in_16_bits(state) and any(type(value) is Function and _is_of_torch(value.receiver) for value in given):
        return False  # it runs a module's method, as a checkpointing helper does
    if state.avoids_fp16_branches or state.call_counts[function.node, True]:
        return True
    if not is_far and _is_in_16_bits(state) and module.mentions_torch:
        return False
    if state.call_counts[function.node, False] >= _MAX_EXTRA_CALLS:
        return True
    if state.is_library:
        return is_far or state.is_local or not any(narrow_dtype(weights_of(model)) for model in _models_in(given[:1]))
    return not (_CHOOSES.search(source) or (not is_far and state.has_met_fp16 and _models_in(given[:1])))


def is_too_deep(state: State, function: Function) -> bool:
    """Whether a call is past the limit of depth, or is a recursion that would show nothing new.

    A wrapper class may be nested in itself, and a factory may build a model that calls it for its parts.
    """
    depth = repeats = 0
    is_direct = function.receiver is None
    frame: Frame | None = state.frame
    while frame:
        depth += 1
        if frame.function is not None and frame.function.node is function.node:
            repeats += _MAX_NESTINGS if is_direct else 1
        is_direct &= frame.function is None or frame.function.receiver is None
        frame = frame.caller
    local_depth = _MAX_DRAFT_CALL_DEPTH if state.is_draft else MAX_LOCAL_CALL_DEPTH
    return repeats >= _MAX_NESTINGS or depth > (local_depth if state.is_local else MAX_CALL_DEPTH)


def _is_of_torch(value: Value | None) -> bool:
    if type(value) is OneOf:
        return any(type(option) is Instance and option.is_module for option in value.options)
    return type(value) in (Tensor, DType) or (type(value) is Instance and value.is_module)


def _is_in_16_bits(state: State) -> bool:
    return bool(narrow_dtype(state.autocast) or (state.running and narrow_dtype(weights_of(state.running[-1][0]))))


def _models_in(values: list[Value]) -> list[Instance]:
    """Returns the models that these objects hold, as a trainer or a sampler does."""
    held = (part for value in values if type(value) is Instance for part in value.attributes.values())
    return [option for part in held for option in options(part) if type(option) is Instance and option.is_module]
