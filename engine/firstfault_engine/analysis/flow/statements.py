"""Follows statements. A loop runs once for each item that is known to differ, and otherwise once or twice."""

import ast
from collections.abc import Callable, Sequence
from typing import Any

from firstfault_engine.analysis.flow import mutation
from firstfault_engine.analysis.flow.attributes import run_setter
from firstfault_engine.analysis.flow.core.conditions import Condition, branch, condition, equality
from firstfault_engine.analysis.flow.core.halves import only_fp16
from firstfault_engine.analysis.flow.core.state import NO_GRADIENTS, Call, Exit, State
from firstfault_engine.analysis.flow.core.values import (
    LAYERS,
    NONE,
    Class,
    Const,
    DictValue,
    Function,
    Import,
    Instance,
    ListValue,
    Plain,
    Tensor,
    Unknown,
    Value,
    as_tensor,
    elements,
    facts_of,
    join_all,
    options,
    rounds_over,
)
from firstfault_engine.analysis.flow.expressions import record
from firstfault_engine.analysis.flow.names import is_registration
from firstfault_engine.analysis.flow.stubs.casts import assign_data
from firstfault_engine.analysis.flow.stubs.configuration import ENVIRONMENT, set_environment_variable
from firstfault_engine.analysis.flow.stubs.demands import (
    Argument,
    checked_condition,
    note_numbers,
    note_operator,
    note_unknown,
)
from firstfault_engine.analysis.flow.stubs.managers import Block
from firstfault_engine.analysis.flow.stubs.meanings import seeded
from firstfault_engine.analysis.flow.stubs.operators import binary
from firstfault_engine.analysis.module import FunctionNode, imported_names, last_name


def execute(state: State, body: Sequence[ast.stmt]) -> Exit:
    for statement in body:
        handler = _HANDLERS.get(type(statement))
        if handler and (ending := handler(state, statement)):
            return ending
    return None


def assign(state: State, target: ast.expr, value: Value) -> None:
    if isinstance(target, ast.Name):
        state.spend()
        scope = state.frame.scope
        value = value if state.audit else seeded(target.id, value)
        is_global = (ast.Global, target.id) in scope.names
        state.write((state.globals[scope.module.path] if is_global else scope).names, target.id, value)
        record(state, target, value)
    elif isinstance(target, ast.Tuple | ast.List):
        for part, item in zip(target.elts, _unpacked(value, target.elts), strict=True):
            assign(state, part.value if isinstance(part, ast.Starred) else part, item)
    elif isinstance(target, ast.Attribute):
        for owner in options(state.evaluate(target.value)):
            if isinstance(owner, Instance | Unknown | Class):
                old = owner.attributes.get(target.attr)
                is_buffer = type(old) is Tensor and old.stored  # it stays one, whatever tensor it is given
                new = value._replace(stored=True) if is_buffer and type(value) is Tensor else value
                state.write(owner.attributes, target.attr, new)
                if type(owner) is Instance:
                    run_setter(state, owner, target.attr, value)
            elif type(owner) is Tensor and target.attr == "data":
                assign_data(state, owner, value, target)
                mutation.overwrite(state, target, facts_of(value))
            elif type(owner) is Tensor and target.attr == "grad":
                note_operator(state, "index_put", [Argument(owner), Argument(value)], target, is_in_place=True)
    elif isinstance(target, ast.Subscript):
        container, key = state.evaluate(target.value), state.evaluate(target.slice)
        if state.audit:
            _note_stored(state, target, container, key, value)
        _assign_item(state, container, key, value)
        if type(container) is Tensor:
            mutation.overwrite(state, target, facts_of(value))
            mutation.upcast_item(state, target, container)


def _note_stored(state: State, target: ast.Subscript, container: Value, key: Value, value: Value) -> None:
    """Numbers and slices copy into a tensor, which converts. Any other index wants the tensor's own dtype."""
    note_numbers(
        state, "an assignment", Argument(container) if type(container) is Tensor else Argument(NONE), [value], target
    )
    parts = key.items if type(key) is ListValue and isinstance(target.slice, ast.Tuple) else [key]
    if all(type(option) in (Const, Plain) for part in parts for option in options(part)):
        return
    if any(type(option) is Tensor for option in options(container)) or (type(container) is Unknown and as_tensor(key)):
        parent = state.frame.scope.module.parent(target)
        written = parent.value if isinstance(parent, ast.Assign) and parent.targets == [target] else None
        given = [Argument(container, target.value), Argument(value, written)]
        note_operator(state, "index_put", given, target, is_in_place=True)
    elif type(container) is Unknown:
        note_unknown(state, last_name(target.value), Call(target, [value]))


