"""product-overflow: a product of two activations is summed over a long axis in fp16, with no softmax after it."""

import ast
import re
from collections.abc import Iterator
from typing import Literal

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import calls_of
from firstfault_engine.analysis.def_use.kinds import is_double, is_named_mask, kind_of
from firstfault_engine.analysis.def_use.operations import Operation
from firstfault_engine.analysis.def_use.products import Product, find_products, product_at
from firstfault_engine.analysis.module import FunctionNode, last_name
from firstfault_engine.analysis.operator_table import MULTIPLIES, PARTS, PRODUCTS
from firstfault_engine.analysis.precision import FP16_MAX, SMALL, Evaluation, Precision
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.fixes.rewriting.upcasting import is_wide_already
from firstfault_engine.model.findings import Offer
from firstfault_rules.lint._attention.score_flow import follow_scores
from firstfault_rules.lint._casts.bf16 import bf16_fix
from firstfault_rules.lint._sizes.steps import ADJUSTING, SAME, divisions_of, is_size, parts_of, steps_after
from firstfault_rules.lint._sizes.upcast import upcast_fix

Purpose = Literal["attention", "average", "distance", "norm"]

_OVER_A_LONG_AXIS = "4,096 terms of 4 x 4 pass 65,504"
_MESSAGES: dict[Purpose, str] = {
    "attention": f"In fp16 this linear attention can overflow: it sums over all positions, and {_OVER_A_LONG_AXIS}.",
    "average": f"In fp16 this product can overflow before it is divided: {_OVER_A_LONG_AXIS}.",
    "norm": f"In fp16 this product can overflow before it is normalised: {_OVER_A_LONG_AXIS}.",
    "distance": "In fp16 this squared distance can overflow: the product of two vectors of length 256 is Inf.",
}
_KEY_OR_VALUE = re.compile(r"(?:\w+_)?(?:[kv]\w?|keys?|values?)(?:_|$)", re.IGNORECASE)
_NORM = re.compile(r"(?i)norm\d*(?:_|$)|^ln(?:_|\d|$)")
_OF_LAYERS = (MULTIPLIES - PRODUCTS) | {"mul", "relu", "gelu", "silu", "exp"}
_BEFORE = ADJUSTING | PARTS | {"div", "dropout", "masked_fill"}


def check(context: Context) -> None:
    def_use = DefUse(context)
    products = [product for product in find_products(def_use) if not _is_tamed(def_use, product)]
    normalised = _normalised(def_use) if products and context.meets_16_bits else {}
    reported: set[FunctionNode | None] = set()
    for product in sorted(products, key=lambda product: context.module.end(product.node)):
        purpose = _purpose(def_use, product) or ("norm" if product.node in normalised else None)
        function = context.module.function_of(product.node)
        if purpose is None or function in reported or follow_scores(def_use, [product.node]).exposed:
            continue
        for way in context.operations(product.operation.name, where={product.node}.__contains__):
            if way.result.is_at_risk and _is_unbounded(way) and _is_large(def_use, product, way, purpose):
                reported.add(function)
                place = normalised[product.node] if purpose == "norm" else product.node
                fixes = _fixes(def_use, product, way.result, purpose)
                is_unsure = purpose == "distance" and way.result.is_supposed  # most points are near the origin
                context.report(place, _MESSAGES[purpose], way.result, fixes, severity="hint" if is_unsure else None)
                break


def _is_tamed(def_use: DefUse, product: Product) -> bool:
    """Whether an operand is a set of weights or has been scaled down, or an upcast of both says it is known of."""
    sides = (product.left, product.right)
    if all(is_wide_already(def_use, side) for side in sides) or is_double(def_use, product.left):
        return True
    parts = [part for side in sides for part in parts_of(def_use, side, _BEFORE)]
    names = (def_use.name_of(part) or last_name(part) for part in parts)
    steps = [def_use.sources(side, SAME) for side in sides]
    is_scaled = any(step.name == "div" for each in steps for step in each) or all(
        any(step.name == "mul" and is_size(def_use, step.args[-1]) for step in each) for each in steps
    )
    return is_scaled or any("softmax" in name for name in names) or any(is_named_mask(def_use, side) for side in sides)


def _purpose(def_use: DefUse, product: Product) -> Purpose | None:
    if _next_products(def_use, product):
        return "attention"
    if any(is_size(def_use, division.args[1]) for division in divisions_of(def_use, product.node)):
        return "average"
    sums = [step.node for _, step in steps_after(def_use, product.node, ADJUSTING) if step.name in ("add", "sub")]
    terms = [part for whole in (*sums, product.addend) if whole for part in parts_of(def_use, whole, ADJUSTING)]
    totals = (step for step in map(def_use.operation, terms) if step and step.name == "sum" and step.args)
    squares = [step for total in totals for step in def_use.sources(total.args[0]) if step.name in ("pow", "square")]
    return "distance" if squares else None


def _next_products(def_use: DefUse, product: Product) -> list[Operation]:
    return [step for _, step in steps_after(def_use, product.node, SAME | {"mul", "div"}) if step.name in PRODUCTS]


