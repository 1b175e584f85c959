"""Checks the fills that come from `finfo`, which fit one dtype, and only once."""

import ast
import re
from collections.abc import Iterator

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.module import Module, last_name
from firstfault_engine.analysis.operator_table import FILLS
from firstfault_engine.analysis.precision import Limit, Precision
from firstfault_engine.fixes.rewriting.rewrite import Rewrite
from firstfault_engine.fixes.rewriting.unavailable import offered_as, require
from firstfault_engine.fixes.rewriting.upcasting import split_off
from firstfault_engine.model.findings import Fix, Offer
from firstfault_rules.lint._stability.steps import operators, step_of

_MASK_NAME = re.compile(r"(?i)mask|bias|causal|pad")
_ENDS = ("min", "max")
_MASK = re.compile(r"mask|bias")
_CAUSAL = re.compile(r"triu|tril|causal|full\(")


def check_foreign_limits(def_use: DefUse) -> None:
    """Reports a limit that is taken from a wider dtype than that of the tensor which it is written into."""
    context = def_use.context
    reported = set()
    for node, tensor, value in _writes(def_use):
        given = (value, *(origin for origin in def_use.origins(value) if isinstance(origin, ast.expr)))
        limit = next(filter(None, (_limit_of(context.precision(each)) for each in given)), None)
        if limit is None or limit.place in reported:
            continue
        target = context.precision(tensor)
        ways = step.evaluations() if (step := step_of(def_use, node)) and step.name in FILLS else []
        pairs = [(way.operands[0], _limit_of(way.operands[1])) for way in ways] or [(target, limit)]
        related = [context.related(limit.place, "the limit is taken here")]
        if narrow := next((filled for filled, own in pairs if own and _is_wider(own, filled)), None):
            message = (
                "This is the limit of a wider dtype than that of the tensor it is written into, which cannot hold it."
            )
            context.report(value, message, narrow, _fixes(def_use, tensor, value), related, bf16_harms=True)
        elif _is_lowered_since(def_use, tensor, value):
            message = (
                "This limit is that of an input's dtype, but autocast lowers the product that it is written into: "
                "with fp32 inputs, that cannot hold it."
            )
            context.report(value, message, target, _fixes(def_use, tensor, value), related)
        else:
            continue
        reported.add(limit.place)


def check_summed_limits(def_use: DefUse) -> None:
    """Reports the sum of two masks that both hold the lowest value, unless the file clamps such sums."""
    context, module = def_use.context, def_use.module
    if "finfo" not in module.text and "mask" not in module.text:
        return
    sums = (node for node in operators(def_use, ast.Add) if _adds_masks(module, node))
    for step in filter(None, (step_of(def_use, node) for node in sums)):
        for way in step.evaluations():
            limits = [_limit_of(operand) for operand in way.operands if operand.facts.made_by != "add"]
            if len(limits) == 2 and all(limits) and not _clamps_at_limit(def_use):
                message = (
                    "Where both masks hide a position, their lowest values add up to -inf. In fp16 a row of padding "
                    "can then softmax to NaN. Combine them with `torch.minimum`."
                )
                context.report(step.node, message, way.result)


def check_narrowed_limits(def_use: DefUse) -> None:
    """Reports the cast to 16 bits of a padding mask that holds the lowest value of a wider dtype."""
    context, module = def_use.context, def_use.module
    if not context.meets_16_bits:
        return

    def casts_mask(node: ast.expr) -> bool:
        return _MASK.search(last_name(getattr(getattr(node, "func", None), "value", node))) is not None

    for way in context.operations("cast", where=casts_mask) if _MASK.search(module.text) else ():
        mask, limit = way.operands[0], _limit_of(way.operands[0])
        if not limit or not _is_wider(limit, way.result) or mask.dtype != limit.dtype or _clamps_at_limit(def_use):
            continue
        there = context.module_at(limit.place.path)
        taken = there.expression_at(limit.place.span) if there else None
        # A causal mask leaves a position open in every row, so -inf does no harm.
        if there and taken and not _CAUSAL.search(there.source(there.statement_of(taken))):
            message = (
                "This cast turns the mask's lowest value, which is that of a wider dtype, into -inf. A row of padding "
                "can then softmax to NaN. Take the limit from the dtype that it is cast to."
            )
            related = [context.related(limit.place, "the limit is taken here")]
            context.report(way.node, message, way.result, (), related, bf16_harms=True)


