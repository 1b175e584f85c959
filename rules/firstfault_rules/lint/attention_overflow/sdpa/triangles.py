"""Recognises causal masks, however they are spelled."""

import ast
from typing import NamedTuple

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import Operation, literal
from firstfault_engine.analysis.operator_table import CASTS
from firstfault_rules.lint._attention.fill_values import hides_key
from firstfault_rules.lint.attention_overflow.sdpa.chain import Step
from firstfault_rules.lint.attention_overflow.shapes.operations import SUBSEQUENT_MASK

_SAME_TRIANGLE = CASTS | {"view", "reshape", "unsqueeze", "bool", "expand", "contiguous", "cuda", "byte", "long", "int"}
_ONES, _ZEROS = {"ones", "ones_like", "new_ones"}, {"zeros", "zeros_like", "new_zeros"}
# Of `row OP column`: whether it holds below the diagonal, and the last diagonal on that side of the border.
_ORDERS: dict[type, tuple[bool, int]] = {
    ast.GtE: (True, 0), ast.Gt: (True, -1), ast.Lt: (False, 0), ast.LtE: (False, -1)
}  # fmt: skip
_MAX_STEPS = 32


class Triangle(NamedTuple):
    """A mask that shows each query the keys from the first up to a diagonal."""

    matrix: Node  # where it is made, before any slicing
    diagonal: int  # 0 where a query sees itself and nothing later


def triangle_of(def_use: DefUse, step: Step) -> Triangle | None:
    if step.operand is None or step.is_indexed or (step.kind == "bias" and step.is_inverse):
        return None
    found = _of_bias(def_use, step.operand) if step.kind == "bias" else _of_mask(def_use, step.operand, step.is_inverse)
    return found if found and found.diagonal >= 0 else None


def _of_mask(def_use: DefUse, mask: ast.expr | None, is_kept: bool) -> Triangle | None:
    """Returns the triangle that a mask is. `is_kept` says that the mask is true where a key takes part."""
    for _ in range(_MAX_STEPS):
        node = _made_at(def_use, mask)
        operation = def_use.operation(node)
        match node:
            case ast.Compare(ops=[ast.Eq() | ast.NotEq() as test], comparators=[value]) if literal(value) in (0, 1):
                mask, is_kept = node.left, is_kept == (bool(literal(value)) == isinstance(test, ast.Eq))
            case ast.Compare(ops=[test], comparators=[right]) if type(test) in _ORDERS:
                return _of_positions(def_use, node, right, is_kept)
            case _ if operation and operation.name == "logical_not":
                mask, is_kept = operation.subject, not is_kept
            case _ if operation and operation.name == "sub" and literal(operation.subject) == 1:
                mask, is_kept = operation.argument(1), not is_kept
            case _ if operation and operation.name == ("tril" if is_kept else "triu"):
                return _cut(operation) if def_use.name_of(_made_at(def_use, operation.subject)) in _ONES else None
            case _:
                break
    return None


def _of_bias(def_use: DefUse, bias: ast.expr) -> Triangle | None:
    operation = def_use.operation(_made_at(def_use, bias))
    if operation and operation.name == SUBSEQUENT_MASK and not operation.is_method:
        return Triangle(operation.node, 0)
    inner = def_use.operation(_made_at(def_use, operation.subject)) if operation else None
    if operation is None or inner is None:
        return None
    if operation.name == "triu" and inner.name in ("full", "full_like", "new_full"):
        fill = inner.argument(2 if inner.name == "new_full" else 1, "fill_value")
        return _cut(operation) if hides_key(def_use, fill) else None
    if operation.name == "masked_fill" and inner.name in _ZEROS and hides_key(def_use, operation.argument(2, "value")):
        return _of_mask(def_use, operation.argument(1, "mask"), is_kept=False)
    return None


def _cut(operation: Operation) -> Triangle | None:
    diagonal = literal(operation.argument(1, "diagonal") or ast.Constant(0))
    return Triangle(operation.node, diagonal - (operation.name == "triu")) if isinstance(diagonal, int) else None


def _of_positions(def_use: DefUse, test: ast.Compare, right: ast.expr, is_kept: bool) -> Triangle | None:
    """Returns the triangle of a comparison such as `positions[:, None] >= positions`."""
    axes = [_axis_counted(def_use, side) for side in (test.left, right)]
    is_below, diagonal = _ORDERS[type(test.ops[0])]
    if axes == [-1, -2]:
        is_below, diagonal = not is_below, -1 - diagonal
    return Triangle(test, diagonal) if {*axes} == {-1, -2} and is_below == is_kept else None


def _axis_counted(def_use: DefUse, positions: ast.expr) -> int | None:
    """The axis along which it counts from 0."""
    origins = def_use.origins(positions)
    operation = def_use.operation(origins[0]) if len(origins) == 1 else None
    axis: int | None = -1
    if operation and operation.name in ("getitem", "unsqueeze") and len(operation.args) == 2:
        index = ast.unparse(operation.args[1]).strip("()")
        spellings = {"getitem": (":, None", "None", "None, :"), "unsqueeze": ("1", "0", "-2")}[operation.name]
        is_column = index == spellings[0] or (operation.name, index) == ("unsqueeze", "-1")
        axis = -2 if is_column else -1 if index in spellings else None
        origins = def_use.origins(operation.args[0])
        operation = def_use.operation(origins[0]) if len(origins) == 1 else None
    is_count = operation and operation.name == "arange" and len(operation.args) == 1
    return axis if operation and is_count and operation.keywords.keys() <= {"device"} else None


def _made_at(def_use: DefUse, node: Node | None) -> Node | None:
    """Follows it back through what keeps its top left corner in place."""
    for _ in range(_MAX_STEPS):
        origins = def_use.origins(node, _SAME_TRIANGLE) if node else []
        node = origins[0] if len(origins) == 1 else None
        operation = def_use.operation(node)
        if not operation or operation.name != "getitem" or not _keeps_corner(operation.args[1]):
            return node
        node = operation.subject
    return None


def _keeps_corner(index: ast.expr) -> bool:
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    return all(
        not (part.lower or part.step) if isinstance(part, ast.Slice) else getattr(part, "value", 0) in (None, ...)
        for part in parts
    )