def _normalised(def_use: DefUse) -> dict[ast.expr, ast.expr]:
    """Returns the fp16 products that go straight into a norm, each with the place to warn at.

    If a helper returns the product, that is its call: the result has to stay in fp32 from there to the norm.
    """
    context, found = def_use.context, {}
    norms = (call for call in context.module.nodes(ast.Call) if call.args and _NORM.search(last_name(call)))
    for argument in (norm.args[0] for norm in norms):
        origins = def_use.origins(argument, SAME)
        if not any(product_at(def_use, each) or _is_own_call(def_use, each) for each in origins):
            continue
        given = context.precision(argument)
        made_at = given.facts.made_at if given.facts.made_by in PRODUCTS and given.dtype == "fp16" else None
        if made_at and (node := context.node_at(made_at)):
            function = context.module.function_of(node)
            calls = calls_of(def_use, function) if function else []
            found[node] = next((call for call in calls if call in origins), node)
    return found


def _is_own_call(def_use: DefUse, node: ast.AST | None) -> bool:
    return isinstance(node, ast.Call) and def_use.operation(node) is None


def _is_unbounded(way: Evaluation) -> bool:
    factors = way.operands[-2:]
    are_activations = all(each.dtype != "other" and not (each.learned or each.is_unit) for each in factors)
    return are_activations and not any(map(_is_weighting, factors)) and way.result.range.size > FP16_MAX


def _is_weighting(factor: Precision) -> bool:
    bounds = factor.range
    return factor.facts.made_by == "mask" or (bounds.low >= 0 and bounds.high <= SMALL and bounds.is_zero_plausible)


def _is_large(def_use: DefUse, product: Product, way: Evaluation, purpose: Purpose) -> bool:
    """Whether the code shows that features are summed over a long axis, and not small matrices multiplied."""
    sides, factors = (product.left, product.right), way.operands[-2:]
    roots = [def_use.root(side, SAME) for side in sides]
    is_long, are_of_layers = way.terms.length == "long", all(each.facts.made_by in _OF_LAYERS for each in factors)
    if way.terms.number and not is_long:
        return False
    if purpose == "distance":
        return way.result.dtype == "fp16"
    if purpose == "norm":
        return are_of_layers and way.terms.length != "short"
    if purpose == "average":
        is_gram = ast.dump(roots[0]) == ast.dump(roots[1]) and _is_flattened(def_use, product.left)
        return is_gram or way.terms.over == "pixels" or (is_long and way.result.dtype == "fp16")
    following = [each for each in _next_products(def_use, product) if not _has_weight(def_use, each)]
    is_positive = any(each.range.low >= 0 and each.range.high > SMALL for each in factors)
    are_features = are_of_layers or is_positive or all(_KEY_OR_VALUE.match(last_name(root)) for root in roots)
    divisors = (division.args[1] for each in following for division in divisions_of(def_use, each.node))
    is_normalised = any(not kind_of(def_use, divisor) for divisor in divisors)
    return bool(following) and are_features and (is_long or is_normalised or _is_over_rows(product))


def _is_over_rows(product: Product) -> bool:
    """Whether it is an einsum that keeps the last axis of both operands, which is that of the features."""
    inputs, _, output = str(getattr(product.pattern, "value", "")).replace(" ", "").partition("->")
    return bool(output) and all(word[-1:] in output for word in inputs.split(","))


def _is_flattened(def_use: DefUse, operand: ast.expr) -> bool:
    return any(def_use.name_of(part) in ("view", "reshape", "flatten") for part in parts_of(def_use, operand, SAME))


def _has_weight(def_use: DefUse, product: Operation) -> bool:
    return any(def_use.context.precision(side).learned for side in product.args[-2:])


def _fixes(def_use: DefUse, product: Product, precision: Precision, purpose: Purpose) -> Iterator[Offer]:
    if purpose == "average" and not product.addend:  # the others go on into layers, which need one dtype
        yield upcast_fix(def_use, {product.node: [product.left, product.right]})
    yield bf16_fix(def_use.context, precision)


RULE = Rule(
    name="product-overflow",
    summary="A product of two activations is summed over a sequence or an image in fp16.",
    explanation="""\
Flags a matrix product of two activations, with no softmax before or after it, whose sum grows with the input: the \
keys times the values of linear attention, a Gram or covariance matrix that is divided by its size afterwards, a \
product that goes straight into a norm, as in a triangle update, and a squared distance by the expanded formula.

fp16 ends at 65,504, and autocast runs these products in fp16 too. What would bring the result back into range, a \
division or a norm, comes too late and gives NaN. Longer sequences and larger images fail first.

Not flagged: a product with a weight, a mask, softmax weights or unit vectors; an operand that is divided first.

Compute the product and what normalises it in fp32, with autocast off, or divide an operand by the length first. \
The fix does the former for a Gram or covariance matrix.""",
    bad="""\
import torch


def attend(q, k, v):
    q, k = q.relu(), k.relu()
    return q @ (k.transpose(-2, -1) @ v) / (q @ k.sum(-2).unsqueeze(-1))


x = torch.full((1, 4096, 8), 5.0).half()
result = attend(x, x, x)  # NaN
""",
    good="""\
import torch


def attend(q, k, v):
    q, k = q.float().relu(), k.float().relu()
    return (q @ (k.transpose(-2, -1) @ v.float()) / (q @ k.sum(-2).unsqueeze(-1))).type_as(v)


x = torch.full((1, 4096, 8), 5.0).half()
result = attend(x, x, x)
""",
    check=check,
    needs_16_bits=True,
    needles=("@", "mm", "matmul", "einsum"),
)
