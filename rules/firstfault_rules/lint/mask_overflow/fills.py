"""Finds the places where a constant is written into a tensor."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import stored_as
from firstfault_engine.analysis.def_use.kinds import (
    defaults_of,
    kind_of,
)
from firstfault_engine.analysis.def_use.operations import Operation, literal
from firstfault_engine.analysis.operator_table import ARITHMETIC, CASTS, PRODUCTS, VIEWS
from firstfault_engine.analysis.precision import FP16_MAX
from firstfault_engine.analysis.ranges import MASK

# Where each operation takes its value. These raise; the others below turn it into an infinity.
FILLS = {
    "masked_fill": (2, "value"), "fill": (1, "value"), "index_fill": (3, "value"), "fill_diagonal": (1, "fill_value"),
    "full": (1, "fill_value"), "full_like": (1, "fill_value"), "new_full": (2, "fill_value"), "pad": (3, "value"),
    "scatter": (3, "value"),
}  # fmt: skip
_WRAPPERS = ("tensor", "scalar_tensor", "as_tensor", "new_tensor")
MASKINGS = ("masked_fill", "where", "setitem")


class Fill(NamedTuple):
    operation: Operation
    value: ast.expr
    tensor: ast.expr | None  # it has the dtype that must hold the value, unless the operation names one
    is_wrapped: bool = False  # the value first becomes a tensor of its own, whose dtype may hold less
    stored: ast.expr | None = None  # the value is a tensor that was made elsewhere, of this number
    is_on_scores: bool = False  # it is a mask that is added to attention scores


def find_fills(def_use: DefUse) -> Iterator[Fill]:
    """Yields each place where a value is written into a tensor, with the number that a wrapping tensor holds."""
    for found in _candidates(def_use):
        value = _unwrapped(def_use, found.value)
        stored = _stored_number(def_use, value) if value is found.value else None
        yield found._replace(value=value, is_wrapped=value is not found.value, stored=stored)


def _candidates(def_use: DefUse) -> Iterator[Fill]:
    module = def_use.module
    for operation in filter(None, map(def_use.operation, module.calls(*FILLS, *(f"{name}_" for name in FILLS)))):
        if operation.name in FILLS and (value := operation.argument(*FILLS[operation.name])):
            yield Fill(operation, value, None if operation.name == "full" else operation.subject)
    for operation in filter(None, map(def_use.operation, module.calls("where"))):
        if operation.name == "where" and len(operation.args) == 3:
            one, other = operation.args[0 if operation.is_method else 1], operation.args[2]
            yield from (
                Fill(operation, value, kept)
                for value, kept in ((other, one), (one, other))
                if literal(kept) is None and not def_use.parameter(value)
            )
    for operation in filter(None, map(def_use.operation, module.calls(*_WRAPPERS))):
        model = operation.subject if operation.name == "new_tensor" else None
        value = operation.argument(1 if model else 0)
        if value and _is_reported_where_made(def_use, operation):
            yield Fill(operation, value, model)
    for operation in filter(None, map(def_use.operation, module.calls("clamp", "clamp_min", "clip"))):
        floor = operation.argument(1, "min")
        if (
            floor
            and operation.args
            and _is_written_out(floor, set())
            and "log" in {s.name for s in def_use.sources(operation.args[0])}
        ):
            yield Fill(operation, floor, operation.subject)  # it stands in for log(0)
    large = _names_of_large_numbers(def_use)
    for statement in module.nodes(ast.Assign):
        target = statement.targets[0]
        if isinstance(target, ast.Subscript) and (_is_written_out(statement.value, large) or _is_huge(statement.value)):
            store = def_use.operation(target)
            if store and literal(target.slice) is None and not _may_be_array(def_use, target.value):
                yield Fill(store, statement.value, target.value)
    for node in module.nodes(ast.BinOp):
        if isinstance(node.op, ast.Mult):
            for value, mask in ((node.right, node.left), (node.left, node.right)):
                is_mask = _is_written_out(value, large) or _is_penalty(def_use, node, value, mask)
                if is_mask and (term := def_use.operation(node)) and _is_added_mask(def_use, node, mask):
                    yield Fill(term, value, mask, is_on_scores=_is_added_to_scores(def_use, node))
    for update in module.nodes(ast.AugAssign):
        is_shifted = isinstance(update.op, ast.Add | ast.Sub) and isinstance(update.target, ast.Subscript)
        if is_shifted and _is_huge(update.value) and (shift := def_use.operation(update)):
            yield Fill(shift, update.value, def_use.root(update.target))


def _unwrapped(def_use: DefUse, value: ast.expr) -> ast.expr:
    """The number in `torch.tensor(-1e9).to(x)`."""
    wrapper = def_use.operation(def_use.root(value, CASTS | {"cuda"}))
    if wrapper is None or wrapper.name not in _WRAPPERS:
        return value
    return wrapper.argument(1 if wrapper.name == "new_tensor" else 0) or value


def _stored_number(def_use: DefUse, value: ast.expr) -> ast.expr | None:
    """The number in a buffer or variable that was made as `torch.tensor(-1e9)`."""
    match def_use.origins(value, CASTS | {"Buffer", "Parameter"}):
        case [ast.Call() as made] if (wrapper := def_use.operation(made)) and wrapper.name in _WRAPPERS:
            return None if _is_reported_where_made(def_use, wrapper) else _unwrapped(def_use, made)
    return None


def _is_reported_where_made(def_use: DefUse, made: Operation) -> bool:
    """Whether it is given a variable and the dtype of what it fills.

    One that is made in line is reported with its fill.
    """
    is_named = isinstance(def_use.module.parent(made.node), ast.Assign)
    return is_named and (made.name == "new_tensor" or "dtype" in made.keywords) and _is_filled_in(def_use, made)


def _may_be_array(def_use: DefUse, target: ast.expr) -> bool:
    """Whether it may be a numpy array. Indexed assignment looks alike, and a class may be handed `numpy` or `cupy`."""
    dtypes = (made.keywords.get("dtype") for made in def_use.sources(target, VIEWS | {"setitem"}))
    return any((def_use.module.qualified(dtype) or "").startswith("numpy.") for dtype in dtypes if dtype)


def _is_filled_in(def_use: DefUse, made: Operation) -> bool:
    return any(use and use.name in MASKINGS for _, use in def_use.consumers(made.node))


def _names_of_large_numbers(def_use: DefUse) -> set[str]:
    """The variables, attributes and parameters to which this file gives a literal below the range of fp16."""
    names = set()
    for node in def_use.module.nodes(ast.UnaryOp):
        if isinstance(number := literal(node), int | float) and number < -FP16_MAX:
            signature = def_use.module.parent(node)
            if isinstance(signature, ast.arguments):
                names |= {arg.arg for arg, default in defaults_of(signature).items() if default is node}
            elif getattr(signature, "value", None) is node:
                names.update(stored_as(def_use, node))
    return names


def _is_written_out(node: ast.expr, large: set[str]) -> bool:
    """Whether it is a large negative number or a named constant, and so worth a closer look."""
    if isinstance(number := literal(node), int | float):
        return number < -FP16_MAX
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        node = node.operand
        if isinstance(node, ast.BinOp):  # -(2**32)
            return literal(node.left) is not None and literal(node.right) is not None
    name = node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
    is_telling = name in ("min", "max") or "inf" in name.split("_") or "neg" in name
    return is_telling or (name.isupper() and len(name) > 2) or (bool(name) and name in large)


def _is_huge(node: ast.AST | None) -> bool:
    return isinstance(number := literal(node), float) and abs(number) > FP16_MAX


def _is_penalty(def_use: DefUse, term: ast.expr, value: ast.expr, mask: ast.expr) -> bool:
    """Whether a large positive number hides something, as in `logits - 1e30 * mask` and `distances + eye * 1e9`."""
    match def_use.module.parent(term):
        case ast.BinOp(op=ast.Sub(), right=penalty) | ast.AugAssign(op=ast.Sub(), value=penalty) if penalty is term:
            return any(map(_is_huge, def_use.origins(value)))
        case ast.BinOp(op=ast.Add()) | ast.AugAssign(op=ast.Add()) if any(map(_is_huge, def_use.origins(value))):
            return def_use.context.precision(mask).range[:3] == MASK[:3]
    return _is_huge(value) and def_use.name_of(mask) in ("ones", "ones_like", "new_ones")


def _is_added_mask(def_use: DefUse, term: Node, mask: ast.expr) -> bool:
    scalings = ("mul", "div", "exp", "scaled_dot_product_attention")
    return not kind_of(def_use, mask) and not any(use.name in scalings for use in _uses_after_moving(def_use, term))


def _is_added_to_scores(def_use: DefUse, term: Node) -> bool:
    addends = (arg for use in _uses_after_moving(def_use, term) if use.name in ("add", "sub") for arg in use.args)
    return any(
        source.name in PRODUCTS for arg in addends for source in def_use.sources(arg, VIEWS | CASTS | ARITHMETIC)
    )


def _uses_after_moving(def_use: DefUse, term: Node) -> list[Operation]:
    """Returns the operations that take a term, also after a `.to()`."""
    uses = [use for _, use in def_use.consumers(term) if use]
    return [*uses, *(later for use in uses if use.name == "to" for _, later in def_use.consumers(use.node) if later)]
