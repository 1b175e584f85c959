"""Answers where a value comes from, what is done to it and where it goes."""

import ast
import builtins
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Literal
from weakref import WeakKeyDictionary

from firstfault_engine.analysis.def_use.bindings import Binding, Bindings, Node, Reaching
from firstfault_engine.analysis.def_use.operations import OPERATORS, Operation, call_operation, literal
from firstfault_engine.analysis.module import FunctionNode, Module, argument, statements
from firstfault_engine.analysis.operator_table import VIEWS
from firstfault_engine.analysis.rule import Context

_TENSOR_LIBRARIES = ("torch.", "einops.", "opt_einsum.")
_LAYERS = {
    "Softmax": "softmax", "LogSoftmax": "log_softmax", "Dropout": "dropout", "Identity": "identity",
    **{f"AvgPool{axes}d": f"avg_pool{axes}d" for axes in (1, 2, 3)},
}  # fmt: skip
# Graph libraries work on groups of rows, which an index gives, where torch works on an axis.
_GRAPH_LIBRARIES = ("torch_scatter.", "torch_geometric.utils.")
_BY_GROUP = {
    **dict.fromkeys(["softmax", "scatter_softmax"], "group_softmax"),
    **dict.fromkeys(["scatter", "scatter_add", "scatter_sum", "scatter_mean", "segment", "segment_csr"], "reduce"),
}

# Shared by all rules, and by a file's versions: an edit keeps the nodes of the definitions that it leaves alone.
_bindings: WeakKeyDictionary[ast.AST, Bindings] = WeakKeyDictionary()


