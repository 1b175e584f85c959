"""Spares a long run from following a costly call again with the same set-up, as in a search over learning rates.

The set-up is what can change a precision or choose a model: autocast, and the arguments' constants, dtypes, ranges,
classes, functions, and modules with their parts and switches. Of the settings in an argument, only texts and those with
a precision's name count.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from firstfault_engine.analysis.flow.core.state import Call, Repeat, State
from firstfault_engine.analysis.flow.core.values import (
    Class,
    Const,
    DictValue,
    DType,
    Function,
    Instance,
    Library,
    ListValue,
    Section,
    Tensor,
    Unknown,
    Value,
    facts_of,
    options,
    weights_of,
)
from firstfault_engine.analysis.flow.stubs.unseen import narrow_dtype

NAMES_A_PRECISION = re.compile(r"(?i)half|16|(?<![a-z])amp|precision|dtype|mixed|autocast")

_COSTLY_STEPS = 100
_DEPTH = 2  # to which containers and plain objects are looked into


def unless_repeated(state: State, function: Function, arguments: Call, follow: Callable[[], Value]) -> Value:
    """Returns `follow()`, or what it gave before."""
    if state.audit or state.is_local:
        return follow()
    key = function.node, function.scope, function.receiver if type(function.receiver) is Instance else None
    earlier = state.repeats.get(key) if state.steps > state.step_budget else None
    if earlier and earlier.mentions == _mentions(state) and earlier.set_up >= _set_up(state, function, arguments):
        return earlier.result
    start, instances, halved = state.steps, len(state.instances), len(state.halved)
    result = follow()
    if state.steps - start >= _COSTLY_STEPS and not _holds_new_object(result, instances):
        has_cast = any(old.number < instances and narrow_dtype(weights_of(old)) for old in state.halved[halved:])
        if not has_cast:  # else the next call finds another set-up than this one did
            state.repeats[key] = Repeat(_set_up(state, function, arguments), _mentions(state), result)
    return result


def _mentions(state: State) -> int:
    """Returns a count that grows when 16 bits come in anywhere, which may be where a call reads them from."""
    return state.fp16_mentions + state.bf16_mentions


def _set_up(state: State, function: Function, arguments: Call) -> set[object]:
    names = (parameter.arg for parameter in function.node.args.args[function.receiver is not None :])
    named = [*zip(names, arguments.args, strict=False), *arguments.keywords.items()]
    named += [("", value) for value in (function.receiver, *arguments.args) if value is not None]
    return {state.modes[:3], *_parts_of(state, named, _DEPTH)}


def _parts_of(state: State, named: Iterable[tuple[object, Value]], depth: int) -> Iterator[object]:
    for name, value in named:
        is_precision = type(name) is str and _names_a_precision(name)
        if is_precision:
            yield name, type(value), state.flags.get((value, None))
        for option in options(value):
            if type(option) is Const and (is_precision or depth == _DEPTH or type(option.value) is str):
                yield name, option.value
            elif type(option) is Tensor or type(option) is DType:
                facts = facts_of(option)
                yield name, option.dtype, option.origin is None, facts.range, facts.meaning
            elif type(option) is Instance and option.is_module:
                yield name, option, weights_of(option).dtype
                yield from ((name, *each) for each in option.attributes.items() if _is_part_or_switch(each[1]))
            elif type(option) is Function:
                yield name, option.node, option.scope
                yield from _parts_of(state, [(name, option.receiver)] if option.receiver else (), depth)
            elif type(option) is Class:
                yield name, option.node
            elif type(option) is Library or type(option) is Section:
                yield name, option
            elif depth:
                yield name, getattr(option, "kind", None)
                yield from _parts_of(state, _contents(option), depth - 1)


@lru_cache(maxsize=4096)
def _names_a_precision(name: str) -> bool:
    return NAMES_A_PRECISION.search(name) is not None


def _is_part_or_switch(value: Value) -> bool:
    return (type(value) is Instance and value.is_module) or (type(value) is Const and type(value.value) in (bool, str))


def _contents(value: Value) -> Iterable[tuple[object, Value]]:
    if type(value) is ListValue:
        return enumerate(value.items)
    if type(value) is DictValue:
        return value.entries.items()
    return value.attributes.items() if isinstance(value, Instance | Unknown) else ()


def _holds_new_object(value: Value, first: int, depth: int = _DEPTH) -> bool:
    """Whether it holds an object that the call made, which a second call would make anew."""
    for option in options(value):
        if type(option) is Function or (type(option) is Instance and option.number >= first):
            return True
        if depth and any(_holds_new_object(part, first, depth - 1) for _, part in _contents(option)):
            return True
    return False
