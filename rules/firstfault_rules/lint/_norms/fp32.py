"""The safe fix: the statistic in fp32, and the normalised tensor cast back."""

import ast

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import Operation
from firstfault_engine.analysis.def_use.products import product_at
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import VIEWS
from firstfault_engine.fixes.rewriting.autocast_off import name_operands, without_autocast
from firstfault_engine.fixes.rewriting.proof import cut_out
from firstfault_engine.fixes.rewriting.rewrite import Rewrite
from firstfault_engine.fixes.rewriting.unavailable import offered_as, require
from firstfault_engine.fixes.rewriting.upcasting import (
    cast_to,
    is_path,
    model_of_cast,
    tensor_of,
    upcast,
    wide_dtype,
    widen_cast,
)
from firstfault_engine.model.findings import Fix, InputRole, Offer
from firstfault_rules.lint._norms.spread import Spread
from firstfault_rules.lint._norms.statistics import (
    DOT_PRODUCTS,
    Norm,
    Square,
    is_of_tensor,
)

_TITLE = "Compute the statistic in fp32"


def fp32_variance_fix(def_use: DefUse, norm: Norm, squares: list[Square]) -> Offer:
    """Returns the fix that computes a norm's statistic in fp32.

    Where the root cannot be followed to all of its uses, it is cast back itself, if it is sure to fit.
    """
    fix = _statistic_in_fp32(def_use, norm, squares, ends_at_root=False)
    if not isinstance(fix, Fix) and _root_fits(def_use, norm, squares):
        return _statistic_in_fp32(def_use, norm, squares, ends_at_root=True)
    return fix


def _root_fits(def_use: DefUse, norm: Norm, squares: list[Square]) -> bool:
    """Whether the root fits fp16. The root of a mean is no larger than the values, which the root of a sum may be."""
    steps = [[use for _, use in def_use.consumers(square.node)] for square in squares if square.operation.name != "var"]
    are_means = all(use and use.name in ("mean", "nanmean") for uses in steps for use in uses)
    return are_means and norm.root.name == "sqrt" and not norm.root.in_place and not norm.earlier_roots


@offered_as(_TITLE)
def _statistic_in_fp32(def_use: DefUse, norm: Norm, squares: list[Square], ends_at_root: bool) -> Fix:
    rewrite = Rewrite(def_use, squares[0].node)
    spread = Spread(rewrite, norm, squares, ends_at_root)
    spread.run()
    steps = filter(None, map(def_use.operation, spread.wide))
    reads_as_numpy = isinstance(norm.root.node, ast.BinOp) and any("axis" in step.keywords for step in steps)
    may_be_complex = any(_is_part_of_complex(def_use, square.operand) for square in squares)
    is_assumed = def_use.context.precision(squares[0].node).is_assumed
    require(
        not (is_assumed and (reads_as_numpy or may_be_complex)), "what is normalised may be a numpy array or complex"
    )
    for square in squares:
        require(len(norm.squares) == 1 or is_of_tensor(def_use, square), "what is squared may be a plain number")
        upcast_square(rewrite, square)
    result = spread.results[0] if spread.results else norm.root.node
    roles: dict[ast.expr, InputRole] = {tensor_of(def_use, square.operand): "activation" for square in squares[:1]}
    return Fix(
        id="fp32-variance",
        title=_TITLE,
        safety="safe",
        edits=rewrite.edits(),
        proof=cut_out(rewrite, spread.wide, result, roles),
    )


@offered_as("Cast down after normalising")
def late_cast_fix(def_use: DefUse, norm: Norm, cast: Operation) -> Fix:
    """Returns the fix for a statistic that is fp32 already, and is cast down before its root."""
    assert isinstance(cast.node, ast.expr)
    model = require(model_of_cast(def_use, cast), "the cast does not simply take the dtype of one tensor")
    is_there = is_path(model) and def_use.is_unchanged(model, def_use.module.statement_of(cast.node))
    require(is_there, "the tensor whose dtype the cast takes is no longer at hand")
    rewrite = Rewrite(def_use, cast.node)
    widen_cast(rewrite, cast)
    Spread(rewrite, norm, [Square(cast, cast.node, model)]).run()
    return Fix(id="fp32-variance", title="Cast down after normalising", safety="safe", edits=rewrite.edits())


def _is_part_of_complex(def_use: DefUse, operand: ast.expr) -> bool:
    """Whether it comes from a complex tensor.

    A cast back to the dtype of `z.abs()` would drop the imaginary part of what is normalised.
    """
    origins = filter(None, def_use.origins(operand, VIEWS))
    return any(last_name(origin) in ("abs", "real", "imag", "view_as_real") for origin in origins)


def upcast_square(rewrite: Rewrite, square: Square) -> None:
    require(not square.operation.in_place, "the input is squared in place")
    if square.operation.name in DOT_PRODUCTS:
        require(is_path(tensor_of(rewrite.def_use, square.operand)), "the input of the dot product has no variable")
        product = product_at(rewrite.def_use, square.node)
        sides = [product.left, product.right] if product else square.operation.args[:2]
        require(len(sides) == 2, "an operand of the dot product is passed by keyword")
        name_operands(rewrite, square.node, dict.fromkeys(sides, "hidden"))
        upcast(rewrite, sides)
        without_autocast(rewrite, square.node, sides, "squares")
        return
    cast_to(rewrite, square.operand, wide_dtype(rewrite, [square.operand]))
    if square.operation.name == "mul":
        rewrite.replace_with_primary(square.node, square.operand, ".square()")
