"""Merges the masks and biases of a chain into the one `attn_mask` that SDPA takes."""

import ast
from collections import defaultdict
from dataclasses import dataclass, field
from functools import reduce

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import Helper, caller_elsewhere
from firstfault_engine.analysis.def_use.ndim import ndim_of
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.operator_table import ARITHMETIC, CASTS, VIEWS
from firstfault_engine.fixes.rewriting.rewrite import Rewrite, as_primary
from firstfault_engine.fixes.rewriting.unavailable import FixUnavailable, require
from firstfault_engine.fixes.rewriting.upcasting import is_path, tensor_of
from firstfault_rules.lint._attention.fill_values import is_finite_fill
from firstfault_rules.lint.attention_overflow.sdpa.chain import Chain, Step
from firstfault_rules.lint.attention_overflow.sdpa.hiding import (
    competes_with_other_masks,
    may_hide_rows,
    survives_scaling,
)
from firstfault_rules.lint.attention_overflow.sdpa.layout import Layout
from firstfault_rules.lint.attention_overflow.sdpa.mask_size import axes_to_index
from firstfault_rules.lint.attention_overflow.sdpa.support import needs_fused_kernel

_FACTORIES = {"zeros", "ones", "full", "empty", "rand", "randn", "eye", "tensor", "linspace"}


@dataclass
class Mask:
    text: str | None = None
    is_bool: bool = False
    is_optional: bool = False  # it may be None
    may_fill_rows: bool = False  # a row may be all finite fill, which gives the mean of the values
    lines: defaultdict[ast.stmt, list[str]] = field(default_factory=lambda: defaultdict(list))  # in place of steps
    opening: tuple[ast.stmt, str] | None = None  # a first value, ahead of a branch


def merge_masks(rewrite: Rewrite, chain: Chain, layout: Layout, query: str, key: str, may_inline: bool) -> Mask:
    """Returns the one mask. With `may_inline`, the masks may be read at the call and not where they were."""
    masks = chain.of_kind("bias", "fill")
    require(
        all(survives_scaling(rewrite.def_use, chain, fill) for fill in chain.of_kind("fill")),
        "the scores are scaled after they are masked, which may let masked keys back in",
    )
    is_turned = layout.masks != layout.scores
    mask = Mask(may_fill_rows=_may_fill_rows(rewrite.def_use, masks, is_turned))
    if not masks:
        return mask
    require(
        not any(competes_with_other_masks(rewrite.def_use, step, masks) for step in masks),
        "its fused kernels give wrong gradients for a query that sees only keys with a huge finite bias",
    )
    require(
        is_turned or not any(_is_vector(rewrite.def_use, chain, step.operand) for step in masks if step.operand),
        "it takes no mask with only one axis",
    )
    steps = [step for step in chain.steps if step.kind in ("bias", "fill") or _rescales_bias(chain, step)]
    first = steps[0]
    needs_shape = any(step.is_indexed for step in steps)
    # To be turned, it must have every axis of the scores.
    needs_axes = is_turned and (bool(first.conditions) or ndim_of(rewrite.def_use, first.operand) != len(layout.masks))
    may_start = not needs_shape and not needs_axes
    if first.conditions and rewrite.def_use.context.project_uses(
        "script"
    ):  # where no variable goes from None to a tensor
        is_as_it_is = len(steps) == 1 and _asked_for_none(rewrite, first) is not None
        may_start &= may_inline and is_as_it_is and not mask.may_fill_rows
    is_all_fills = all(step.kind == "fill" for step in steps)
    mask.is_bool = may_start and is_all_fills and (len(steps) == 1 or not first.conditions)
    mask.is_optional = may_start and bool(first.conditions) and len(steps) == 1
    starts_itself = mask.is_optional or (may_start and not first.conditions and (first.kind != "fill" or mask.is_bool))
    start = _start(rewrite, chain, first, query) if starts_itself else _zeros(rewrite, layout, steps, query, key)
    later = steps[1:] if starts_itself else steps

    optional = _asked_for_none(rewrite, first) if mask.is_optional and not mask.may_fill_rows else None
    if may_inline and optional:
        mask.text = start if start == optional else f"None if {optional} is None else {start}"
        return mask
    if may_inline and not needs_shape and not any(step.conditions for step in steps):
        mask.text = whole = reduce(
            lambda text, step: _applied(rewrite, chain, step, text, mask.is_bool, query), later, start
        )
        if not later or rewrite.lines.fits(first.statement, f"{rewrite.lines.unit}attn_mask={whole},"):
            if mask.may_fill_rows:
                mask.text = rewrite.names.fresh("attn_mask", "sdpa_mask")
                mask.lines[steps[-1].statement].append(f"{mask.text} = {whole}")
            return mask

    mask.text = name = rewrite.names.fresh("attn_mask", "sdpa_mask")
    if mask.is_optional or not starts_itself:
        opening = f"{name} = {None if mask.is_optional else start}"
        mask.opening = (first.conditions[0].statement if first.conditions else first.statement), opening
    if starts_itself:
        mask.lines[first.statement].append(f"{name} = {start}")
    for step in later:
        mask.lines[step.statement].append(_update(rewrite, chain, step, name, mask.is_bool, query))
    return mask


