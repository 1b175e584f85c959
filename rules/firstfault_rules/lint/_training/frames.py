"""One call of a function: what its variables stand for, and its conditions as formulas."""

import ast
import operator
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from firstfault_engine.analysis.module import FunctionNode, argument, last_name
from firstfault_engine.analysis.rule import Context
from firstfault_rules.lint._training.formulas import (
    FIRST_RANK,
    Flag,
    Formula,
    all_of,
    any_of,
    depends_on_rank,
    either,
    negation,
)
from firstfault_rules.lint._training.ranks import SUGGESTS_RANK, is_rank, rank_test

ScopeNode = FunctionNode | ast.Module
_MAX_DEPTH = 6
_MAX_TEST_CHARACTERS = 600
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.Is: operator.is_,
    ast.In: lambda item, container: item in container,
    ast.Lt: operator.lt,
    ast.Gt: operator.gt,
}
_OPPOSITES: dict[type, type[ast.cmpop]] = {
    ast.NotEq: ast.Eq,
    ast.IsNot: ast.Is,
    ast.NotIn: ast.In,
    ast.GtE: ast.Lt,
    ast.LtE: ast.Gt,
}
_IS_DISTRIBUTED = re.compile(r"(?i)(?!_?no)(?:\w*_)?(?:distributed|ddp)|is_(?:dist\w*_)?(?:initialized|available)")
_WORLD_SIZE = re.compile(r"(?i)_?(?:get_)?(?:world_size|num_processes)")

_stores: WeakKeyDictionary[ScopeNode, dict[str, list[ast.Name]]] = WeakKeyDictionary()


