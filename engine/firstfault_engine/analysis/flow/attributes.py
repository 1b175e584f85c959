"""Looks up attributes, with inheritance."""

import ast
import re
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from firstfault_engine.analysis.flow.core.state import Call, Frame, State
from firstfault_engine.analysis.flow.core.values import (
    ANY_DTYPE,
    NONE,
    NUMBER,
    WEIGHTS,
    Class,
    Const,
    DictValue,
    DType,
    Function,
    Instance,
    Library,
    ListValue,
    Method,
    OneOf,
    Package,
    Plain,
    Scope,
    Section,
    Super,
    Tensor,
    Unknown,
    Value,
    join_all,
    options,
)
from firstfault_engine.analysis.flow.names import package_attribute
from firstfault_engine.analysis.flow.stubs.configuration import holds_settings, section_item
from firstfault_engine.analysis.flow.stubs.demands import note_read
from firstfault_engine.analysis.flow.stubs.dtypes import library_value
from firstfault_engine.analysis.flow.stubs.modules import module_attribute
from firstfault_engine.analysis.flow.stubs.tensors import tensor_attribute
from firstfault_engine.analysis.flow.stubs.unseen import part_of
from firstfault_engine.analysis.module import FunctionNode, last_name

_members_by_class: WeakKeyDictionary[ast.ClassDef, dict[str, list[ast.stmt]]] = WeakKeyDictionary()
_NO_SUBMODULE = re.compile("config|tokenizer|processor|scheduler")
_TABLE_METHODS = frozenset({"get", "pop", "items", "keys", "values", "update", "copy", "setdefault", "to"})


def attribute(state: State, value: Value, name: str, node: ast.expr | None = None) -> Value:
    """Returns the attribute as a value. `method` gives it where it is about to be called."""
    if state.audit:
        note_read(state, value, name)
    if type(value) is Instance:
        known = _own(state, value, name) or part_of(state, value, name)
        return known or _as_part(state, module_attribute(value, name), value)
    if type(value) is Library:
        return library_value(state, f"{value.name}.{name}", node)
    if type(value) is Tensor:
        return tensor_attribute(state, value, name)
    if type(value) is Unknown:
        if name not in value.attributes:
            value.attributes[name] = _unknown_attribute(value, name)
        return _as_part(state, value.attributes[name], state.audit.owners.get(value) if state.audit else None)
    if type(value) is OneOf:
        return join_all(attribute(state, option, name, node) for option in value.options if option != NONE)
    if name == "__name__" and isinstance(value, Class | Function):
        return Const(getattr(value.node, "name", "<lambda>"))
    if type(value) is Package:
        return value if name == "__dict__" else package_attribute(state, value, name)  # it is looked into alike
    if type(value) is Class:
        return _inherited(state, lineage(state, value), name, value) or Method(value, name)
    if type(value) is Super:
        return _after(state, value, name) or Method(value, name)
    if type(value) is Section:
        return section_item(state, value, name)
    if type(value) is DictValue:
        return value.entries.get(name) or Unknown(name)
    if type(value) is ListValue:  # a named tuple, such as the result of `topk`
        return value.items[0] if name == "values" and value.items else Unknown(name)
    if name == "value" and type(value) in (Const, DType):  # of an enum's member
        return value
    if type(value) is Const and name == "type":  # of a device
        return Const(str(value.value).partition(":")[0])
    return value if type(value) is Plain else Unknown(name)


def _as_part(state: State, value: Value, owner: Instance | None) -> Value:
    """Returns an unknown attribute of a library's model. It may be a submodule, saved in the model's dtype."""
    if state.audit and type(value) is Unknown and owner and owner.is_module and not _NO_SUBMODULE.search(value.name):
        state.audit.owners[value] = owner
    return value


def method(state: State, value: Value, name: str, node: ast.expr | None = None) -> Value:
    if state.audit:
        note_read(state, value, name)
    if type(value) is Instance:
        return _own(state, value, name) or Method(value, name)
    if type(value) is OneOf:
        return join_all(method(state, option, name, node) for option in value.options if option != NONE)
    if type(value) is Unknown and type(value.attributes.get(name, value)) is not Unknown and name != "dtype":
        return value.attributes[name]
    if type(value) is DictValue and name not in _TABLE_METHODS and name in value.entries:
        return value.entries[name]
    if type(value) in (Library, Package, Class, Super):
        return attribute(state, value, name, node)
    return Method(value, name)


