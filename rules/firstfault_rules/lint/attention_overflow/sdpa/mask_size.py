"""Keeps SDPA's mask smaller than the scores. One as large would cost the memory that SDPA is there to save."""

import ast

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import Operation, literal, spread_out
from firstfault_engine.analysis.operator_table import CASTS
from firstfault_engine.fixes.rewriting.unavailable import require
from firstfault_rules.lint.attention_overflow.sdpa.chain import Chain, Ending, Step
from firstfault_rules.lint.attention_overflow.sdpa.layout import Layout
from firstfault_rules.lint.attention_overflow.shapes.inference import Shapes, as_called
from firstfault_rules.lint.attention_overflow.shapes.sizes import ONE, are_equal, broadcast, product

TOO_LARGE = "it would need a mask as large as the scores"

_SAME_IN_EACH_MATRIX = CASTS | {"tril", "triu", "bool", "logical_not", "neg"}


def take_out_reshapes(def_use: DefUse, chain: Chain, ending: Ending, layout: Layout) -> list[ast.expr]:
    """Returns the two sizes, where the scores' first axis is split to meet the masks: q, k and v are split so."""
    reshapes = chain.of_kind("reshape")
    if not reshapes:
        return []
    splits = [spread_out(step.operation.args[1:])[:-2] for step in reshapes[::2]]
    is_one_split = len({tuple(map(ast.dump, sizes)) for sizes in splits}) == 1 and len(splits[0]) == 2
    kinds = [step.kind for step in chain.of_kind("reshape", "bias", "fill")]
    are_inside = all(kinds[:place].count("reshape") % 2 for place, kind in enumerate(kinds) if kind != "reshape")
    are_batched = {chain.product.operation.name, ending.product.operation.name} <= {"bmm", "baddbmm"}
    is_plain = not layout.is_turned and not any(step.is_indexed for step in chain.steps)
    require(is_one_split and are_inside and are_batched and is_plain, TOO_LARGE)
    if all(step.conditions for step in reshapes):  # the split must then be shown to fit in the other branch too
        shapes = Shapes(def_use)
        require(are_equal(product(map(shapes.number, splits[0])), shapes.shape(layout.query.node).sizes[-3]), TOO_LARGE)
    chain.steps = [step for step in chain.steps if step.kind != "reshape"]
    return splits[0]


def check_merged_size(def_use: DefUse, chain: Chain, ndim: int | None) -> None:
    """Raises FixUnavailable if the masks together have all of the scores' axes, and none has by itself."""
    masks = chain.of_kind("bias", "fill")
    if len(masks) > 1 and ndim and ndim > 2:
        shapes = as_called(def_use, chain.product.node, ndim)
        parts = [shapes.shape(step.operand) for step in masks if step.operand and not step.is_indexed]
        parts = [part for part in parts if not part.is_open]
        are_full = [len(shape.sizes) >= ndim and ONE not in shape.sizes for shape in (broadcast(parts), *parts)]
        require(not are_full[0] or any(are_full[1:]), "merged into one, the masks would be as large as the scores")


def axes_to_index(step: Step, layout: Layout) -> int:
    """Returns how many axes a mask needs for `scores[index] = fill`.

    Raises FixUnavailable if that differs across the batch.
    """
    parts = step.operand.elts if isinstance(step.operand, ast.Tuple) else [step.operand]
    if literal(parts[0]) is ...:
        is_plain = all(isinstance(part, ast.Slice) or type(literal(part)) is int for part in parts[1:])
        require(is_plain and len(parts) <= 3, TOO_LARGE)
        return 2
    batch = parts[: len(layout.scores) - 2]
    require("..." not in layout.scores and all(part and ast.unparse(part) == ":" for part in batch), TOO_LARGE)
    return len(layout.scores)


def only_makes_mask(def_use: DefUse, chain: Chain, template: Node) -> bool:
    """Whether a tensor like the scores only becomes a mask that is the same in each matrix, so that one will do."""
    masks = {step.operand for step in chain.of_kind("bias", "fill") if not step.is_indexed}
    pending = [template]
    for node in pending:
        for use, operation in def_use.consumers(node):
            outer = def_use.consumer(use)
            if use in masks:
                continue
            if isinstance(outer, ast.Compare) and literal(outer.comparators[0]) is not None:
                following: Node = outer
            elif operation and _keeps_matrices_alike(def_use, operation, use):
                following = operation.node
            else:
                return False
            pending += [] if following in pending else [following]
    return True


def _keeps_matrices_alike(def_use: DefUse, operation: Operation, use: ast.expr) -> bool:
    if operation.name in ("mul", "sub"):
        return any(map(def_use.numbers, operation.args))
    return operation.name in _SAME_IN_EACH_MATRIX and use is operation.subject