def opening_full_rows(rewrite: Rewrite, mask: Mask, query: str) -> list[str]:
    """Returns lines that make a fully masked row give the mean of the values, as the finite fill did, and not zeros."""
    rows = rewrite.names.fresh("empty_rows", "fully_masked")
    if mask.is_bool:
        found, opened = f"~{mask.text}.any(dim=-1, keepdim=True)", f"{mask.text} | {rows}"
    else:
        found, opened = f"{mask.text}.isneginf().all(dim=-1, keepdim=True)", f"{mask.text}.masked_fill({rows}, 0)"
    lines = [
        "# A query with every key masked attends to all of them equally.",
        f"{rows} = {found}",
        f"{query}, {mask.text} = {query}.masked_fill({rows}, 0), {opened}",
    ]
    return (
        [f"if {mask.text} is not None:", *(rewrite.lines.unit + line for line in lines)] if mask.is_optional else lines
    )


def _start(rewrite: Rewrite, chain: Chain, first: Step, query: str) -> str:
    return _kept(rewrite, first) if first.kind == "fill" else _term(rewrite, chain, first, query)


def _zeros(rewrite: Rewrite, layout: Layout, steps: list[Step], query: str, key: str) -> str:
    """A mask that hides nothing, with as many of the scores' axes as the steps need."""
    if layout.masks != layout.scores:
        tensor = tensor_of(rewrite.def_use, layout.query.node)
        require(is_path(tensor), "the queries are not in a variable, and the mask needs their dtype")
        return f"{ast.unparse(tensor)}.new_zeros({', '.join('1' for axis in layout.masks if axis != '...')})"
    axes = max((axes_to_index(step, layout) for step in steps if step.is_indexed), default=None)
    leading = "1" if axes is None else f"{'1, ' * (axes - 2)}{query}.size(-2)"  # only an assignment cannot broadcast
    return f"{query}.new_zeros({leading}, {key}.size(-2))"


def _update(rewrite: Rewrite, chain: Chain, step: Step, mask: str, is_bool: bool, query: str) -> str:
    """The line that applies one more step to the mask's variable."""
    if step.is_indexed:
        index = ast.unparse(step.operation.node).partition("[")[2]
        return f'{mask}[{index} = {rewrite.names.builtin("float")}("-inf")'
    return f"{mask} = {_applied(rewrite, chain, step, mask, is_bool, query)}"


def _is_vector(def_use: DefUse, chain: Chain, mask: ast.expr) -> bool:
    """Whether it has one axis, by its own code, or by what the caller that brings fp16 passes for it."""
    tested = def_use.root(mask.left if isinstance(mask, ast.Compare) else mask, CASTS | {"logical_not", "bool"})
    function, parameter = def_use.module.function_of(mask), def_use.parameter(tested)
    if (ndim := ndim_of(def_use, mask)) or function is None or parameter is None:
        return ndim == 1
    callers = caller_elsewhere(def_use, chain.product.node)
    return any(
        ndim_of(caller, Helper(def_use, function, call).arguments().get(parameter)) == 1 for caller, call in callers
    )


def _rescales_bias(chain: Chain, step: Step) -> bool:
    """Whether a bias comes before a scale.

    SDPA adds its mask after scaling, so a bias that came first must be scaled too.
    """
    return step.kind == "scale" and any(other.kind == "bias" for other in chain.steps[: chain.steps.index(step)])


def _asked_for_none(rewrite: Rewrite, step: Step) -> str | None:
    """The `mask` of `if mask is not None:`, where the step reads it and is all there is to that."""
    match step.conditions:
        case [(ast.If(test=ast.Compare(left=ast.Name() as mask) as test, body=[_], orelse=[]), True)] if step.operand:
            is_read = any(isinstance(node, ast.Name) and node.id == mask.id for node in ast.walk(step.operand))
            return mask.id if is_read and ast.unparse(test) == f"{mask.id} is not None" else None
        case [(ast.If(test=test, body=[_], orelse=[]), True)] if step.operand:
            text = rewrite.text(step.operand)
            return text if ast.unparse(test) == f"{text} is not None" else None
    return None


