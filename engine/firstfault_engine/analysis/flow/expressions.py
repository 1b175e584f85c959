"""Evaluates expressions, and records what each one gave."""

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from firstfault_engine.analysis.flow.core.conditions import Condition, branch, comparison, condition, truth_of
from firstfault_engine.analysis.flow.core.halves import only_fp16
from firstfault_engine.analysis.flow.core.recording import Observation
from firstfault_engine.analysis.flow.core.state import Call, Exit, State
from firstfault_engine.analysis.flow.core.values import (
    INTEGERS,
    MASK,
    MAX_ITEMS,
    NONE,
    NUMBER,
    RANK,
    Class,
    Const,
    DictValue,
    DType,
    Function,
    Import,
    Instance,
    Library,
    ListValue,
    Method,
    OneOf,
    Scope,
    Section,
    Tensor,
    Unknown,
    Value,
    elements,
    join_all,
    options,
    rounds_over,
    seen_as_tensor,
)
from firstfault_engine.analysis.flow.names import look_up
from firstfault_engine.analysis.flow.stubs.configuration import configured
from firstfault_engine.analysis.flow.stubs.demands import note_unknown
from firstfault_engine.analysis.flow.stubs.dtypes import HALF_WORDS, names_precision
from firstfault_engine.analysis.flow.stubs.managers import Block
from firstfault_engine.analysis.flow.stubs.modules import parameter_of
from firstfault_engine.analysis.flow.stubs.operators import binary, subscript, unary
from firstfault_engine.analysis.precision import join_facts

_MAX_OBSERVATIONS = 16  # of one expression; beyond them, only another dtype is news
_NEVER_RECORDED = frozenset({Library, Method, Function})
_MAY_BE_OF_TORCH = frozenset({Tensor, Instance, DType, Class, OneOf, ListValue})
_new = tuple.__new__  # these are the hottest functions: a named tuple's own constructor would take much of their time
_PRECISION_KEYWORDS = ("fp16", "fp16_full_eval", "precision")


def evaluate(state: State, node: ast.expr) -> Value:
    if type(node) is ast.Constant:
        names_fp16 = type(node.value) is str and node.value in HALF_WORDS
        return _new(Const, (node.value, state.place(node) if names_fp16 else None))
    state.steps += 1  # the next call or assignment checks the budget
    if type(node) is ast.Name:
        scope = state.frame.scope
        value = scope.names.get(node.id)
        if value is None or type(value) is Import or type(value) is OneOf:
            value = look_up(state, scope, node.id)
    elif type(node) is ast.Attribute:
        value = state.attribute(evaluate(state, node.value), node.attr, node)
    else:
        handler = _HANDLERS.get(type(node))
        value = handler(state, node) if handler else NUMBER
    if type(value) not in _NEVER_RECORDED:
        record(state, node, value)
    return value


def record(state: State, node: ast.expr, value: Value) -> None:
    if state.audit:
        return
    frame = state.frame
    kind = type(value)
    if frame.observations is None:
        path = frame.scope.module.path
        frame.observations, frame.is_recorded = state.recording.observations[path], state.asked_file in (None, path)
    if not frame.is_recorded:
        state.effects += kind in _MAY_BE_OF_TORCH
        return
    known: tuple[Const, ...] = ()
    is_rank = False
    if type(value) is Tensor:
        state.effects += 1
        tensor = value
    elif kind in _NEVER_RECORDED or (value is NUMBER and not state.is_local):
        return
    elif type(value) is Const:
        tensor, known = INTEGERS, (value,)
    elif type(value) is OneOf:
        tensor, known, is_rank, is_of_torch = value.as_seen or _see_options(value)
        state.effects += is_of_torch
    elif type(value) is Instance:
        state.effects += 1
        tensor = parameter_of(value) if value.is_module else INTEGERS
    else:
        state.effects += kind is DType or kind is Class or (kind is ListValue and _is_global(state, node))
        tensor, is_rank = seen_as_tensor(value), value is RANK
    context = frame.call_context
    span: Any = node.lineno, node.col_offset, node.end_lineno, node.end_col_offset  # `span_of`, without the call
    if (earlier := frame.observations.get(span)) is None:
        frame.observations[span] = [_new(Observation, (tensor, known, context, is_rank))]
        return
    for old_tensor, old_known, old_context, was_rank in earlier:
        is_alike = old_tensor == tensor and old_known == known and was_rank == is_rank
        if is_alike and old_context.is_half == context.is_half and old_context.autocast == context.autocast:
            return  # only the way to it is new
    observation = _new(Observation, (tensor, known, context, is_rank))
    if len(earlier) < _MAX_OBSERVATIONS:
        earlier.append(observation)
    else:
        _fold_in(observation, earlier)


