"""Spares the interpreter from following, over and over, a helper that downloads, logs or checks a path.

A call is glue if it is given only texts, numbers and unknown values, meets no tensor or object, and changes nothing but
its own variables. Once the same call has been glue twice, its result is used again, until a
constant or dtype is stored anywhere that it could read.
"""

from collections.abc import Callable

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import Const, Function, OneOf, Plain, Unknown, Value

_TIMES_FOLLOWED = 2


def unless_glue(state: State, function: Function, arguments: Call, follow: Callable[[], Value]) -> Value:
    """Returns `follow()`, or what it gave before."""
    if state.audit or function.receiver is not None or function.scope.outer:
        return follow()
    given = tuple(map(_likeness, (*arguments.args, *arguments.keywords.values())))
    if None in given or function.scope.module.path == state.entry_path:  # whose globals change as it runs
        return follow()
    key = function.node, given, *arguments.keywords, arguments.is_open, state.autocast, state.settings_version
    times, steps, result = state.glue.get(key, (0, 0, Unknown()))
    if times >= _TIMES_FOLLOWED:
        state.spend(steps)  # the budget is to reach as far as if it had been followed
        return _fresh(result)
    start, before = state.steps, _traces(state)
    result = follow()
    if _traces(state) == before and _likeness(result) is not None:
        state.glue[key] = times + 1, state.steps - start, result
    return result


def _traces(state: State) -> tuple[object, ...]:
    return state.effects, state.fp16_mentions, len(state.instances), state.modes


def _likeness(value: Value) -> object:
    """Returns what plain values that act alike have in common. None for any other value."""
    if type(value) is Const:
        return type(value.value), value
    if type(value) is Unknown:
        is_bare = all(type(part) is Unknown for part in value.attributes.values())
        return (value.name, value.is_installed, value.facts) if is_bare else None
    if type(value) is OneOf:
        parts = tuple(map(_likeness, value.options))
        return None if None in parts else parts
    return value if type(value) is Plain else None


def _fresh(value: Value) -> Value:
    """Returns an equal value that is another object, since a condition on one must teach nothing of the other."""
    if type(value) is Unknown:
        return Unknown(value.name, {}, value.is_installed, value.facts)
    return OneOf(tuple(map(_fresh, value.options))) if type(value) is OneOf else value