def _unpacked(value: Value, targets: Sequence[ast.expr]) -> list[Value]:
    star = next((index for index, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
    each = []
    for option in options(value):
        known = elements(option)
        items = known.items
        if known.exact and star is not None and len(items) >= len(targets) - 1:
            rest = len(items) - (len(targets) - star - 1)
            each.append([*items[:star], ListValue(items[star:rest]), *items[rest:]])
        elif len(items) == len(targets) and star is None:
            each.append(items)
        elif not known.exact and option != NONE:
            item = join_all(items)
            each.append([Unknown("", {}, item.is_installed) if type(item) is Unknown else item for _ in targets])
    return [join_all(items[index] for items in each) for index in range(len(targets))]


def _assign_item(state: State, container: Value, key: Value, value: Value) -> None:
    if type(container) is Instance:
        container = container.attributes.get(LAYERS, container)
    if type(container) is DictValue:
        state.write(container.entries, key.value if type(key) is Const else key, value)
        container.exact &= type(key) is Const
    elif type(container) is Unknown and type(key) is Const:
        state.write(container.attributes, key.value, value)
    elif container == ENVIRONMENT:
        set_environment_variable(state, key, value)
    elif type(container) is ListValue:
        if container.exact and type(key) is Const and key.value in range(len(container.items)):
            container.items[int(key.value)] = value
        else:
            container.items, container.exact = [*container.items, value], False


def _expression(state: State, node: ast.Expr) -> None:
    mutation.after_call(state, node.value, state.evaluate(node.value))


def _assignment(state: State, node: ast.Assign | ast.AnnAssign) -> None:
    if node.value is not None:
        value = state.evaluate(node.value)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            assign(state, target, value)


def _augmented_assignment(state: State, node: ast.AugAssign) -> None:
    old = state.evaluate(node.target)
    new = binary(state, node.op, old, state.evaluate(node.value), node.target, is_in_place=True)
    if isinstance(node.target, ast.Subscript):
        mutation.overwrite(state, node.target, facts_of(new))
    else:
        assign(state, node.target, new)


def _return(state: State, node: ast.Return) -> Exit:
    state.frame.results.append(state.evaluate(node.value) if node.value else NONE)
    return "return"


def _if(state: State, node: ast.If) -> Exit:
    arms = ((True, node.body), (False, node.orelse)) if state.audit else ()
    stops_if = [truth for truth, arm in arms if arm and _stops(arm[-1])]
    test = checked_condition(state, node.test, stops_if) if stops_if else condition(state, node.test)
    if test.truth and node.orelse and not state.audit and _sets_up_once(node):
        ending = execute(state, node.body)
        return ending or branch(state, Condition(None), lambda: execute(state, node.orelse), lambda: None)
    if test.parts_bf16:
        with only_fp16(state, node.orelse if test.truth else node.body):
            return execute(state, node.body if test.truth else node.orelse)
    return branch(state, test, lambda: execute(state, node.body), lambda: execute(state, node.orelse))


def _sets_up_once(node: ast.If) -> bool:
    """Whether it is `if self.x is None: self.x = ...`, whose `else` runs from the second call on."""
    match node.test:
        case ast.Compare(left=ast.Attribute(attr=name), ops=[ast.Is()], comparators=[ast.Constant(value=None)]):
            targets = (target for each in node.body if isinstance(each, ast.Assign) for target in each.targets)
            return any(isinstance(target, ast.Attribute) and target.attr == name for target in targets)
    return False


def _stops(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Raise) or (
        isinstance(statement, ast.Expr) and last_name(statement.value) == "exit"
    )


def _match(state: State, node: ast.Match) -> Exit:
    return _cases(state, state.evaluate(node.subject), node.cases)


def _cases(state: State, subject: Value, cases: Sequence[ast.match_case]) -> Exit:
    if not cases:
        return None
    case, test = cases[0], Condition(None)
    if isinstance(case.pattern, ast.MatchValue) and not case.guard:
        test = equality(state, subject, state.evaluate(case.pattern.value))
    elif isinstance(case.pattern, ast.MatchAs) and not case.pattern.pattern and not case.guard:
        test = Condition(True)
    return branch(state, test, lambda: execute(state, case.body), lambda: _cases(state, subject, cases[1:]))


def _for(state: State, node: ast.For | ast.AsyncFor) -> Exit:
    known = elements(state.evaluate(node.iter))
    before = _dtypes(state)
    if known.exact and len(known.items) > 1 and not state.audit and _are_rounds_alike(node, known.items):
        known = ListValue(known.items[:1], exact=False)
    if not known.exact:
        mutation.widen(state, node)
    for _ in range(2):
        for item in rounds_over(known):
            assign(state, node.target, item)
            if (ending := _iterate(state, node.body)) and known.exact:
                return ending
        if known.exact or not _needs_another_round(state, before):
            break
    return execute(state, node.orelse)


def _are_rounds_alike(loop: ast.For | ast.AsyncFor, items: list[Value]) -> bool:
    """Whether the items are equal, or only count the rounds."""
    if isinstance(loop.target, ast.Name) and loop.target.id == "_":
        names = (node for statement in loop.body for node in ast.walk(statement) if type(node) is ast.Name)
        return not any(name.id == "_" and type(name.ctx) is ast.Load for name in names)
    return all(type(item) is Plain and item == items[0] for item in items)


def _dtypes(state: State) -> dict[str, str | None]:
    """Returns the dtypes of the variables that hold a tensor. An audit also counts those that may come to hold one."""
    names = state.frame.scope.names
    if state.audit:
        return {name: tensor.dtype if (tensor := as_tensor(value)) else None for name, value in names.items()}
    return {name: value.dtype for name, value in names.items() if type(value) is Tensor}


def _needs_another_round(state: State, before: dict[str, str | None]) -> bool:
    """Whether a round made fp16 of something that the loop started with; in an audit, any other dtype."""
    changed = [dtype for name, dtype in _dtypes(state).items() if before.get(name, dtype) != dtype]
    return bool(changed) if state.audit else "fp16" in changed


def _while(state: State, node: ast.While) -> None:
    if condition(state, node.test).truth is not False:
        before = _dtypes(state) if state.audit else {}
        mutation.widen(state, node)
        _iterate(state, node.body)
        if before and _needs_another_round(state, before):
            _iterate(state, node.body)


def _iterate(state: State, body: Sequence[ast.stmt]) -> Exit:
    frame = state.frame
    first = len(frame.early_exits)
    ending = execute(state, body)
    if jumps := [changes for how, changes in frame.early_exits[first:] if how == "loop"]:
        frame.early_exits[first:] = [early for early in frame.early_exits[first:] if early[0] != "loop"]
        state.merge([{}, *jumps])
        return None
    return None if ending == "loop" else ending


def _with(state: State, node: ast.With | ast.AsyncWith) -> Exit:
    block = Block(state)
    for item in node.items:
        given = block.enter(state.evaluate(item.context_expr))
        state.records_gradients &= last_name(item.context_expr) not in NO_GRADIENTS
        if item.optional_vars:
            assign(state, item.optional_vars, given)
    ending = execute(state, node.body)
    block.leave()
    return ending


def _delete(state: State, node: ast.Delete) -> None:
    for target in node.targets:
        if isinstance(target, ast.Subscript) and last_name(target.value) == "environ":
            set_environment_variable(state, state.evaluate(target.slice), NONE)


def _assert(state: State, node: ast.Assert) -> None:
    """Follows an `assert`.

    Outside an audit, only a comparison with a text is followed, as where a precision is refused.
    """
    if state.audit:
        checked_condition(state, node.test, [False])
    match node.test:
        case ast.Compare(comparators=[ast.Constant(value=str())]):
            for lesson in condition(state, node.test).if_true:
                state.write(*lesson)


def _try(state: State, node: ast.Try) -> Exit:
    # A handler is followed for what happens in it, but what comes after goes on from the body.
    for handler in node.handlers:
        state.attempt(lambda: execute(state, handler.body))  # noqa: B023 (called at once)
    ending = execute(state, node.body) or execute(state, node.orelse)
    return execute(state, node.finalbody) or (None if ending == "raise" and node.handlers else ending)


def _import(state: State, node: ast.Import | ast.ImportFrom) -> None:
    scope = state.frame.scope
    for name, target in imported_names(node):
        state.write(scope.names, name, Import(scope.module.path, target))


def _global(state: State, node: ast.Global) -> None:
    state.frame.scope.names |= {(ast.Global, name): NONE for name in node.names}


def _definition(state: State, node: FunctionNode | ast.ClassDef) -> None:
    scope = state.frame.scope
    defined = Class(node, scope) if isinstance(node, ast.ClassDef) else Function(node, scope)
    state.write(scope.names, node.name, defined)
    state.cycles.append(scope.names)
    for decorator in node.decorator_list:
        if is_registration(decorator) and not state.is_local:
            state.call(state.evaluate(decorator), Call(decorator, [defined]))


_HANDLERS: dict[type, Callable[[State, Any], Exit]] = {
    ast.Expr: _expression,
    ast.Assign: _assignment,
    ast.AnnAssign: _assignment,
    ast.AugAssign: _augmented_assignment,
    ast.Return: _return,
    ast.Raise: lambda state, node: "raise",
    ast.Break: lambda state, node: "loop",
    ast.Continue: lambda state, node: "loop",
    ast.If: _if,
    ast.Match: _match,
    ast.For: _for,
    ast.AsyncFor: _for,
    ast.While: _while,
    ast.With: _with,
    ast.AsyncWith: _with,
    ast.Try: _try,
    ast.Assert: _assert,
    ast.Delete: _delete,
    ast.Global: _global,
    ast.Import: _import,
    ast.ImportFrom: _import,
    ast.FunctionDef: _definition,
    ast.AsyncFunctionDef: _definition,
    ast.ClassDef: _definition,
}
