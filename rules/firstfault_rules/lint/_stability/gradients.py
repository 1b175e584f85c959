"""Tells whether a formula is a part of training, and whether its gradient comes from a loss."""

import ast
import re
from collections.abc import Iterator

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import all_callers, received, stored_as
from firstfault_engine.analysis.module import FunctionNode, last_name
from firstfault_engine.analysis.operator_table import INTEGER_CASTS, OPERATORS, SHAPE_READS, SYNONYMS
from firstfault_rules.lint._stability.steps import Step

_LOSS = re.compile(r"(?i)loss|criterion|penalty|objective|regulari[sz]|training_step")
_REPORTING = re.compile(r"(?i)metric|accuracy|(?:^|_)(?:eval|evaluate|evaluation|validate|validation|test|plot)(?:_|$)")
_WITHOUT_AUTOGRAD = ("Optimizer", "Function", "Metric")
_STOPS = SHAPE_READS | INTEGER_CASTS | {"detach", "dtype", "backward"}
_MAX_CALLERS = 3


def is_differentiated(step: Step) -> bool:
    """Whether it runs on tensors with gradients on, and in no metric, test or optimizer."""
    return not is_beside_training(step) and any(way.records_gradients for way in step.evaluations())


def is_beside_training(step: Step) -> bool:
    scopes = _scopes(step.def_use, step.node)
    bases = (last_name(base) for scope in scopes if isinstance(scope, ast.ClassDef) for base in scope.bases)
    is_metric = "metrics" in step.def_use.module.path.parts[-2:-1] and not _is_offered_as_loss(step.def_use)
    is_named = is_metric or any(_REPORTING.search(scope.name) for scope in scopes)
    is_reporting = is_named and not is_in_loss(step.def_use, step.node)
    return is_reporting or any(base in _WITHOUT_AUTOGRAD for base in bases) or step.def_use.context.is_test


def is_in_loss(def_use: DefUse, node: ast.AST) -> bool:
    """Whether a function or class around it is named a loss."""
    return any(_LOSS.search(scope.name) for scope in _scopes(def_use, node) if scope.name != "__init__")


def feeds_loss(def_use: DefUse, value: Node, callers: int = _MAX_CALLERS) -> bool:
    """Whether a gradient can come back to this value from `backward`, or from something that is named a loss."""
    seen: set[ast.AST] = set()
    starts = [(def_use, value)]
    for depth in range(callers + 1):
        results: list[tuple[DefUse, ast.expr]] = []
        for owner, start in starts:
            for node in _passed_on(owner, start, seen):
                if _is_taken_as_loss(owner, node):
                    return True
                results += ((owner, use) for use in owner.uses(node) if isinstance(owner.consumer(use), ast.Return))
        starts = [
            (caller, found)
            for owner, result in (results if depth < callers else ())
            for caller, call in all_callers(owner, result)
            for found in received(owner, result, caller, call)
        ]
    return False


def _passed_on(def_use: DefUse, value: Node, seen: set[ast.AST]) -> Iterator[Node]:
    """Yields a value, and what its function computes from it with gradients. Each node comes once."""
    pending = [value]
    for node in pending:
        if node not in seen:
            seen.add(node)
            yield node
            for use, operation in def_use.consumers(node):
                following = None if operation and _stops_gradient(operation.name) else def_use.consumer(use)
                if isinstance(following, ast.BinOp | ast.UnaryOp | ast.Call | ast.Subscript | ast.AugAssign):
                    pending.append(following)


def _is_taken_as_loss(def_use: DefUse, node: Node) -> bool:
    for use in def_use.uses(node):
        match def_use.consumer(use):
            case ast.Call() as call if last_name(call) == "backward" or _LOSS.search(last_name(call)):
                return True
            case ast.Return() if is_in_loss(def_use, use):
                return True
            case ast.AugAssign(target=target) if _LOSS.search(last_name(target)):
                return True
    return isinstance(node, ast.expr) and _is_stored_as_loss(def_use, node)


def _is_offered_as_loss(def_use: DefUse) -> bool:
    """Whether a file of metrics has a loss too, which may share their code."""
    return any(
        _LOSS.search(node.name) for node in def_use.module.tree.body if isinstance(node, FunctionNode | ast.ClassDef)
    )


def _is_stored_as_loss(def_use: DefUse, node: ast.expr) -> bool:
    is_whole = getattr(def_use.module.statement_of(node), "value", None) is node
    if not is_whole or not any(map(_LOSS.search, stored_as(def_use, node))):
        return False
    uses = [operation for _, operation in def_use.consumers(node)]
    return not uses or not all(use and use.name != "backward" and _stops_gradient(use.name) for use in uses)


def _stops_gradient(name: str) -> bool:
    known = OPERATORS.get(SYNONYMS.get(name, name))
    is_counted = known is not None and known.result in ("integers", "plain")
    return name in _STOPS or is_counted or name.startswith(("numpy.", "math.", "builtins.float", "builtins.print"))


def _scopes(def_use: DefUse, node: ast.AST) -> list[FunctionNode | ast.ClassDef]:
    return [outer for outer in def_use.module.ancestors(node) if isinstance(outer, FunctionNode | ast.ClassDef)]
