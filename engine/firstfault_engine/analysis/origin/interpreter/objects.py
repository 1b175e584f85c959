"""Calls, attributes, items and iteration: by the user's own definitions, or else by the library's stubs."""

import ast
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from firstfault_engine.analysis.origin.core.joining import join
from firstfault_engine.analysis.origin.core.machine import Frame, Machine
from firstfault_engine.analysis.origin.core.values import (
    CONSTANTS,
    Class,
    Function,
    Items,
    Name,
    Object,
    Scope,
    Table,
    Tensor,
    Unknown,
    Value,
)
from firstfault_engine.analysis.origin.library import dispatch
from firstfault_engine.analysis.origin.library.operators import binary

MAX_CALL_DEPTH = 24
MAX_RECURSION = 6


class Objects(Machine):
    @abstractmethod
    def run_body(self, function: Function) -> Value: ...

    @abstractmethod
    def submodule(self, package: Scope, name: str) -> Value | None: ...

    def call(self, callee: Value, arguments: Sequence[Value] = (), keywords: Table | None = None) -> Value:
        keywords, data = keywords or Table(), callee.data
        self.spend()
        self.uses(callee, "call", False if isinstance(data, (*CONSTANTS, Items, Table, Tensor, Scope)) else None)
        if self.is_at_crash:
            for name, key in keywords.keys.items():
                self.need("keyword", None, keyword=key, value=keywords.values[name], callee=callee)
        if isinstance(data, Function):
            return self._enter(callee, [*data.bound, *arguments], keywords)
        if isinstance(data, Class):
            return self._instantiate(callee, arguments, keywords)
        if own := self.method(callee, "__call__"):
            return self.call(own, arguments, keywords)
        return dispatch.call(self, callee, arguments, keywords)

    def method(self, owner: Value, name: str) -> Value | None:
        cls = owner.data.cls if isinstance(owner.data, Object) else None
        found = cls and self._inherited(list(cls.lineage()), name, owner)
        return found if found and isinstance(found.data, Function) else None

    def attribute(self, owner: Value, name: str) -> Value:
        data = owner.data
        found = None
        if isinstance(data, Scope):
            found = data.names.get(name) or self.submodule(data, name)
        elif isinstance(data, Class):
            found = self.new(data.name) if name == "__name__" else self._inherited(list(data.lineage()), name, owner)
        elif isinstance(data, Object) and data.type == "super":
            found = self._inherited(data.state["lineage"], name, data.state["self"])
            return found or self.new(Name(name, data.state["self"]))
        elif isinstance(data, Object):
            lineage = list(data.cls.lineage()) if data.cls else []
            found = data.attributes.get(name) or self._inherited(lineage, name, owner)
        if found and isinstance(found.data, Function) and found.data.kind == "property":
            return self.call(found)
        if found and owner.other:
            self.uses(owner.other, "attribute", None, name)
        return found or dispatch.attribute(self, owner, name)

    def item(self, owner: Value, key: Value) -> Value:
        own = self.method(owner, "__getitem__")
        return self.call(own, [key]) if own else dispatch.item(self, owner, key)

    def iterate(self, value: Value) -> Items:
        if (own := self.method(value, "__iter__")) and (result := self.call(own)).data is not value.data:
            return self.iterate(result)
        if self.method(value, "__getitem__"):
            count = self.length(value).number
            keys = Items("range", [self.unknown("int")], None) if count is None else self.counting(range(count))
            return self.mapped(keys, lambda key: self.item(value, key))
        return dispatch.iterate(self, value)

    def length(self, value: Value) -> Value:
        own = self.method(value, "__len__")
        return self.call(own) if own else dispatch.length(self, value)

    def operate(self, operator: str, left: Value, right: Value) -> Value:
        return binary(self, operator, left, right)

    def _inherited(self, lineage: list[Any], name: str, owner: Value) -> Value | None:
        found = next((each.names[name] for each in lineage if isinstance(each, Class) and name in each.names), None)
        if not found or not isinstance(function := found.data, Function) or function.kind == "staticmethod":
            return found
        if function.kind == "classmethod":
            owner = Value(getattr(owner.data, "cls", owner.data), owner.step)
        elif isinstance(owner.data, Class):
            return found
        return Value(replace(function, bound=(owner,)), found.step)

    def _instantiate(self, callee: Value, arguments: Sequence[Value], keywords: Table) -> Value:
        cls: Class = callee.data
        lineage = list(cls.lineage())
        made = self.build(cls.name)
        made.data.cls = cls
        made.data.kinds = tuple(
            kind for base in lineage if not isinstance(base, Class) for kind in dispatch.kinds(base)
        )
        if callee.step.trail()[2:] and any(isinstance(each.data, Tensor) for each in arguments):
            self.need("instance", None, value=callee)
        if initializer := self.method(made, "__init__"):
            self.call(initializer, arguments, keywords)
        elif cls.is_record or "NamedTuple" in made.data.kinds:
            fields = list(dict.fromkeys(n for each in lineage[::-1] if isinstance(each, Class) for n in each.fields))
            given = dict(zip(fields, arguments, strict=False)) | keywords.values
            for name in keywords.values.keys() - set(fields):
                self.need("signature", None, function=callee, keyword=keywords.keys[name], caller="user")
            for name in fields:
                default = self._inherited(lineage, name, made) if keywords.is_complete else None
                made.data.attributes[name] = given.get(name) or default or self.unknown()
            if "NamedTuple" in made.data.kinds:
                return self.new(Items("tuple", list(made.data.attributes.values()), 0, tuple(fields)), cls.name)
            if finish := self.method(made, "__post_init__"):
                self.call(finish)
        else:
            self.call(self.new(Name("__init__", made)), arguments, keywords)
        return made

    def _enter(self, callee: Value, arguments: list[Value], keywords: Table) -> Value:
        function: Function = callee.data
        under_way = sum(each.function is not None and each.function.node is function.node for each in self.frames)
        if len(self.frames) > MAX_CALL_DEPTH or under_way > MAX_RECURSION:
            return self.unknown()
        scope = Scope(function.scope.source, self._bind(callee, arguments, keywords), function.scope)
        self.frames.append(Frame(scope, function.node, function))
        self.entered.add(function.node)
        no_grad, self.no_grad = self.no_grad, function.no_grad or self.no_grad
        try:
            return self.run_body(function)
        finally:
            self.frames.pop()
            self.no_grad = no_grad if function.no_grad else self.no_grad

    def _bind(self, callee: Value, arguments: list[Value], keywords: Table) -> dict[str, Value]:
        signature = callee.data.node.args
        positional = [each.arg for each in (*signature.posonlyargs, *signature.args)]
        wanted = [*positional, *(each.arg for each in signature.kwonlyargs)]
        names = dict(zip(positional, arguments, strict=False))
        for name, value in names.items():
            if value.step.by == "argument" and not value.step.name:
                value.step.name = name
        rest = Table(is_complete=keywords.is_complete)
        for name, value in keywords.values.items():
            if name in wanted:
                names[name] = value
            elif signature.kwarg or name is Unknown:
                rest.put(keywords.keys[name], value)
            else:
                self._refuse(callee, keyword=keywords.keys[name])
        if len(arguments) > len(positional) and not signature.vararg:
            self._refuse(callee, extra=arguments[len(positional)])
        for name in wanted:
            if name not in names:
                default = callee.data.defaults.get(name)
                if not default and keywords.is_complete:
                    self._refuse(callee, missing=self.new(name))
                names[name] = default if default and keywords.is_complete else self.unknown()
        if signature.vararg:
            extra = Items("tuple", arguments[len(positional) :], 0 if keywords.is_complete else None)
            names[signature.vararg.arg] = self.new(extra)
        if signature.kwarg:
            names[signature.kwarg.arg] = self.new(rest)
        return names

    def _refuse(self, callee: Value, **operands: Value) -> None:
        """Notes a call that does not fit the function. A hook that a library calls must take what it is given."""
        node = self.frames[-1].node
        called = node.func if isinstance(node, ast.Call) else None
        name = getattr(callee.data.node, "name", "")
        is_direct = name in (getattr(called, "attr", None), getattr(called, "id", None), "__init__", "__call__")
        if isinstance(node, ast.Call) and "keyword" in operands:  # a module's call only hands its keywords on
            is_direct |= any(each.arg == operands["keyword"].data for each in node.keywords)
        names = [each.arg for each in callee.data.node.args.args]
        operands |= {"function": callee, "parameters": self.new(self.table(**dict.fromkeys(names, callee)))}
        lacks_self = bool(callee.data.bound) and names[:1] not in (["self"], ["cls"])
        self.need("signature", False, caller="user" if is_direct else "library", lacks_self=lacks_self, **operands)

    def result_of(self, frame: Frame) -> Value:
        if frame.yielded:
            return self.new(frame.yielded, "generator")
        return join(frame.results) if frame.results else self.unknown()
