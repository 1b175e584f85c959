"""Keeps the facts of a variable true when its tensor changes in place, or again and again in a loop."""

import ast
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from firstfault_engine.analysis import ranges
from firstfault_engine.analysis.flow.core.state import State, Store
from firstfault_engine.analysis.flow.core.values import Instance, Tensor, Value, facts_of
from firstfault_engine.analysis.flow.stubs.arithmetic import in_dtype
from firstfault_engine.analysis.flow.stubs.safeguards import filled_guard
from firstfault_engine.analysis.module import last_name, statements
from firstfault_engine.analysis.precision import Facts

_changed_by_loop: WeakKeyDictionary[ast.stmt, frozenset[str]] = WeakKeyDictionary()


def after_call(state: State, call: ast.expr, result: Value) -> None:
    """Follows a statement such as `x.mul_(2).add_(y)`, `nn.init.normal_(x)` or `torch.add(x, y, out=x)`."""
    if (target := _written_by(call)) is not None:
        is_method = isinstance(call, ast.Call) and target not in call.args
        overwrite(state, target, facts_of(result) if is_method else Facts())
    for keyword in call.keywords if isinstance(call, ast.Call) else ():
        if keyword.arg == "out":
            overwrite(state, keyword.value, facts_of(result))


def overwrite(state: State, target: ast.expr, new: Facts) -> None:
    """Gives these facts to the tensor that `target` names, or to a part of it."""
    root = _root(target)
    store: Store = state.frame.scope.names
    if isinstance(root, ast.Attribute) and isinstance(root.value, ast.Name):
        owner = store.get(root.value.id)
        store, name = owner.attributes if type(owner) is Instance else {}, root.attr
    else:
        name = root.id if isinstance(root, ast.Name) else ""
    if type(old := store.get(name)) is Tensor and not state.audit and not old.learned:
        if root is not target:
            bounds = ranges.hull(old.facts.range, new.range)
            meaning, kept, written = old.facts.meaning or new.meaning, old.facts, new
            new = Facts(bounds, meaning=meaning, rounded=kept.rounded, step=kept.step, gain=kept.gain)
            if guard := filled_guard(state, target, written):
                new = in_dtype(new._replace(guard=guard), old)
        state.write(store, name, old._replace(facts=new._replace(axes=old.facts.axes)))


def upcast_item(state: State, target: ast.Subscript, container: Tensor) -> None:
    """Follows `outputs[key] = outputs[key].float()`, where a model's result was taken for one tensor in 16 bits."""
    root, statement = _root(target), state.frame.scope.module.parent(target)
    is_upcast = isinstance(statement, ast.Assign) and last_name(statement.value) == "float"
    if is_upcast and container.guessed and isinstance(root, ast.Name) and not state.audit:
        state.write(state.frame.scope.names, root.id, container._replace(dtype="unknown", origin=None))


def widen(state: State, loop: ast.For | ast.AsyncFor | ast.While) -> None:
    """Forgets the bounds of what a loop changes, since it is followed for fewer rounds than it runs."""
    names = state.frame.scope.names
    bounded = [name for name, value in names.items() if type(value) is Tensor and value.facts.range != ranges.ANY]
    if bounded and loop not in _changed_by_loop:
        roots = (_root(target) for statement in statements(loop.body) for target in _targets(statement))
        _changed_by_loop[loop] = frozenset(root.id for root in roots if isinstance(root, ast.Name))
    for name in bounded:
        if name in _changed_by_loop[loop] and type(old := names[name]) is Tensor:
            state.write(names, name, old._replace(facts=old.facts._replace(range=ranges.ANY)))


def _targets(statement: ast.AST) -> Iterator[ast.expr]:
    if isinstance(statement, ast.Assign):
        for target in statement.targets:
            yield from target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
    elif isinstance(statement, ast.AugAssign | ast.AnnAssign):
        yield statement.target
    elif isinstance(statement, ast.Expr) and (written := _written_by(statement.value)):
        yield written


def _written_by(node: ast.expr) -> ast.expr | None:
    written = None
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr.endswith("_"):
        owner = node.func.value
        is_function = getattr(owner, "attr", getattr(owner, "id", "")) in ("init", "torch", "F")
        written = node = node.args[0] if is_function and node.args else owner
    return written


def _root(node: ast.expr) -> ast.expr:
    while isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr == "data"):
        node = node.value
    return node