class DefUse:
    """The def-use chains of one module: the one being checked, or another that holds a helper or a caller."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.module = context.module
        # Answers of `kind_of` and `rank_of`. Without them, `x = x + x` many times over would take exponential time.
        self.kinds: dict[Node, Literal["number", "uniform"] | None] = {}
        self.ndims: dict[Node, int | None] = {}
        self._operations: dict[ast.AST, Operation | None] = {}
        self._attributes: dict[ast.ClassDef, dict[str, list[ast.expr | None]]] = {}

    def within(self, module: Module) -> "DefUse":
        context = None if module is self.module else self.context.at(module.path)
        return DefUse(context) if context else self

    def scope(self, node: ast.AST) -> Bindings:
        """Returns the bindings of the function around this node."""
        scope = self.module.function_of(node) or self.module.tree
        if (bindings := _bindings.get(scope)) is None:
            bindings = _bindings[scope] = Bindings(scope)
        return bindings

    def bindings(self, name: ast.Name) -> Reaching:
        return self.scope(name).reaching.get(name, frozenset())

    def values(self, node: ast.expr) -> list[Node | None]:
        """Returns what a name or `self.x` was given, with None for a value out of sight. Anything else is itself."""
        if isinstance(node, ast.Name):
            if bindings := self.bindings(node):
                return [binding.value for binding in sorted(bindings, key=lambda b: getattr(b.site, "lineno", 0))]
            return self._global_values(node) or [None]
        if isinstance(node, ast.Attribute) and self.is_self(node.value):
            owner = self.module.class_of(node)
            return [*(self._attributes_of(owner).get(node.attr, [None]) if owner else [None])]
        return [node]

    def origins(self, node: Node, through: Collection[str] = ()) -> list[Node | None]:
        """Follows names back, and the first argument of the operations in `through`, to where that ends."""
        found: list[Node | None] = []
        seen: set[Node] = set()
        pending: list[Node | None] = [node]
        while pending:
            current = pending.pop()
            if current is None:
                found.append(None)
            elif current not in seen:
                seen.add(current)
                operation = self.operation(current) if through else None
                if isinstance(current, ast.IfExp):
                    pending += [current.orelse, current.body]
                elif isinstance(current, ast.NamedExpr):
                    pending.append(current.value)
                elif operation and operation.name in through:
                    pending.append(operation.subject)
                elif isinstance(current, ast.expr) and (values := self.values(current)) != [current]:
                    pending += reversed(values)
                else:
                    found.append(current)
        return found

    def sources(self, node: Node, through: Collection[str] = ()) -> list[Operation]:
        """Returns the operations among the origins."""
        return [found for origin in self.origins(node, through) if origin and (found := self.operation(origin))]

    def uses(self, node: Node) -> list[ast.expr]:
        """Returns the expressions that pass this value on: itself, or the uses of the names that it is bound to."""
        found: list[ast.expr] = []
        pending = [node]
        seen = {node}
        while pending:
            current = pending.pop()
            parent = self.module.parent(current)
            if bindings := self.scope(current).of_value.get(current):
                following: list[ast.expr] = [use for binding in bindings for use in binding.uses]
                if isinstance(parent, ast.Assign) and len(parent.targets) > len(bindings):
                    found.append(parent.value)  # `a = self.b = value` also stores it
                following += [parent] if isinstance(parent, ast.NamedExpr) else []
            elif isinstance(parent, ast.IfExp) and current is not parent.test:
                following = [parent]
            else:
                following = []
                found += [current] if isinstance(current, ast.expr) else []
            pending += (use for use in following if use not in seen)
            seen.update(following)
        return found

    def consumer(self, use: ast.expr) -> ast.AST | None:
        """Returns the expression or statement that takes this value; for a method's receiver, the call."""
        parent = self.module.parent(use)
        outer = self.module.parent(parent) if parent else None
        match parent:
            case ast.keyword():
                return outer
            case ast.Attribute() if isinstance(outer, ast.Call) and outer.func is parent:
                return outer
            case ast.Tuple() | ast.List() if isinstance(outer, ast.Call | ast.Return):
                return outer
            case ast.Assign(targets=[ast.Subscript() as target]):
                return target
            case ast.Subscript(ctx=ast.Store()) if isinstance(outer, ast.AugAssign):
                return outer
        return parent

    def consumers(self, node: Node) -> Iterator[tuple[ast.expr, Operation | None]]:
        for use in self.uses(node):
            yield use, self.operation(self.consumer(use))

    def operation(self, node: ast.AST | None) -> Operation | None:
        """Returns what this node does, or None if it is no operation or calls something of the project's own."""
        if node is None:
            return None
        if node not in self._operations:
            self._operations[node] = None  # `f = f(x)` in a loop would otherwise never end
            self._operations[node] = self._read_operation(node)
        return self._operations[node]

    def name_of(self, node: ast.AST | None) -> str:
        operation = self.operation(node)
        return operation.name if operation else ""

    def root(self, node: ast.expr, through: Collection[str] = VIEWS) -> ast.expr:
        """Returns what is left of one expression without the operations in `through`: `k` of `k.transpose(1, 2)`."""
        while (operation := self.operation(node)) and operation.name in through and operation.subject:
            node = operation.subject
        return node

    def numbers(self, node: ast.expr | None) -> list[float]:
        """Returns the constant numbers that an expression can be."""
        value = literal(node)
        if node is None:
            return []
        values = self.context.constants(node) if value is None else (value,)
        return [value for value in values if isinstance(value, int | float) and not isinstance(value, bool)]

    def is_self(self, node: ast.expr) -> bool:
        """Whether it is a method's first parameter, under any name."""
        if not isinstance(node, ast.Name):
            return False
        for outer in self.module.ancestors(node):
            if isinstance(outer, FunctionNode) and isinstance(self.module.parent(outer), ast.ClassDef):
                first = [*outer.args.posonlyargs, *outer.args.args][:1]
                return any(arg.arg == node.id for arg in first) and not is_static(outer)
        return False

    def parameter(self, node: ast.expr) -> Binding | None:
        """Returns the parameter that this name still is, if nothing else can reach it."""
        bindings = list(self.bindings(node)) if isinstance(node, ast.Name) else []
        return bindings[0] if len(bindings) == 1 and isinstance(bindings[0].site, ast.arg) else None

    def is_unchanged(self, node: ast.expr, at: ast.stmt) -> bool:
        """Whether each name in the expression means the same when the statement `at` starts."""
        scope = self.scope(at)
        names = [name for name in ast.walk(node) if isinstance(name, ast.Name) and self.bindings(name)]
        return all(scope.before(at, name.id) == self.bindings(name) for name in names)

    def family(self, owner: ast.ClassDef) -> list[ast.ClassDef]:
        """Returns a class and those of its bases that this module defines, nearest first."""
        found = [owner]
        for member in found:
            names = {base.id for base in member.bases if isinstance(base, ast.Name)}
            found += (base for base in self.module.nodes(ast.ClassDef) if base.name in names and base not in found)
        return found

    @cached_property
    def classes(self) -> dict[str, ast.ClassDef]:
        return {owner.name: owner for owner in reversed(self.module.nodes(ast.ClassDef))}

    def method(self, owner: ast.ClassDef, name: str) -> FunctionNode | None:
        parts = (part for member in self.family(owner) for part in reversed(member.body))
        return next((part for part in parts if isinstance(part, FunctionNode) and part.name == name), None)

    def method_on_class(self, callee: ast.Attribute) -> FunctionNode | None:
        """Returns the function behind `Attention.scores`, where this module defines the class."""
        owner = self.classes.get(callee.value.id) if isinstance(callee.value, ast.Name) else None
        return self.method(owner, callee.attr) if owner else None

    def _read_operation(self, node: ast.AST) -> Operation | None:
        match node:
            case ast.BinOp() if type(node.op) in OPERATORS:
                return Operation(OPERATORS[type(node.op)], node, [node.left, node.right])
            case ast.AugAssign() if type(node.op) in OPERATORS:
                return Operation(OPERATORS[type(node.op)], node, [node.target, node.value], in_place=True)
            case ast.UnaryOp() if type(node.op) in OPERATORS:
                return Operation(OPERATORS[type(node.op)], node, [node.operand])
            case ast.Attribute(attr="T" | "mT" | "shape" | "ndim" | "device" | "dtype" | "is_cuda"):
                return None if self.is_self(node.value) else Operation(node.attr, node, [node.value])
            case ast.Subscript():
                parent = self.module.parent(node)
                if isinstance(node.ctx, ast.Store) and isinstance(parent, ast.Assign):
                    return Operation("setitem", node, [node.value, node.slice, parent.value], in_place=True)
                return Operation("getitem", node, [node.value, node.slice])
            case ast.Call():
                return self._read_call(node)
        return None

    def _read_call(self, call: ast.Call) -> Operation | None:
        function = call.func
        if name := self.module.qualified(function):
            return _library_operation(name, call)
        if isinstance(function, ast.Attribute) and not self.is_self(function.value):
            return None if self.method_on_class(function) else call_operation(function.attr, call, function.value)
        targets = self.origins(function)
        if targets == [None] and isinstance(function, ast.Name) and hasattr(builtins, function.id):
            return None if self.bindings(function) else call_operation(f"builtins.{function.id}", call)
        targets = [target for target in targets if not isinstance(target, ast.Constant)]  # an optional layer's None
        layers = [target for target in targets if isinstance(target, ast.Call)]
        names = {self._layer_name(layer) for layer in layers}
        names -= {"identity"} if "dropout" in names else set()  # `nn.Dropout(p) if p else nn.Identity()`
        if layers and len(layers) == len(targets) and None not in names:
            operation = call_operation(next(iter(names)) or "" if len(names) == 1 else "layer", call)
            operation.is_layer, operation.layers = True, layers
            return operation
        if targets == [None] and (name := self._layer_from_elsewhere(call)):
            operation = call_operation(name, call)
            operation.is_layer = True
            return operation
        aliases = {target and self.module.qualified(target) for target in targets}
        return _library_operation(alias, call) if len(aliases) == 1 and (alias := aliases.pop()) else None

    def _layer_from_elsewhere(self, call: ast.Call) -> str | None:
        """A softmax or dropout layer that was passed in, or built by a base class in another file."""
        function, owner = call.func, self.module.class_of(call)
        if isinstance(function, ast.Attribute) and owner:
            may_be_layer = self.method(owner, function.attr) is None
        else:
            may_be_layer = self.parameter(function) is not None
        found = self.context.callee(call) if may_be_layer and len(call.args) == 1 else None
        return _LAYERS.get(found.removeprefix("torch.nn.")) if found else None

    def _layer_name(self, layer: ast.Call) -> str | None:
        package, _, name = (self.module.qualified(layer.func) or "").rpartition(".")
        if (package, name) == ("functools", "partial") and len(layer.args) == 1:
            is_softmax = self.module.qualified(layer.args[0]) in ("torch.softmax", "torch.nn.functional.softmax")
            return "softmax" if is_softmax and [keyword.arg for keyword in layer.keywords] == ["dim"] else None
        if not package.startswith(("torch.nn", "einops.layers")):
            return None
        parts = [isinstance(part, ast.Call) and self._layer_name(part) for part in layer.args]
        if name == "Sequential" and parts[:1] == ["softmax"] and set(parts[1:]) <= {"dropout"}:
            return "softmax"
        return _LAYERS.get(name, "layer")

    def _global_values(self, name: ast.Name) -> list[Node | None]:
        return [
            statement.value
            for statement in self.module.tree.body
            if isinstance(statement, ast.Assign | ast.AnnAssign)
            for target in (statement.targets if isinstance(statement, ast.Assign) else [statement.target])
            if isinstance(target, ast.Name) and target.id == name.id
        ]

    def _attributes_of(self, owner: ast.ClassDef) -> dict[str, list[ast.expr | None]]:
        if owner not in self._attributes:
            attributes = defaultdict(list)
            for statement in statements([part for member in self.family(owner) for part in member.body]):
                for name, value in _stored_attributes(statement):
                    attributes[name].append(value)
            self._attributes[owner] = dict(attributes)
        return self._attributes[owner]