def _writes(def_use: DefUse) -> Iterator[tuple[ast.expr, ast.expr, ast.expr]]:
    """Yields each fill whose value may come from `finfo`, with its tensor and its value."""
    module = def_use.module
    for call in module.calls(*FILLS, *(f"{name}_" for name in FILLS)):
        fill = def_use.operation(call)
        value = fill.argument(FILLS[fill.name], "value", "fill_value") if fill and fill.name in FILLS else None
        if fill and value and _dtype_sources(def_use, value, fill.args[0]):
            yield call, fill.args[0], value
    for call in module.calls("full_like", "where") if "finfo" in module.text else ():
        made = def_use.operation(call)
        if made and not made.is_method and len(made.args) > 1 and "dtype" not in made.keywords:
            for tensor, value in (made.args[-2:], made.args[:-3:-1]):
                yield from [(call, tensor, value)] if _dtype_sources(def_use, value, tensor) else ()
    for statement in module.nodes(ast.Assign) if "dtype" in module.text else ():
        target = statement.targets[0]
        if isinstance(target, ast.Subscript) and _dtype_sources(def_use, statement.value, target.value):
            yield target, target.value, statement.value


def _dtype_sources(def_use: DefUse, value: ast.expr, tensor: ast.expr) -> list[ast.expr]:
    """Returns the x of a value such as `finfo(x.dtype).min` or `lowest(x.dtype)`, unless that is the filled tensor."""
    found = []
    for origin in def_use.origins(value, {"neg"}):
        call = origin.value if isinstance(origin, ast.Attribute) and origin.attr in _ENDS else origin
        if not isinstance(call, ast.Call) or len(call.args) != 1:
            continue
        is_finfo = last_name(call) == "finfo"
        if is_finfo or def_use.operation(call) is None:
            dtypes = [source.args[0] for source in def_use.sources(call.args[0]) if source.name == "dtype"]
            found += dtypes or (call.args if is_finfo or "max" in last_name(call) or "min" in last_name(call) else [])
    return [source for source in found if ast.unparse(source) != ast.unparse(tensor)]


def _limit_of(precision: Precision) -> Limit | None:
    limit = precision.facts.limit
    return limit if limit and limit.name in _ENDS else None


def _is_wider(limit: Limit, filled: Precision) -> bool:
    return limit.dtype in ("fp32", "fp64") and filled.dtype in ("fp16", "bf16")


def _is_lowered_since(def_use: DefUse, tensor: ast.expr, value: ast.expr) -> bool:
    """Whether the limit is that of a function's input, which can be fp32, and the tensor a product made since."""
    sources, precision = _dtype_sources(def_use, value, tensor), def_use.context.precision
    if not all(def_use.parameter(source) and "dtype" not in last_name(source) for source in sources):
        return False
    can_be_wide = all(not each.product and (each.varies or each.dtype == "unknown") for each in map(precision, sources))
    return can_be_wide and precision(tensor).product and not precision(tensor).autocast


def _adds_masks(module: Module, node: ast.BinOp | ast.AugAssign) -> bool:
    sides = (node.left, node.right) if isinstance(node, ast.BinOp) else (node.target, node.value)
    return all(_MASK_NAME.search(module.source(side)) for side in sides)


def _clamps_at_limit(def_use: DefUse) -> bool:
    module = def_use.module
    return any(
        "finfo" in module.source(call) for call in module.calls("max", "maximum", "clamp", "clamp_", "clamp_min")
    )


def _fixes(def_use: DefUse, tensor: ast.expr, value: ast.expr) -> Iterator[Offer]:
    yield _own_limit_fix(def_use, tensor, value)


@offered_as("Take the limit from the tensor that is filled")
def _own_limit_fix(def_use: DefUse, tensor: ast.expr, value: ast.expr) -> Fix:
    calls = [node for node in ast.walk(value) if isinstance(node, ast.Call) and last_name(node) == "finfo"]
    require(len(calls) == 1 and len(calls[0].args) == 1, "the limit is worked out elsewhere, and may have other uses")
    rewrite = Rewrite(def_use, value)
    rewrite.replace(calls[0].args[0], f"{split_off(rewrite, tensor, 'scores')}.dtype")
    title = "Take the limit from the tensor that is filled"
    return Fix(id="finfo-min", title=title, safety="safe", edits=rewrite.edits())
