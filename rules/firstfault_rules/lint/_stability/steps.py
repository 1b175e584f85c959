"""Walks back from a value to the operations that made it, through names, views, casts and other functions."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import helper_of
from firstfault_engine.analysis.def_use.operations import Operation, literal
from firstfault_engine.analysis.module import statements
from firstfault_engine.analysis.operator_table import CASTS, VIEWS
from firstfault_engine.analysis.precision import Evaluation, Place, Precision

MOVES = VIEWS - {"pad", "tril", "triu", "detach"}
LOGS = ("log", "log2", "log10")
_KEEP_VALUES = MOVES | CASTS | {"detach", "fill_diagonal"}
_LAYERS = ("sigmoid", "softmax", "tanh", "relu", "mse_loss", "cosine_similarity")
_MAX_DEPTH = 8


class Step(NamedTuple):
    """An operation on the way to a value, in whichever file."""

    name: str
    def_use: DefUse
    operation: Operation
    looks_far: bool = False  # the walk goes on into other functions, which takes following the code
    depth: int = 0

    @property
    def args(self) -> list[ast.expr]:
        return self.operation.args

    @property
    def node(self) -> ast.expr:
        """The expression that stands for the result."""
        node = self.operation.node
        return node.target if isinstance(node, ast.AugAssign) else node

    @property
    def precision(self) -> Precision:
        return self.def_use.context.precision(self.node)

    def evaluations(self) -> list[Evaluation]:
        """Returns the ways in which it is run. Empty for numbers, arrays and dead code."""
        ways = self.def_use.context.operations(self.name, self.operation.name, where=lambda node: node is self.node)
        return [way for way in ways if way.result.dtype != "other"]

    def number(self, node: ast.expr | None) -> float | None:
        """Returns the one constant that an argument is."""
        numbers = self.def_use.numbers(node)
        return numbers[0] if len(numbers) == 1 else None

    def before(self, operand: ast.expr | None = None) -> list["Step"]:
        """Returns the operations that can have made an operand, by default the first."""
        operand = operand or self.operation.subject
        if operand is None or self.depth >= _MAX_DEPTH:
            return []
        return list(_makers(self.def_use, operand, self.looks_far, self.depth + 1))

    def complemented(self) -> ast.expr | None:
        """Returns the p of `1 - p`."""
        return self.args[1] if self.name == "sub" and len(self.args) == 2 and literal(self.args[0]) == 1 else None


def step_of(def_use: DefUse, node: ast.AST | None, looks_far: bool = False, depth: int = 0) -> Step | None:
    """Returns the operation of torch that a node is. `** 2` is "square", and `** 0.5` "sqrt"."""
    operation = def_use.operation(node)
    if operation is None or not operation.args or "." in operation.name:
        return None
    name = operation.name
    if name == "pow":
        powers: dict[object, str] = {2: "square", 0.5: "sqrt", -0.5: "rsqrt"}
        name = powers.get(literal(operation.argument(1, "exponent")), name)
    elif name == "mul" and len(operation.args) == 2 and are_alike(*operation.args):
        name = "square"
    return Step(name, def_use, operation, looks_far, depth)


def calls_named(def_use: DefUse, *names: str, looks_far: bool = False) -> Iterator[Step]:
    """Yields the calls of these elementwise functions. A logger's `log(text)` is none."""
    for call in def_use.module.calls(*names, *(f"{name}_" for name in names)):
        if len(call.args) <= (def_use.module.qualified(call.func) is not None):
            yield from filter(None, [step_of(def_use, call, looks_far)])


def operators(def_use: DefUse, symbol: type[ast.operator]) -> list[ast.BinOp | ast.AugAssign]:
    module = def_use.module
    nodes: list[ast.BinOp | ast.AugAssign] = [*module.nodes(ast.BinOp), *module.nodes(ast.AugAssign)]
    return [node for node in nodes if isinstance(node.op, symbol)]


def roots(def_use: DefUse) -> Iterator[Step]:
    """Yields the square roots, and the other powers between 0 and 1."""
    yield from calls_named(def_use, "sqrt")
    for node in (*operators(def_use, ast.Pow), *def_use.module.calls("pow", "pow_")):
        operation = def_use.operation(node)
        exponent = literal(operation.argument(1, "exponent")) if operation else None
        if isinstance(exponent, float) and 0 < exponent < 1:
            yield from filter(None, [step_of(def_use, node)])


def addends(step: Step, operand: ast.expr, sign: int = 1) -> Iterator[tuple[int, Step, ast.expr]]:
    """Yields the terms of a sum: each one's sign, the step that takes it, and the term."""
    match step.before(operand):
        case [inner] if inner.name in ("add", "sub") and len(inner.args) == 2:
            yield from addends(inner, inner.args[0], sign)
            yield from addends(inner, inner.args[1], sign if inner.name == "add" else -sign)
        case _:
            yield sign, step, operand


def are_alike(one: ast.expr, other: ast.expr) -> bool:
    return type(one) is type(other) and ast.unparse(one) == ast.unparse(other)


def _makers(def_use: DefUse, node: ast.expr, looks_far: bool, depth: int) -> Iterator[Step]:
    origins = def_use.origins(node, _KEEP_VALUES)
    for origin in origins:
        step = step_of(def_use, origin, looks_far, depth)
        if step and step.name != "layer":
            yield step
        elif looks_far and not isinstance(origin, ast.Constant):
            yield from _made_elsewhere(def_use, origin if isinstance(origin, ast.expr) else node, depth)


def _made_elsewhere(def_use: DefUse, node: ast.expr, depth: int) -> Iterator[Step]:
    facts = def_use.context.precision(node).facts
    if facts.made_at and (found := _node_at(def_use, facts.made_at)):
        maker, made = found
        step = step_of(maker, made, True, depth)
        if step and step.name != "layer":
            yield step
        else:  # a layer, perhaps the last of a Sequential, whose operand is then out of sight
            name = facts.made_by if facts.made_by in _LAYERS else "layer"
            yield Step(name, maker, Operation(name, made, [], is_layer=True), True, depth)
    elif depth < _MAX_DEPTH and (helper := helper_of(def_use, node)):
        for statement in statements(helper.function.body, into_definitions=False):
            if isinstance(statement, ast.Return) and statement.value:
                yield from _makers(helper.def_use, statement.value, True, depth + 2)


def _node_at(def_use: DefUse, place: Place) -> tuple[DefUse, Node] | None:
    module = def_use.context.module_at(place.path)
    node = module.expression_at(place.span) if module else None
    if module is None or node is None:
        return None
    parent = module.parent(node)
    return def_use.within(module), parent if isinstance(parent, ast.AugAssign) and parent.target is node else node