def run_setter(state: State, instance: Instance, name: str, value: Value) -> None:
    """Runs the setter of a property that the instance's own class defines, if there is one."""
    kind = instance.kind
    for member in _members(kind.node).get(name, ())[1:] if kind else ():
        if kind and isinstance(member, FunctionNode) and "setter" in map(last_name, member.decorator_list):
            state.call(Function(member, kind.scope, kind, instance), Call(None, [value]))


def plain_method(state: State, kind: Class, name: str) -> Function | None:
    """Returns a class's own or inherited method, unless it is a property, whose result is what gets called."""
    member = _inherited(state, lineage(state, kind), name, kind)
    decorators = getattr(member.node, "decorator_list", ()) if type(member) is Function else ()
    return member if type(member) is Function and not any("property" in last_name(d) for d in decorators) else None


def lineage(state: State, kind: Class) -> list[Class | Library]:
    """Returns a class and its bases, each shared base after all that derive from it."""
    if kind.lineage is None:
        kind.lineage = [kind]
        found: list[Class | Library] = [kind]
        for node in kind.node.bases:
            for base in options(evaluate_in(state, kind.scope, node)):
                if type(base) is Class:
                    found += lineage(state, base)
                elif type(base) is Library:
                    found.append(base)
        kind.lineage = list(dict.fromkeys(reversed(found)))[::-1]
        state.cycles += kind.lineage, kind.attributes
    return kind.lineage


def evaluate_in(state: State, scope: Scope, node: ast.expr) -> Value:
    """Evaluates a part of a definition, such as a default or a base class, where it was written."""
    frame = state.frame
    state.frame = Frame(scope, frame.call_context, caller=frame)
    value = state.evaluate(node)
    state.frame = frame
    return value


def _own(state: State, instance: Instance, name: str) -> Value | None:
    if name in instance.attributes:
        return instance.attributes[name]
    return instance.kind and _inherited(state, lineage(state, instance.kind), name, instance)


def _after(state: State, view: Super, name: str) -> Value | None:
    kind = view.receiver.kind if type(view.receiver) is Instance else view.receiver
    kind = kind if type(kind) is Class else view.after
    order = lineage(state, kind) if kind else []
    rest = order[order.index(view.after) + 1 :] if view.after and view.after in order else []
    return _inherited(state, rest, name, view.receiver)


def _inherited(state: State, order: Sequence[Class | Library], name: str, receiver: Value) -> Value | None:
    for kind in order:
        if type(kind) is Class and (member := _member(state, kind, name)):
            return bound(state, member, receiver) if type(member) is Function else member
    return None


def _member(state: State, kind: Class, name: str) -> Value | None:
    if name in kind.attributes:
        return kind.attributes[name]
    for statement in _members(kind.node).get(name, ()):
        if isinstance(statement, FunctionNode):
            if not {"setter", "overload"} & {last_name(decorator) for decorator in statement.decorator_list}:
                kind.attributes[name] = Function(statement, kind.scope, kind)
        elif isinstance(statement, ast.ClassDef):
            kind.attributes[name] = Class(statement, kind.scope)
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            kind.attributes[name] = Unknown(name)  # in case it refers to itself
            kind.attributes[name] = _class_value(state, kind, statement.value)
    return kind.attributes.get(name)


def _members(node: ast.ClassDef) -> dict[str, list[ast.stmt]]:
    if node not in _members_by_class:
        members = _members_by_class[node] = {}
        for statement in node.body:
            targets = getattr(statement, "targets", None) or [getattr(statement, "target", statement)]
            for target in targets:
                members.setdefault(getattr(target, "id", None) or getattr(target, "name", ""), []).append(statement)
    return _members_by_class[node]


def _class_value(state: State, kind: Class, node: ast.expr) -> Value:
    sibling = _member(state, kind, node.id) if isinstance(node, ast.Name) else None  # as in `__call__ = forward`
    return sibling if type(sibling) is Function else evaluate_in(state, kind.scope, node)


def bound(state: State, function: Function, receiver: Value) -> Value:
    decorators = {last_name(decorator) for decorator in getattr(function.node, "decorator_list", ())}
    if "classmethod" in decorators:
        return replace(function, receiver=receiver.kind if type(receiver) is Instance else receiver)
    if "staticmethod" in decorators or type(receiver) is Class:
        return function
    function = Function(function.node, function.scope, function.owner, receiver)
    return state.call(function, Call(None)) if decorators & {"property", "cached_property"} else function


def _unknown_attribute(owner: Unknown, name: str) -> Value:
    if name == "dtype" and not holds_settings(owner):
        return owner.attributes.get(WEIGHTS, ANY_DTYPE)
    return NUMBER if name in ("shape", "ndim") else Unknown(f"{owner.name}.{name}", {}, owner.is_installed)
