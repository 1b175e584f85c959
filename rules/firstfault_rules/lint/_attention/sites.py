"""Finds the products of two activations that reach a softmax."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import (
    Helper,
    caller_elsewhere,
    calls_of,
    helper_of,
    received,
    stored_as,
)
from firstfault_engine.analysis.def_use.kinds import is_double, is_named_mask, kind_of
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.def_use.products import Product, find_products, product_at
from firstfault_engine.analysis.module import FunctionNode, last_name
from firstfault_engine.analysis.operator_table import CASTS, PRODUCTS, SOFTMAXES, TRANSPOSES, VIEWS
from firstfault_engine.analysis.precision import SMALL, Precision
from firstfault_rules.lint._attention.score_flow import ScoreFlow, follow_scores, value_product

SAME_VALUES = VIEWS | CASTS | {"mul", "div"}  # what lies between a projection and the product that it enters
_WEIGHTS = SOFTMAXES | {"sigmoid", "one_hot", "tanh"}
_QUERY_OR_KEY = re.compile(r"(?i)(?:^|_)(?:q|k|query|queries|keys?)(?:_|$)")
_SECOND_OPERANDS = {"linear": "weight", "inner": "other", "tensordot": "b", "mv": "vec", "vecdot": "y"}


@dataclass
class AttentionSite:
    node: ast.expr  # what is underlined: the product, or the call of a shared helper that makes it
    precision: Precision
    product: Product
    def_use: DefUse  # of the module that has the softmax
    score_flow: ScoreFlow
    helper: Helper | None = None  # it holds the product, and returns the scores to the function with the softmax


def find_sites(def_use: DefUse) -> Iterator[AttentionSite]:
    context = def_use.context
    has_product, has_site = set(), set()
    for product in [*find_products(def_use), *_bilinear_forms(def_use), *_other_contractions(def_use)]:
        if _applies_weights(def_use, product):
            continue
        score_flow = follow_scores(def_use, [product.node])
        if not (score_flow.exposed or score_flow.returned) or _cannot_overflow(def_use, product):
            continue
        function = def_use.module.function_of(product.node)
        if _is_attention(def_use, product, score_flow):
            has_product.add(function)
            if _multiplies_activations(def_use, product):
                has_site.add(function)
                yield AttentionSite(product.node, context.precision(product.node), product, def_use, score_flow)
        elif score_flow.returned and function and (site := _site_in_helper(def_use, product, function)):
            yield site
    for function in _functions_with_softmax(def_use):
        if function not in has_product:
            yield from _sites_at_calls(def_use, function)
        if function not in has_site:
            yield from _sites_of_dot_products(def_use, function)


def passed_operands(helper: Helper, product: Product) -> list[ast.expr] | None:
    """Returns the arguments that a helper multiplies, if its operands are nothing but views of them."""
    arguments = helper.arguments()
    passed = []
    for operand in (product.left, product.right):
        while isinstance(root := helper.def_use.root(operand, VIEWS | {"mul", "div"}), ast.Name):
            if parameter := helper.def_use.parameter(root):
                passed.append(arguments.get(parameter))
                break
            match helper.def_use.values(root):
                case [ast.expr() as value] if value.lineno < root.lineno:
                    operand = value
                case _:
                    return None
    return [argument for argument in passed if argument] if len(passed) == 2 and None not in passed else None


def _bilinear_forms(def_use: DefUse) -> Iterator[Product]:
    """An einsum of two activations with a weight between them."""
    for call in def_use.module.calls("einsum"):
        operation = def_use.operation(call)
        if operation and len(operation.args) == 4 and isinstance(operation.args[0], ast.Constant):
            pattern, left, weight, right = operation.args
            if isinstance(weight, ast.Attribute):
                yield Product(operation, call, left, right, pattern, weight=weight)


def _other_contractions(def_use: DefUse) -> Iterator[Product]:
    """Products that are not laid out as `a @ b` is."""
    for call in def_use.module.calls(*_SECOND_OPERANDS):
        operation = def_use.operation(call)
        if operation and operation.name in _SECOND_OPERANDS and operation.subject:
            right = operation.argument(1, _SECOND_OPERANDS[operation.name])
            if operation.name != "linear":
                yield from [Product(operation, call, operation.subject, right)] if right else []
            elif right and not operation.is_method and _may_be_keys(def_use, right):
                yield Product(operation, call, operation.subject, right, addend=operation.argument(2, "bias"))


def _may_be_keys(def_use: DefUse, weight: ast.expr) -> bool:
    """Whether the second operand of `F.linear` is no weight, by its name or the layer that it comes from."""
    root = def_use.root(weight, SAME_VALUES)
    is_named = isinstance(root, ast.Name) and root.id in ("k", "K", "key", "keys")
    return is_named or any(source.name == "layer" for source in def_use.sources(weight, SAME_VALUES))


def _site_in_helper(def_use: DefUse, product: Product, function: FunctionNode) -> AttentionSite | None:
    """Returns the site for a product in a helper.

    A helper with one caller is the place to warn. One with several is warned of where its result is softmaxed.
    """
    callers = [(def_use, call) for call in calls_of(def_use, function)] or caller_elsewhere(def_use, product.node)
    if len(callers) != 1:
        return None
    [(caller, call)] = callers
    uses = (use for node in follow_scores(def_use, [product.node]).passed for use in def_use.uses(node))
    results = (use for use in uses if isinstance(def_use.consumer(use), ast.Return))
    score_flow = follow_scores(
        caller, [found for result in results for found in received(def_use, result, caller, call)]
    )
    if not score_flow.exposed or _has_own_product(caller, call) or not _multiplies_activations(def_use, product):
        return None
    helper = Helper(def_use, function, call)
    precision = _precision_at_call(caller, helper, product) or def_use.context.precision(product.node)
    return AttentionSite(product.node, precision, product, caller, score_flow, helper)


def _sites_at_calls(def_use: DefUse, function: FunctionNode) -> Iterator[AttentionSite]:
    calls = (node for node in ast.walk(function) if isinstance(node, ast.Call) and len(node.args + node.keywords) > 1)
    for call in calls:
        if def_use.operation(call) or not (score_flow := follow_scores(def_use, [call])).exposed:
            continue
        helper = helper_of(def_use, call)
        product = helper and _returned_product(helper)
        if not helper or not product:
            continue
        is_here = helper.def_use is def_use
        precision = _precision_at_call(def_use, helper, product)
        precision = precision or helper.def_use.context.precision(product.node)
        is_warned_in_helper = (
            len(calls_of(def_use, helper.function)) == 1
            if is_here
            else precision.dtype == "fp16" and not precision.is_assumed
        )
        passed = passed_operands(helper, product)
        are_activations = (
            _are_activations(def_use, passed) if passed else _multiplies_activations(helper.def_use, product)
        )
        if are_activations and not is_warned_in_helper:
            yield AttentionSite(call, precision, product, def_use, score_flow, helper)
        return


def _sites_of_dot_products(def_use: DefUse, function: FunctionNode) -> Iterator[AttentionSite]:
    """Yields the sites written as `(q * k).sum(-1)`.

    Over another axis it may be a weighted sum, so the softmax must go on to weigh something.
    """
    for node in ast.walk(function):
        operation = def_use.operation(node) if isinstance(node, ast.BinOp | ast.Call) else None
        if not operation or operation.name != "mul" or len(operation.args) != 2 or not isinstance(node, ast.expr):
            continue
        uses = (use for _, use in def_use.consumers(node))
        axes = [use and use.name in ("sum", "mean") and use.argument(1, "dim", "axis") for use in uses]
        if not axes or not all(axes):
            continue
        product = Product(operation, node, operation.args[0], operation.args[1])
        if any(kind_of(def_use, side) for side in operation.args) or _cannot_overflow(def_use, product):
            continue
        score_flow = follow_scores(def_use, [node])
        is_over_features = all(isinstance(axis, ast.expr) and literal(axis) == -1 for axis in axes)
        if any(is_over_features or _weighs_something(def_use, softmax.call) for softmax in score_flow.exposed):
            are_halves = all(_is_half_tensor(def_use, side) for side in operation.args)
            if are_halves and "mask" not in ast.unparse(node) and _multiplies_activations(def_use, product):
                yield AttentionSite(node, def_use.context.precision(node), product, def_use, score_flow)


def _is_half_tensor(def_use: DefUse, operand: ast.expr) -> bool:
    """Whether it is an fp16 tensor.

    Any argument is taken for fp16 in a halved module, so its name or its use must show that it is no number.
    """
    precision = def_use.context.precision(operand)
    is_shown = precision.is_tensor or precision.product or def_use.name_of(operand) in VIEWS - {"getitem"}
    return precision.dtype == "fp16" and (
        is_shown or _QUERY_OR_KEY.search(last_name(def_use.root(operand))) is not None
    )


def _weighs_something(def_use: DefUse, weights: Node) -> bool:
    pending = [weights]
    for node in pending:
        for use in filter(None, (use for _, use in def_use.consumers(node))):
            if use.name == "mul" or use.name in PRODUCTS:
                return True
            if use.name in VIEWS | CASTS | {"dropout"} and use.node not in pending:
                pending.append(use.node)
    return False


def _returned_product(helper: Helper) -> Product | None:
    for node in ast.walk(helper.function):
        product = product_at(helper.def_use, node) if isinstance(node, ast.Call | ast.BinOp) else None
        if product and not _cannot_overflow(helper.def_use, product):
            score_flow = follow_scores(helper.def_use, [product.node])
            if score_flow.returned and not score_flow.exposed:
                return product
    return None


def _has_own_product(def_use: DefUse, call: ast.Call) -> bool:
    """Whether the caller has scores of its own, to which the helper only adds a term."""
    function = def_use.module.function_of(call)
    products = (found for found in find_products(def_use) if def_use.module.function_of(found.node) is function)
    return any(follow_scores(def_use, [product.node]).exposed for product in products)


def _precision_at_call(caller: DefUse, helper: Helper, product: Product) -> Precision | None:
    """What this call makes of the product, which other calls of the helper may not."""
    operands = passed_operands(helper, product)
    if operands is None:
        return None
    at_call = caller.context.precision(helper.call)
    return at_call if at_call.autocast else caller.context.precision(operands[0])


def _functions_with_softmax(def_use: DefUse) -> list[FunctionNode]:
    module = def_use.module
    layers = {name for built in module.calls("Softmax") for name in stored_as(def_use, built)}
    functions = (module.function_of(call) for call in module.calls("softmax", "Softmax", "scatter_softmax", *layers))
    return [function for function in dict.fromkeys(functions) if function and function.name != "__init__"]


def _is_attention(def_use: DefUse, product: Product, score_flow: ScoreFlow) -> bool:
    if score_flow.exposed and product.operation.name in PRODUCTS - {"einsum"} and _is_projected(def_use, product.right):
        return False  # `adjacency @ layer(x)` sums over the rows, and compares no features
    if any(def_use.name_of(softmax.call) != "log_softmax" for softmax in score_flow.exposed):
        return True
    # Class scores such as a graph network's `adjacency @ features` also end in a log-softmax.
    compares_rows = product.pattern or any(found.name in TRANSPOSES for found in def_use.sources(product.right))
    return bool(score_flow.exposed and compares_rows) or any(value_product(def_use, s.call) for s in score_flow.exposed)


def _is_projected(def_use: DefUse, operand: ast.expr) -> bool:
    sources = [def_use.operation(origin) for origin in def_use.origins(operand, {"dropout", "relu"})]
    return all(source and source.layers and {*map(def_use.name_of, source.layers)} == {"Linear"} for source in sources)


def _applies_weights(def_use: DefUse, product: Product) -> bool:
    """Whether its own function shows an operand to be weights, which spares asking the analysis."""
    through = VIEWS | CASTS | {"dropout"}
    sources = (source for side in (product.left, product.right) for source in def_use.sources(side, through))
    return any(source.name in _WEIGHTS for source in sources)


def _cannot_overflow(def_use: DefUse, product: Product) -> bool:
    if _applies_weights(def_use, product) or is_double(def_use, product.left):
        return True
    sides = [def_use.context.precision(side) for side in (product.left, product.right)]
    return any(side.facts.made_by in _WEIGHTS for side in sides) or all(side.range.is_within(SMALL) for side in sides)


def _multiplies_activations(def_use: DefUse, product: Product) -> bool:
    return _are_activations(def_use, [product.left, product.right])


def _are_activations(def_use: DefUse, operands: list[ast.expr]) -> bool:
    if any(_is_set_once(def_use, def_use.root(operand)) or is_named_mask(def_use, operand) for operand in operands):
        return False
    origins = (origin for operand in operands for origin in def_use.origins(operand, VIEWS | CASTS))
    if any(isinstance(origin, ast.Attribute) and origin.attr == "weight" for origin in origins):
        return False
    return not any(found.learned or found.is_unit for found in map(def_use.context.precision, operands))


def _is_set_once(def_use: DefUse, operand: ast.expr) -> bool:
    """Whether only the constructor assigns it, so it is a fixed matrix, whatever it was made from."""
    if isinstance(operand, ast.Name) and len(named := def_use.values(operand)) == 1 and isinstance(named[0], ast.expr):
        operand = def_use.root(named[0])
    values = (
        def_use.values(operand) if isinstance(operand, ast.Attribute) and def_use.is_self(operand.value) else [None]
    )
    given = [value for value in values if not isinstance(value, ast.Constant)]  # None until a caller sets it
    owners = [value and def_use.module.function_of(value) for value in given]
    return bool(owners) and all(owner and owner.name == "__init__" for owner in owners)
