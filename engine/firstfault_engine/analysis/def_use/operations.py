"""Gives one form to every spelling of a tensor operation: operator, function, method or layer."""

import ast
from dataclasses import dataclass, field

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.operator_table import SYMBOLS, SYNONYMS

OPERATORS = SYMBOLS | {ast.BitAnd: "and", ast.BitOr: "or", ast.USub: "neg", ast.Invert: "logical_not"}
_FIRST_OPERAND = ("input", "self", "tensor", "tensors")


@dataclass(eq=False)
class Operation:
    """One tensor operation.

    `a.add(b)`, `torch.add(a, b)`, `a + b` and `a += b` are all "add" with the arguments a and b.
    """

    name: str  # outside torch and einops, with its module: "math.sqrt", "builtins.float"
    node: Node
    args: list[ast.expr]
    keywords: dict[str, ast.expr] = field(default_factory=dict)
    in_place: bool = False
    is_layer: bool = False
    layers: list[ast.Call] = field(default_factory=list)  # the calls that may have built the layer, if in sight

    def argument(self, position: int | None, *names: str) -> ast.expr | None:
        if position is not None and position < len(self.args):
            return self.args[position]
        return next((self.keywords[name] for name in names if name in self.keywords), None)

    @property
    def subject(self) -> ast.expr | None:
        """The tensor that it works on."""
        return self.argument(0)

    @property
    def is_method(self) -> bool:
        function = self.node.func if isinstance(self.node, ast.Call) else None
        return isinstance(function, ast.Attribute) and function.value is self.subject


def call_operation(name: str, call: ast.Call, receiver: ast.expr | None = None) -> Operation:
    in_place = name.endswith("_") and not name.endswith("__")
    name = name[:-1] if in_place else name
    args = [receiver, *call.args] if receiver else list(call.args)
    keywords = {keyword.arg or "**": keyword.value for keyword in call.keywords}
    if not args:
        args = [keywords.pop(key) for key in _FIRST_OPERAND if key in keywords]
    return Operation(SYNONYMS.get(name, name), call, args, keywords, in_place)


def literal(node: ast.AST | None) -> object:
    """Returns the value of a constant or a negated number; None for anything else."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return -value
    return None


def integers(nodes: list[ast.expr]) -> list[int] | None:
    """Returns the axes in `0, 2, 1` or `(0, 2, 1)`, or None unless all are literal integers."""
    values = [literal(node) for node in spread_out(nodes)]
    return [value for value in values if isinstance(value, int)] if all(type(v) is int for v in values) else None


def spread_out(nodes: list[ast.expr]) -> list[ast.expr]:
    """Returns the arguments one by one, also where they are given as a single sequence."""
    return nodes[0].elts if len(nodes) == 1 and isinstance(nodes[0], ast.Tuple | ast.List) else nodes
