"""The values that the failing statement of a call names."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from firstfault_probe.crash.frames import Call
from firstfault_probe.crash.objects import UNKNOWN, attribute, is_a, item

_CODE = (ModuleType, FunctionType, BuiltinFunctionType, MethodType)
_INNER_SCOPES = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>", "<lambda>")


def named_values(call: Call) -> dict[str, Any]:
    """By their text, as `ast.unparse` gives it. Nothing is run: only names, attributes and plain keys are read."""
    statement = _innermost(_tree(call.code.co_filename), call.line)
    parts = [each for each in ast.iter_child_nodes(statement) if isinstance(each, (ast.expr, ast.withitem))]
    nodes = [node for part in parts for node in ast.walk(part)]
    if call.code.co_name not in _INNER_SCOPES:
        call = call._replace(locals={**call.locals, **dict.fromkeys(_bound_within(nodes), UNKNOWN)})
    found = {}
    for node in nodes:
        if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
            # What the statement was about to bind still has the value of the step before.
            is_read = isinstance(node.ctx, ast.Load) or isinstance(statement, ast.AugAssign)
            if is_read and (value := _value_of(node, call)) is not UNKNOWN and not is_a(value, _CODE):
                found[ast.unparse(node)] = value
    return found


def is_scripts_end(path: str, line: int) -> bool:
    """Whether a script has nothing left to run after the statement at this line, or the `try` around it."""
    body = _tree(path).body
    while body and isinstance(body[-1], (ast.If, ast.With)) and body[-1].lineno <= line:
        body = body[-1].body
    return not body or (body[-1].lineno <= line and not isinstance(body[-1], (ast.For, ast.While)))


def has_reached_loop(code: CodeType, line: int) -> bool:
    """Whether the line lies in or after a loop, within its function and the innermost `try` that catches."""
    earlier = [each for each in ast.walk(_tree(code.co_filename)) if getattr(each, "lineno", line + 1) <= line]
    tries = (each for each in earlier if isinstance(each, ast.Try) and each.handlers)
    start = max([code.co_firstlineno, *(each.lineno for each in tries if line <= (each.end_lineno or 0))])
    return any(isinstance(each, (ast.For, ast.While)) and each.lineno >= start for each in earlier)


def _bound_within(nodes: list[ast.AST]) -> Iterator[str]:
    """The variables of comprehensions and lambdas, which are not the frame's of the same name."""
    for node in nodes:
        if isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.comprehension):
            yield from (each.id for each in ast.walk(node.target) if isinstance(each, ast.Name))


def _innermost(node: ast.AST, line: int) -> ast.AST:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.stmt, ast.ExceptHandler)):
            if child.lineno <= line <= (child.end_lineno or 0):
                return _innermost(child, line)
        elif type(child).__name__ == "match_case" and (inner := _innermost(child, line)) is not child:
            return inner
    return node


def _tree(path: str) -> ast.Module:
    return parsed("".join(linecache.getlines(path)))


@functools.lru_cache(maxsize=16)
def parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as of a bad escape, which the job has shown already
            return ast.parse(source)
    except (SyntaxError, ValueError):  # edited since the job began
        return ast.Module([], [])


def _value_of(node: ast.expr, call: Call) -> Any:
    if isinstance(node, ast.Name):
        is_local = node.id in call.locals or node.id in call.code.co_varnames
        return (call.locals if is_local else call.globals).get(node.id, UNKNOWN)
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        number = _value_of(node.operand, call)
        return -number if type(number) is int else UNKNOWN
    if not isinstance(node, (ast.Attribute, ast.Subscript)):
        return UNKNOWN
    owner = _value_of(node.value, call)
    if owner is UNKNOWN or is_a(owner, ModuleType):
        return UNKNOWN
    if isinstance(node, ast.Attribute):
        return attribute(owner, node.attr)
    return item(owner, _value_of(node.slice, call))
