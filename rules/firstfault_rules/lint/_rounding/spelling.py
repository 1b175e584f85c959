"""Reads what the source calls a value, which is free, where following it is not."""

import ast
import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.module import FunctionNode, Module, last_name
from firstfault_engine.analysis.operator_table import CASTS, VIEWS

SAME_VALUES = VIEWS | CASTS


def near(module: Module, words: re.Pattern[str]) -> Callable[[ast.expr], bool]:
    """Returns a test of whether the statement around an expression holds one of the words on any of its lines."""
    lines = {bisect_right(module.line_starts, match.start()) for match in words.finditer(module.text)}

    def is_near(node: ast.expr) -> bool:
        around = module.statement_of(node) if lines else node
        around = node if hasattr(around, "body") else around
        return not lines.isdisjoint(range(around.lineno, (around.end_lineno or 0) + 1))

    return is_near


def steps_to(def_use: DefUse, node: ast.expr, through: Collection[str] = SAME_VALUES) -> Iterator[Node]:
    """Yields an expression, and those before it in its function that it is made from by the operations in `through`."""
    pending: list[Node] = [node]
    for current in pending:
        yield current
        operation = def_use.operation(current)
        earlier: list[Node | None] = []
        if operation and operation.name in through:
            earlier += operation.args[: 2 if operation.name in ("add", "mul") else 1]
        elif isinstance(current, ast.Name):
            earlier += (each.value or each.unpacked for each in def_use.bindings(current))
            earlier += (each.site.iter for each in def_use.bindings(current) if isinstance(each.site, ast.For))
        elif isinstance(current, ast.IfExp):
            earlier += (current.body, current.orelse)
        elif isinstance(current, ast.Tuple | ast.List):
            earlier += current.elts
        elif isinstance(current, ast.Call) and last_name(current) in ("enumerate", "tqdm"):
            earlier += current.args[:1]
        pending += (each for each in earlier if each and each not in pending)


def names_of(def_use: DefUse, node: ast.expr) -> list[str]:
    """Returns the variables, attributes and keys that hold these very values."""
    steps = list(steps_to(def_use, node))
    keys = (step.slice for step in steps if isinstance(step, ast.Subscript))
    named = [last_name(step) for step in steps if isinstance(step, ast.Name | ast.Attribute)]
    return named + [key.value for key in keys if isinstance(key, ast.Constant) and isinstance(key.value, str)]


def names_given(def_use: DefUse, node: ast.expr) -> list[str]:
    """Returns the variable, keyword or buffer that an expression's values go to."""
    while (use := def_use.operation(def_use.consumer(node))) and use.name in SAME_VALUES and use.subject is node:
        if not isinstance(use.node, ast.expr):
            break
        node = use.node
    match def_use.module.parent(node):
        case ast.Assign(targets=targets):
            return [last_name(target) for target in targets]
        case ast.keyword(arg=str(name)):
            return [name]
        case ast.Call(func=ast.Attribute(attr="register_buffer"), args=[ast.Constant(value=str(name)), *_]):
            return [name]
    return []


def scope_name(module: Module, node: ast.AST) -> str:
    """Returns the names of the functions and classes around a node."""
    return " ".join(outer.name for outer in module.ancestors(node) if isinstance(outer, FunctionNode | ast.ClassDef))