def is_static(function: FunctionNode) -> bool:
    return any(isinstance(mark, ast.Name) and mark.id == "staticmethod" for mark in function.decorator_list)


def _library_operation(name: str, call: ast.Call) -> Operation | None:
    last = name.rpartition(".")[2]
    if name.startswith(_GRAPH_LIBRARIES) and last in _BY_GROUP:
        # Given a buffer, the result has that one's dtype.
        return None if argument(call, None, "out") else call_operation(_BY_GROUP[last], call)
    if name.startswith(_TENSOR_LIBRARIES):
        return call_operation("einsum" if last == "contract" else last, call)
    return call_operation(name, call) if name.startswith(("math.", "numpy.")) else None


def _stored_attributes(statement: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    pairs: list[tuple[ast.expr, ast.expr | None]] = []
    match statement:
        case ast.Assign():
            pairs = [(target, statement.value) for target in statement.targets]
        case ast.AnnAssign(value=ast.expr()):
            pairs = [(statement.target, statement.value)]
        case ast.AugAssign():
            pairs = [(statement.target, statement.value)]
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr="register_buffer" | "register_parameter")) as call):
            if isinstance(name := literal(argument(call, 0, "name")), str):
                yield name, argument(call, 1, "tensor", "param")
    for target, value in pairs:
        if isinstance(target, ast.Tuple):
            is_paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
            parts = value.elts if is_paired and isinstance(value, ast.Tuple) else [None] * len(target.elts)
            pairs += zip(target.elts, parts, strict=True)
        elif isinstance(target, ast.Attribute) and isinstance(target.value, ast.Name):
            yield target.attr, value
