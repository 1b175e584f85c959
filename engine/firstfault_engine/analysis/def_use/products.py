"""Finds matrix products in all their spellings."""

import ast
from dataclasses import dataclass

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import Operation, spread_out
from firstfault_engine.analysis.operator_table import PRODUCTS


@dataclass(eq=False)
class Product:
    operation: Operation
    node: ast.expr
    left: ast.expr
    right: ast.expr
    pattern: ast.expr | None = None  # of an einsum
    addend: ast.expr | None = None  # of a baddbmm, an addmm or a linear
    weight: ast.expr | None = None  # between the operands of a bilinear einsum


def find_products(def_use: DefUse) -> list[Product]:
    """Returns the module's products of two tensors, in source order."""
    module = def_use.module
    operators = [node for node in module.nodes(ast.BinOp) if isinstance(node.op, ast.MatMult)]
    found = (product_at(def_use, node) for node in [*operators, *module.calls(*PRODUCTS, "contract")])
    return sorted(filter(None, found), key=lambda product: (product.node.lineno, product.node.col_offset))


def product_at(def_use: DefUse, node: Node | None) -> Product | None:
    operation = def_use.operation(node)
    if operation is None or operation.name not in PRODUCTS or not isinstance(node, ast.expr):
        return None
    pattern = addend = None
    operands: list[ast.expr | None]
    if operation.name == "einsum" and len(operation.args) > 1:
        is_pattern_last = isinstance(operation.args[-1], ast.Constant | ast.JoinedStr) or (
            isinstance(node, ast.Call) and def_use.module.qualified(node.func) == "einops.einsum"
        )
        pattern = operation.args[-1 if is_pattern_last else 0]
        operands = [*spread_out([arg for arg in operation.args if arg is not pattern])]
    elif operation.name in ("baddbmm", "addmm"):
        addend = operation.subject
        operands = [operation.argument(1, "batch1", "mat1"), operation.argument(2, "batch2", "mat2")]
    else:
        operands = [operation.subject, operation.argument(1, "other", "mat2")]
    match operands:
        case [ast.expr() as left, ast.expr() as right] if not any(isinstance(x, ast.Starred) for x in operands):
            return Product(operation, node, left, right, pattern, addend)
    return None