class Frame:
    """A function or a file's own statements, entered from `caller` by `call`, or from out of view."""

    def __init__(
        self,
        context: Context,
        scope: ScopeNode,
        caller: "Frame | None" = None,
        call: ast.Call | None = None,
        is_job: bool = False,
    ) -> None:
        self.context, self.module, self.scope, self.caller, self.call = context, context.module, scope, caller, call
        self.is_job: bool = is_job or bool(caller and caller.is_job)  # it is taken to run on several ranks
        self._conditions: dict[ast.expr, Formula] = {}

    def meaning(self, node: ast.expr) -> "tuple[Frame, ast.expr]":
        """Returns the expression behind a variable that is set only once, through the callers' arguments too."""
        frame = self
        for _ in range(_MAX_DEPTH):
            if not isinstance(node, ast.Name) or not (found := frame._given(node.id)):
                break
            frame, node = found
        return frame, node

    def constant(self, node: ast.expr) -> tuple[object] | None:
        """Returns an expression's value in a tuple, if it is certain. A container may be filled later, so is not."""
        _, meant = self.meaning(node)
        if meant is not node and isinstance(meant, ast.List | ast.Dict | ast.Set | ast.Call):
            return None
        if isinstance(meant, ast.Name | ast.Attribute | ast.Compare | ast.Subscript):
            return None  # most are, and a failing `literal_eval` is slow
        try:
            return (ast.literal_eval(meant),)
        except (ValueError, TypeError):
            return None

    def condition(self, test: ast.expr, depth: int = _MAX_DEPTH) -> Formula:
        if test not in self._conditions:
            is_long = self.module.end(test) - self.module.start(test) > _MAX_TEST_CHARACTERS
            self._conditions[test] = Flag("", test) if is_long else self._condition(test, depth)
        return self._conditions[test]

    def spelling(self, node: ast.expr) -> Flag:
        """Returns an expression in the outermost caller's names, which is equal for equal values."""
        owners: set[ScopeNode] = set()
        return Flag(ast.unparse(self._respelled(node, owners)), frozenset(owners))

    def _condition(self, test: ast.expr, depth: int) -> Formula:
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return negation(self.condition(test.operand, depth))
        if isinstance(test, ast.BoolOp):
            join = all_of if isinstance(test.op, ast.And) else any_of
            return join(self.condition(part, depth) for part in test.values)
        if isinstance(test, ast.IfExp):
            return either(*(self.condition(part, depth) for part in (test.test, test.body, test.orelse)))
        if known := self.constant(test):
            return bool(known[0])
        if isinstance(test, ast.Compare) and len(test.ops) == 1:
            return self._comparison(test)
        frame, meant = self.meaning(test)
        is_logic = isinstance(meant, ast.BoolOp | ast.UnaryOp | ast.Compare | ast.IfExp | ast.Call | ast.Attribute)
        expanded = frame.condition(meant, depth - 1) if meant is not test and is_logic and depth else None
        if expanded is not None and depends_on_rank(expanded):
            return expanded
        if (side := self._side(test)) is not None:
            return side
        if self.is_job and _IS_DISTRIBUTED.fullmatch(last_name(test)):
            return True
        return self.spelling(test) if expanded is None else expanded

    def _comparison(self, test: ast.Compare) -> Formula:
        kind, operands = type(test.ops[0]), (test.left, test.comparators[0])
        values = [self.constant(operand) for operand in operands]
        if not all(values) and any(values):
            if (side := self._side(test)) is not None:
                return side
            values = [value or self._in_a_job(operand) for value, operand in zip(values, operands, strict=True)]
        plain = _OPPOSITES.get(kind, kind)
        result: Formula = self.spelling(ast.Compare(test.left, [plain()], test.comparators))
        left, right = values
        if left and right and (plain in (ast.Eq, ast.Is) or _are_comparable(plain, left[0], right[0])):
            result = _COMPARISONS[plain](left[0], right[0])
        return result if plain is kind else negation(result)

    def _side(self, test: ast.expr) -> Formula | None:
        if not self.is_job or not SUGGESTS_RANK.search(f"{self.module.source(test)} {self.spelling(test).text}"):
            return None
        side = rank_test(self.context, test, trusts_names=True)
        return None if side is None else FIRST_RANK if side else negation(FIRST_RANK)

    def _in_a_job(self, node: ast.expr) -> tuple[int] | None:
        """Returns a value that passes the tests for being distributed, such as `rank != -1` and `world_size > 1`."""
        if not self.is_job:
            return None
        if _WORLD_SIZE.fullmatch(last_name(node)):
            return (2,)
        return (0,) if SUGGESTS_RANK.search(last_name(node)) and is_rank(self.context, node, True) else None

    def _respelled(self, node: Any, owners: set[ScopeNode]) -> Any:
        """Returns a copy of a tree in which each parameter is what the caller passed."""
        if isinstance(node, ast.Name):
            found = self._given(node.id) if node.id not in self._stores else None
            if found and found[0] is self.caller:
                return found[0]._respelled(found[1], owners)
            if node.id in self._stores or node.id in self._parameters:
                owners.add(self.scope)
            return node
        if isinstance(node, ast.AST):
            return type(node)(*(self._respelled(getattr(node, name, None), owners) for name in node._fields))
        return [self._respelled(each, owners) for each in node] if isinstance(node, list) else node

    def _given(self, name: str) -> "tuple[Frame, ast.expr] | None":
        stores = self._stores.get(name, [])
        if name in self._parameters:
            return None if stores else self._arguments.get(name)
        if not stores and self._outer:
            return self._outer._given(name)
        assignment = self.module.parent(stores[0]) if len(stores) == 1 else None
        if isinstance(assignment, ast.Assign | ast.AnnAssign) and assignment.value and name not in self._shared:
            return self, assignment.value
        return None

    @cached_property
    def _outer(self) -> "Frame | None":
        if isinstance(self.scope, ast.Module):
            return None
        return Frame(self.context, self.module.function_of(self.scope) or self.module.tree, is_job=self.is_job)

    @cached_property
    def _shared(self) -> set[str]:
        statements: list[ast.Global | ast.Nonlocal] = [*self.module.nodes(ast.Global), *self.module.nodes(ast.Nonlocal)]
        return {name for statement in statements for name in statement.names}

    @cached_property
    def _stores(self) -> dict[str, list[ast.Name]]:
        return _stores_in(self.scope)

    @cached_property
    def _parameters(self) -> set[str]:
        if isinstance(self.scope, ast.Module):
            return set()
        return {node.arg for node in ast.walk(self.scope.args) if isinstance(node, ast.arg)}

    @cached_property
    def _arguments(self) -> "dict[str, tuple[Frame, ast.expr]]":
        call, caller = self.call, self.caller
        if call is None or caller is None or isinstance(self.scope, ast.Module):
            return {}
        signature = self.scope.args
        names = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
        defaults: dict[str, ast.expr | None] = dict(zip(reversed(names), reversed(signature.defaults), strict=False))
        defaults |= {each.arg: value for each, value in zip(signature.kwonlyargs, signature.kw_defaults, strict=True)}
        given: dict[str, tuple[Frame, ast.expr]] = {}
        if names[:1] in (["self"], ["cls"]):
            is_named = isinstance(call.func, ast.Attribute) and call.func.attr == self.scope.name
            given[names.pop(0)] = caller, call.func.value if is_named else call.func  # type: ignore[attr-defined]
        is_open = any(isinstance(each, ast.Starred) for each in call.args) or any(not k.arg for k in call.keywords)
        for name in (*names, *(parameter.arg for parameter in signature.kwonlyargs)):
            if value := argument(call, names.index(name) if name in names else None, name):
                given[name] = caller, value
            elif (default := defaults.get(name)) and not is_open and self._outer:
                given[name] = self._outer, default
        return given


def _stores_in(scope: ScopeNode) -> dict[str, list[ast.Name]]:
    if scope not in _stores:
        stores = defaultdict(list)
        pending: list[ast.AST] = list(scope.body)
        while pending:
            node = pending.pop()
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                stores[node.id].append(node)
            elif not isinstance(node, FunctionNode | ast.ClassDef):
                pending += ast.iter_child_nodes(node)
        _stores[scope] = dict(stores)
    return _stores[scope]


def _are_comparable(kind: type, left: object, right: object) -> bool:
    if kind is ast.In:
        return isinstance(right, list | tuple) or (isinstance(right, set | str) and isinstance(left, str))
    return isinstance(left, int | float) and isinstance(right, int | float)