def _applied(rewrite: Rewrite, chain: Chain, step: Step, mask: str, is_bool: bool, query: str) -> str:
    """The mask after one more step."""
    mask = _grouped(mask) if is_bool else as_primary(mask)
    assert step.operand
    if step.kind == "scale":
        return f"{mask} {'/' if step.is_inverse else '*'} {rewrite.primary(step.operand)}"
    if step.kind == "bias":
        return f"{mask} + {_grouped(_term(rewrite, chain, step, query))}"
    if is_bool:
        return f"{mask} & {_grouped(_kept(rewrite, step))}"
    hidden = _negated(rewrite, step.operand) if step.is_inverse else rewrite.text(step.operand)
    return f'{mask}.masked_fill({hidden}, {rewrite.names.builtin("float")}("-inf"))'


def _grouped(text: str) -> str:
    return text if isinstance(ast.parse(text, mode="eval").body, ast.UnaryOp) else as_primary(text)


def _kept(rewrite: Rewrite, fill: Step) -> str:
    """Returns the code of SDPA's bool mask, which is True where a key takes part: the opposite of masked_fill's."""
    condition = require(fill.operand, "the fill has no mask")
    return rewrite.text(condition) if fill.is_inverse else _negated(rewrite, condition)


def _negated(rewrite: Rewrite, condition: ast.expr) -> str:
    match condition:
        case ast.UnaryOp(op=ast.Invert(), operand=operand):
            return rewrite.text(operand)
        case ast.Compare(left=left, ops=[ast.Eq() | ast.NotEq() as op], comparators=[right]):
            return f"{rewrite.primary(left)} {'!=' if isinstance(op, ast.Eq) else '=='} {rewrite.primary(right)}"
    return f"~{rewrite.primary(condition)}"


def _term(rewrite: Rewrite, chain: Chain, step: Step, query: str) -> str:
    """A bias in the dtype of the queries, which addition did not ask for and SDPA does."""
    assert step.operand
    def_use = rewrite.def_use
    text = rewrite.text(step.operand)
    sums = [found for found in def_use.sources(step.operand) if found.name in ARITHMETIC]
    numbers = [literal(node) for found in sums for node in ast.walk(found.node)]
    may_be_integer = bool(sums) and not any(isinstance(number, float) for number in numbers)
    # SDPA would read a bool bias as a mask.
    origins = def_use.origins(step.operand, VIEWS)
    is_comparison = any(isinstance(origin, ast.Compare) for origin in origins)
    bias, queries = def_use.context.precision(step.operand), def_use.context.precision(chain.product.left)
    if needs_fused_kernel(def_use.context) and bias.dtype != "fp16" and may_hide_rows(def_use, [step]):
        raise FixUnavailable("in fp16 the bias may reach -inf, and before torch 2.5 a row that is all -inf gives NaN")
    if (
        may_be_integer
        or is_comparison
        or bias.dtype != queries.dtype
        or any(has_own_dtype(def_use, origin) for origin in origins)
        or chain.of_kind("cast")
        or any("dtype" in s.operation.keywords for s in chain.of_kind("softmax"))
    ):
        text = f"{as_primary(text)}.type_as({query})"
    return f"-{as_primary(text)}" if step.is_inverse else text


def has_own_dtype(def_use: DefUse, origin: Node | None) -> bool:
    """Whether it is made in a dtype that does not follow the model's."""
    operation = def_use.operation(origin)
    if operation is None:
        return False
    dtypes = [*operation.args[1:], *operation.keywords.values()]
    is_named = any((def_use.module.qualified(dtype) or "").startswith("torch.") for dtype in dtypes)
    if operation.name in ("float", "half", "bfloat16", "double") or (is_named and operation.name in CASTS):
        return True
    function = def_use.module.function_of(operation.node)
    is_made_here = operation.name in _FACTORIES and function is not None and function.name != "__init__"
    return is_made_here and (is_named or "dtype" not in operation.keywords)


def _may_fill_rows(def_use: DefUse, steps: list[Step], is_turned: bool) -> bool:
    fills = [step for step in steps if step.kind == "fill"]
    finite = [step for step in fills if is_finite_fill(def_use, require(step.fill, "the fill has no value"))]
    if not finite or not (is_turned or may_hide_rows(def_use, fills)):
        return False
    # Otherwise a full row would prefer some of its masked keys to others.
    is_one_value = len({ast.unparse(step.fill) for step in fills if step.fill}) == 1
    require(
        is_one_value and steps[-len(fills) :] == fills,
        "what a query with every key masked gives depends on the order of the masks",
    )
    return True