def _fold_in(new: Observation, earlier: list[Observation]) -> None:
    """Adds an observation to a full list: its facts go to one of the same dtype."""
    for index, old in enumerate(earlier):
        if old.tensor.dtype == new.tensor.dtype:
            if (facts := join_facts(old.tensor.facts, new.tensor.facts)) != old.tensor.facts:
                earlier[index] = old._replace(tensor=old.tensor._replace(facts=facts))
            return
    earlier.append(new)


def _is_global(state: State, node: ast.expr) -> bool:
    """Whether it may name a value from outside the function. A list is changed without `State.write`."""
    return type(node) is ast.Attribute or (type(node) is ast.Name and node.id not in state.frame.scope.names)


def _see_options(value: OneOf) -> tuple[Tensor, tuple[Const, ...], bool, bool]:
    """Returns its tensor and constants, whether it can be the rank, and whether it can be anything of torch."""
    known = tuple(option for option in value.options if type(option) is Const)
    kinds = set(map(type, value.options))
    seen = seen_as_tensor(value), known, RANK in value.options, not kinds.isdisjoint((Tensor, Instance, DType, Class))
    if ListValue not in kinds:
        value.as_seen = seen
    return seen


def _call(state: State, node: ast.Call) -> Value:
    if isinstance(node.func, ast.Attribute):
        callee = state.method(evaluate(state, node.func.value), node.func.attr, node.func)
        if type(callee) not in _NEVER_RECORDED:
            record(state, node.func, callee)
    else:
        callee = evaluate(state, node.func)
    positional = _spread(state, node.args)
    keywords: dict[str, Value] = {}
    is_open = not positional.exact
    for keyword in node.keywords:
        value = evaluate(state, keyword.value)
        if keyword.arg:
            if keyword.arg in _PRECISION_KEYWORDS and type(value) is Const and type(keyword.value) is ast.Constant:
                value = Const(value.value, state.place(keyword.value))
            keywords[keyword.arg] = value
        else:
            table = _as_table(state, value)
            keywords |= {key: item for key, item in table.entries.items() if type(key) is str}
            is_open |= not table.exact
            if state.audit and (unnamed := [item for key, item in table.entries.items() if type(key) is not str]):
                keywords["**"] = ListValue(unnamed, exact=False)
    return state.call(callee, _new(Call, (node, positional.items, keywords, is_open)))


def _as_table(state: State, value: Value) -> DictValue:
    if type(value) is Section:
        keys = state.workspace.configuration.keys_under(value.path, value.keys)
        return DictValue({key: state.attribute(value, key) for key in keys})
    given = (_as_table(state, option) if type(option) is Section else option for option in options(value))
    tables = [table for table in given if type(table) is DictValue]
    if len(tables) == 1:
        return tables[0]
    every = dict.fromkeys(key for table in tables for key in table.entries)
    entries = {key: join_all(table.entries[key] for table in tables if key in table.entries) for key in every}
    return DictValue(entries, len(tables) == len(options(value)) and all(table.exact for table in tables))


def _spread(state: State, nodes: Sequence[ast.expr]) -> ListValue:
    result = ListValue([])
    for node in nodes:
        if isinstance(node, ast.Starred):
            part = elements(evaluate(state, node.value))
            result.items += part.items[: max(0, MAX_ITEMS - len(result.items))]
            result.exact &= part.exact
        else:
            result.items.append(evaluate(state, node))
    return result


def _dict(state: State, node: ast.Dict) -> Value:
    table = DictValue({})
    for key_node, value_node in zip(node.keys, node.values, strict=True):
        value = evaluate(state, value_node)
        if key_node is None:
            part = _as_table(state, value)
            table.entries |= part.entries
            table.exact &= part.exact
        else:
            _put(table, evaluate(state, key_node), value)
    return table


def _put(table: DictValue, key: Value, value: Value) -> None:
    table.entries[key.value if type(key) is Const else Unknown()] = value
    table.exact &= type(key) is Const


