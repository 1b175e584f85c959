"""Adapts SDPA's result to the code that took the old product."""

import ast

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import caller_elsewhere, calls_of, helper_of, received
from firstfault_engine.analysis.def_use.operations import Operation, literal
from firstfault_engine.analysis.operator_table import ARITHMETIC, CASTS, SHAPE_READS, TRANSPOSES, VIEWS
from firstfault_rules.lint.attention_overflow.sdpa.chain import Ending
from firstfault_rules.lint.attention_overflow.sdpa.layout import Layout, turned

SHARING = VIEWS - {"clone", "repeat", "repeat_interleave", "pad", "tril", "triu", "gather", "index_select"}
_ANY_STRIDES = SHAPE_READS | {"reshape", "flatten", "contiguous", "rearrange", "layer", "linear", "sum", "mean", "cat"}


def result_calls(def_use: DefUse, ending: Ending, layout: Layout) -> str:
    """Returns calls that give the result the old axes, its strides if a `view` needs them, and memory of its own."""
    turn = turned("x", layout.result, layout.wanted_result)[1:]
    copy = ".clone()" if _is_overwritten(def_use, ending.product.node, ending.product.node, set()) else ""
    if not _may_be_viewed(def_use, ending.product.node, set()):
        return copy + turn
    is_turned_last = ending.product.pattern is not None and ending.weights is ending.product.left
    return copy + (f".contiguous(){turn}" if is_turned_last else f"{turn}.contiguous()")


def _may_be_viewed(def_use: DefUse, node: Node, seen: set[Node]) -> bool:
    """Whether the result may meet a `view`.

    A product is contiguous, but SDPA's result takes the strides of the queries, and `view` can then fail.
    """
    seen.add(node)
    for _, operation in def_use.consumers(node):
        if operation is None:
            return True
        keeps_strides = operation.name in TRANSPOSES | CASTS | ARITHMETIC | {"dropout", "squeeze", "unsqueeze"}
        if keeps_strides and operation.node not in seen and _may_be_viewed(def_use, operation.node, seen):
            return True
        if not keeps_strides and operation.name not in _ANY_STRIDES:
            return True
    return False


def _is_overwritten(def_use: DefUse, node: Node, reached: ast.expr, seen: set[Node]) -> bool:
    """Whether the result is changed in place.

    A fused kernel's backward pass needs its result, unlike a product's. The callers are those of `reached`.
    """
    if node in seen:
        return False
    seen.add(node)
    for use, operation in def_use.consumers(node):
        outer = def_use.consumer(use)
        following: list[tuple[DefUse, Node, ast.expr]] = []
        if operation and use is operation.subject:
            if _works_in_place(operation):
                return True
            if operation.name in SHARING | CASTS | {"dropout", "identity", "chunk", "split"}:
                following = [(def_use, operation.node, reached)]
        elif isinstance(outer, ast.Return) and (function := def_use.module.function_of(outer)):
            callers = [*((def_use, call) for call in calls_of(def_use, function)), *caller_elsewhere(def_use, reached)]
            following = [(there, each, call) for there, call in callers for each in received(def_use, use, there, call)]
        elif helper := helper_of(def_use, outer):
            parameters = (parameter for parameter, value in helper.arguments().items() if value is use)
            following = [(helper.def_use, name, name) for parameter in parameters for name in parameter.uses]
        if any(_is_overwritten(*each, seen) for each in following):
            return True
    return False


def _works_in_place(operation: Operation) -> bool:
    calls = [node for node in (operation.node, *operation.layers) if isinstance(node, ast.Call)]
    switches = [keyword.value for call in calls for keyword in call.keywords if keyword.arg == "inplace"]
    is_switched_on = any(literal(call.args[-1]) is True for call in operation.layers if call.args)  # `nn.ReLU(True)`
    return operation.in_place or is_switched_on or any(literal(switch) is not False for switch in switches)