def _comprehension(state: State, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Value:
    made = ListValue([])
    table = DictValue({})
    frame, outer = state.frame, state.frame.scope
    frame.scope = Scope(outer.module, outer)
    for _ in _rounds(state, node.generators, made):
        if isinstance(node, ast.DictComp):
            _put(table, evaluate(state, node.key), evaluate(state, node.value))
        else:
            made.items.append(evaluate(state, node.elt))
    frame.scope = outer
    table.exact &= made.exact
    return table if isinstance(node, ast.DictComp) else made


def _rounds(state: State, loops: Sequence[ast.comprehension], made: ListValue) -> Iterator[None]:
    """Yields with the targets assigned. `made` stays exact only if it is known which rounds there are."""
    if not loops:
        yield
        return
    source = elements(evaluate(state, loops[0].iter))
    made.exact &= source.exact and len(source.items) <= MAX_ITEMS
    for item in rounds_over(source)[:MAX_ITEMS]:
        state.assign(loops[0].target, item)
        truths = [condition(state, test).truth for test in loops[0].ifs]
        made.exact &= None not in truths
        if False not in truths:
            yield from _rounds(state, loops[1:], made)


def _lambda(state: State, node: ast.Lambda) -> Value:
    state.cycles.append(state.frame.scope.names)
    return Function(node, state.frame.scope)


def _choice(state: State, node: ast.IfExp) -> Value:
    results: list[Value] = []

    def take(arm: ast.expr) -> Exit:
        results.append(evaluate(state, arm))
        return None

    test = condition(state, node.test)
    if test.parts_bf16:
        with only_fp16(state, ()):
            return evaluate(state, node.body if test.truth else node.orelse)
    branch(state, test, lambda: take(node.body), lambda: take(node.orelse))
    return join_all(results)


def _and_or(state: State, node: ast.BoolOp) -> Value:
    stops_at = isinstance(node.op, ast.Or)
    results: list[Value] = []
    for part in node.values[:-1]:
        value = evaluate(state, part)
        truth = truth_of(state, value).truth
        if truth is stops_at:
            return join_all([*results, value])
        if truth is None:
            results.append(value if stops_at else Const(False))
    return join_all([*results, evaluate(state, node.values[-1])])


def _as_value(test: Condition) -> Value:
    if test.value is not None:
        return MASK
    return Unknown() if test.truth is None else Const(test.truth)


def _unary(state: State, node: ast.UnaryOp) -> Value:
    if isinstance(node.op, ast.Not):
        return _as_value(condition(state, node))
    return unary(state, node, evaluate(state, node.operand))


def _binary(state: State, node: ast.BinOp) -> Value:
    return binary(state, node.op, evaluate(state, node.left), evaluate(state, node.right), node)


def _subscript(state: State, node: ast.Subscript) -> Value:
    container = evaluate(state, node.value)
    if isinstance(node.slice, ast.Slice):
        bounds = (node.slice.lower, node.slice.upper, node.slice.step)
        return subscript(state, container, ListValue([evaluate(state, b) if b else NONE for b in bounds]), True)
    key = evaluate(state, node.slice)
    if type(key) is DType:
        note_unknown(state, "a look-up by dtype", Call(node, [key]))
    return subscript(state, container, key, False)


def _named(state: State, node: ast.NamedExpr) -> Value:
    value = evaluate(state, node.value)
    state.assign(node.target, value)
    return value


def _formatted(state: State, node: ast.JoinedStr) -> Value:
    """Evaluates an f-string. Only a text that may name a precision is worked out, such as `f"float{bits}"`."""
    holes = [part for part in node.values if isinstance(part, ast.FormattedValue)]
    for hole in holes if state.audit else ():
        evaluate(state, hole.value)
    if len(holes) != 1 or holes[0].format_spec:
        return NUMBER
    head, tail = (str(end.value) if type(end) is ast.Constant else "" for end in (node.values[0], node.values[-1]))
    if len(node.values) == 1:
        whole = options(configured(state, evaluate(state, holes[0].value)))
        return join_all(Const(str(text.value), text.place) if type(text) is Const else NUMBER for text in whole)
    if not any(word.startswith(head) and word.endswith(tail) for word in HALF_WORDS):
        return NUMBER
    parts = options(configured(state, evaluate(state, holes[0].value)))
    texts = (f"{head}{part.value}{tail}" if type(part) is Const else "" for part in parts)
    return join_all(Const(text, state.place(node)) if names_precision(text) else NUMBER for text in texts)


def _yield(state: State, node: ast.Yield | ast.YieldFrom) -> Value:
    value = evaluate(state, node.value) if node.value else NONE
    block = Block(state)
    if isinstance(node, ast.YieldFrom) and type(value) is ListValue and value.switches:
        block.enter(value)  # it pauses within the other generator
    state.frame.modes_at_yields += (state.modes,)
    block.leave()
    state.frame.yields += elements(value).items if isinstance(node, ast.YieldFrom) else [value]
    return Unknown()


_HANDLERS: dict[type, Callable[[State, Any], Value]] = {
    ast.Call: _call,
    ast.BinOp: _binary,
    ast.UnaryOp: _unary,
    ast.BoolOp: _and_or,
    ast.Compare: lambda state, node: _as_value(comparison(state, node)),
    ast.IfExp: _choice,
    ast.Subscript: _subscript,
    ast.Tuple: lambda state, node: _spread(state, node.elts),
    ast.List: lambda state, node: _spread(state, node.elts),
    ast.Set: lambda state, node: _spread(state, node.elts),
    ast.Dict: _dict,
    ast.ListComp: _comprehension,
    ast.SetComp: _comprehension,
    ast.GeneratorExp: _comprehension,
    ast.DictComp: _comprehension,
    ast.JoinedStr: _formatted,
    ast.Lambda: _lambda,
    ast.NamedExpr: _named,
    ast.Await: lambda state, node: evaluate(state, node.value),
    ast.Yield: _yield,
    ast.YieldFrom: _yield,
}
