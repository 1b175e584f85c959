"""sum-overflow: many terms of one sign are summed in fp16."""

import ast
import re
from collections.abc import Iterator

from firstfault_engine.analysis.axes import ANY_AXES
from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import stored_as
from firstfault_engine.analysis.def_use.operations import Operation, literal
from firstfault_engine.analysis.def_use.products import find_products
from firstfault_engine.analysis.module import argument, last_name
from firstfault_engine.analysis.operator_table import FACTORIES, INTEGER_CASTS, REDUCTIONS, VIEWS
from firstfault_engine.analysis.precision import FP16_MAX, Evaluation, Precision
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.model.findings import Offer
from firstfault_rules.lint._casts.bf16 import bf16_fix
from firstfault_rules.lint._norms.statistics import find_norms
from firstfault_rules.lint._sizes.steps import ADJUSTING, SAME, divisions_of, may_be_lifted, parts_of, steps_after
from firstfault_rules.lint._sizes.upcast import upcast_fix

_SUMS = ("sum", "nansum", "cumsum")
_ELEMENTWISE = ADJUSTING | {"div", "pow", "square", "abs", "masked_fill", "exp", "log", "sqrt"}
_RESHAPES = {"flatten", "view", "reshape"}
_CLASS_LOSSES = ("cross_entropy", "nll_loss")
_OF_WORDS = re.compile(r"vocab|tokenizer|ntoken|pad(?:ding|_token)?_(?:idx|id|index)")
_LOG_PROBABILITIES = ("log-probabilities", False)  # that no other tensor has scaled
_LARGE_TERMS = ("mask", "pow", "square", "exp")
_TOKEN_LOSS = 10  # the cross-entropy of a guess among 22,000 words


def check(context: Context) -> None:
    def_use = DefUse(context)
    calls = (def_use.operation(call) for call in context.module.calls(*_SUMS))
    sums = [each for each in calls if each and each.name in _SUMS and each.subject]
    reported = _check_overlaps(def_use, sums)
    _check_norms(def_use)
    if context.meets_16_bits:
        _check_sums(def_use, [each for each in sums if each.node not in reported and _may_be_long(def_use, each)])
        _check_losses(def_use)
        if sums:
            _check_products(def_use)


def _check_overlaps(def_use: DefUse, sums: list[Operation]) -> set[Node]:
    """Reports each Dice or Jaccard score once, and returns the sums that they are made of."""
    context = def_use.context
    reported: set[Node] = set()
    for each in sums:
        if each.node in reported or not (group := _overlap_score(def_use, each)):
            continue
        reported |= group
        ways = context.operations(*_SUMS, where=group.__contains__)
        ways = [way for way in ways if _can_overflow(way) and way.terms.length != "short"]
        if ways := [way for way in ways if way.result.dtype == "fp16"] or ways:
            message = "In fp16 this score's sums can overflow: 65,520 pixels, or one mask of 256 x 256, make them Inf."
            context.report(ways[0].node, message, ways[0].result, _fixes(def_use, ways))
    return reported


def _overlap_score(def_use: DefUse, intersection: Operation) -> set[Node]:
    """Returns the sums of a quotient that divides the sum of `a * b` by sums of a and of b."""
    products = [found for found in def_use.sources(intersection.args[0], SAME) if found.name == "mul"]
    factors = {last_name(def_use.root(arg, SAME)) for product in products for arg in product.args}
    if len(factors) != 2 or "" in factors:
        return set()
    for division in divisions_of(def_use, intersection.node):
        above, below = (_sums_in(def_use, side) for side in division.args)
        others = (each for each in below if each not in above)
        names = {last_name(part) for each in others for part in parts_of(def_use, each.args[0], _ELEMENTWISE)}
        if intersection in above and factors <= names:
            return {each.node for each in (*above, *below)}
    return set()


def _check_products(def_use: DefUse) -> None:
    """Reports a product over all pixels that is divided by the sum of a factor: an overlap score, or mask pooling."""
    context = def_use.context
    dots = filter(None, map(def_use.operation, context.module.calls("dot")))
    for product in (*(each.operation for each in find_products(def_use)), *dots):
        factors = product.args[-2:]
        names = {last_name(def_use.root(factor, SAME)) for factor in factors} - {""}
        divisors = (division.args[1] for division in divisions_of(def_use, product.node))
        summed = (total.args[0] for divisor in divisors for total in _sums_in(def_use, divisor))
        if names.isdisjoint(last_name(def_use.root(each, SAME)) for each in summed):
            continue
        is_flat = any(_flattens(def_use.operation(part)) for each in factors for part in parts_of(def_use, each, SAME))
        for way in context.operations(product.name, where={product.node}.__contains__):
            is_of_masks = any(each.facts.made_by in ("mask", "sigmoid") for each in way.operands)
            is_long = way.terms.over == "pixels" or (is_flat and is_of_masks and not way.terms.number)
            if way.result.dtype == "fp16" and is_long and way.result.range.size > FP16_MAX:
                message = "In fp16 this product sums over all pixels, and can overflow: 65,520 of them make it Inf."
                context.report(way.node, message, way.result, _product_fixes(def_use, way.result))


def _flattens(step: Operation | None) -> bool:
    """Whether it merges axes, where a reshape that names every length may only add one."""
    if step is None or step.name not in _RESHAPES:
        return False
    return step.name == "flatten" or any(literal(size) == -1 or isinstance(size, ast.BinOp) for size in step.args[1:])


def _product_fixes(def_use: DefUse, precision: Precision) -> Iterator[Offer]:
    yield bf16_fix(def_use.context, precision)


def _sums_in(def_use: DefUse, node: ast.expr) -> list[Operation]:
    steps = map(def_use.operation, parts_of(def_use, node, ADJUSTING))
    return [step for step in steps if step and step.name in _SUMS and step.subject]


def _may_be_long(def_use: DefUse, total: Operation) -> bool:
    """Whether its axes are worth asking about: all of them, several, or one that a reshape or a factory made."""
    if literal(total.argument(1, "dim", "axis")) is None:
        return True
    names = {def_use.name_of(part) for part in parts_of(def_use, total.args[0], _ELEMENTWISE | {"sigmoid"})}
    return not names.isdisjoint(_RESHAPES | FACTORIES) or _is_over_vocabulary(def_use, total)


def _is_over_vocabulary(def_use: DefUse, total: Operation) -> bool:
    """Whether it sums the log-probabilities of all words, as label smoothing does."""
    makers = def_use.sources(total.args[0], {"neg", "view", "reshape", "contiguous"})
    is_of_classes = [maker.name for maker in makers] == ["log_softmax"] and literal(total.argument(1, "dim")) == -1
    return is_of_classes and _OF_WORDS.search(def_use.module.text) is not None


def _can_overflow(way: Evaluation) -> bool:
    """Whether it is in fp16, or may be, and is not known to fit. Made-up data of a known shape is taken as it is."""
    is_at_risk = way.result.is_at_risk and not may_be_lifted(way.result)
    return is_at_risk and way.operands[0].dtype != "other" and way.result.range.size > FP16_MAX


def _check_sums(def_use: DefUse, sums: list[Operation]) -> None:
    context, nodes = def_use.context, {each.node for each in sums}
    by_statement: dict[ast.stmt, list[Evaluation]] = {}
    for way in context.operations(*_SUMS, where=nodes.__contains__):
        if way.result.dtype == "fp16" and _can_overflow(way) and _grows(def_use, way):
            by_statement.setdefault(context.module.statement_of(way.node), []).append(way)
    squares = {square.node for norm in find_norms(def_use) for square in norm.squares} if by_statement else set()
    for ways in by_statement.values():
        if all(squares.isdisjoint(_terms_of(def_use, way)) for way in ways):  # else it is variance-overflow's
            message = f"In fp16 this sum can overflow: {_size_of(ways[0])} pass 65,504, and it is Inf."
            context.report(ways[0].node, message, ways[0].result, _fixes(def_use, ways))


def _terms_of(def_use: DefUse, way: Evaluation) -> list[Node]:
    total = def_use.operation(way.node)
    return parts_of(def_use, total.args[0], _ELEMENTWISE) if total else []


def _grows(def_use: DefUse, way: Evaluation) -> bool:
    """Whether the terms are many, and have one sign, so that they do not cancel."""
    terms, operand = way.terms, way.operands[0]
    if (total := def_use.operation(way.node)) and _is_over_vocabulary(def_use, total):
        return True
    if terms.length != "long" or (terms.over == "rows" and not terms.number):
        return False
    parts = _terms_of(def_use, way)
    if operand.learned:
        return operand.range.low >= 0 and any(last_name(part) == "grad" for part in parts)
    if terms.number and operand.range.size * terms.number < float("inf"):
        return True
    # What is left of another reduction has a value for each sample or token, and a softmax's rows sum to 1.
    names = {operand.facts.made_by, *map(def_use.name_of, parts)}
    if terms.over == "all elements" and not names.isdisjoint({*REDUCTIONS, "softmax"}):
        return False
    facts = operand.facts
    if facts.made_by in ("softplus", "logsigmoid") and terms.over == "all elements" and "side" not in facts.axes:
        return False  # a loss over all pairs, of which nearly all are easy negatives
    are_token_losses = not names.isdisjoint(_CLASS_LOSSES) or (facts.meaning, facts.is_scaled) == _LOG_PROBABILITIES
    is_count = any(step.name in INTEGER_CASTS - {"bool"} for _, step in steps_after(def_use, way.node, VIEWS))
    # All elements of an unknown shape may be a few boxes, so small terms count only in a layer's whole output.
    is_large = terms.over != "all elements" or facts.axes != ANY_AXES or facts.made_by in _LARGE_TERMS
    has_one_sign = operand.range.low >= 0 or operand.range.high <= 0
    has_squares = terms.over == "pixels" and facts.made_by in ("add", "sub") and {"pow", "exp"} <= names
    return are_token_losses or is_count or has_squares or (is_large and has_one_sign)


def _size_of(way: Evaluation) -> str:
    size, number = way.operands[0].range.size, way.terms.number
    if number and size * number < float("inf"):
        return f"its {number:,} terms of up to {size:.3g}"
    if way.operands[0].facts.meaning == "log-probabilities":
        return f"6,600 log-probabilities of -{_TOKEN_LOSS}"
    return "terms of 1 over 256 x 256 elements"


def _check_losses(def_use: DefUse) -> None:
    """Reports the losses that are told to sum."""
    context, module = def_use.context, def_use.module
    if "reduction" not in module.text and "size_average" not in module.text:
        return
    for call in filter(_is_told_to_sum, module.nodes(ast.Call)):
        name = context.callee(call) or ""
        if name.startswith("torch.nn.functional."):
            found = [call]
        else:  # a layer: the calls of what it is stored as
            uses = module.calls(*stored_as(def_use, call)) if name.startswith("torch.nn.") else []
            found = [use for use in uses if call in def_use.origins(use.func)]
        for loss in found:
            if (precision := context.precision(loss)).dtype == "fp16" and not may_be_lifted(precision):
                message = (
                    "In fp16 this summed loss can overflow: "
                    f"6,600 tokens or elements with a loss of {_TOKEN_LOSS} pass 65,504, and it is Inf."
                )
                context.report(loss, message, precision, _loss_fixes(def_use, loss, precision))


def _is_told_to_sum(call: ast.Call) -> bool:
    reduction = argument(call, None, "reduction")
    choices = [reduction.body, reduction.orelse] if isinstance(reduction, ast.IfExp) else [reduction]
    return "sum" in map(literal, choices) or literal(argument(call, None, "size_average")) is False


def _check_norms(def_use: DefUse) -> None:
    """Reports a power of the norm of whole gradients. The norm itself accumulates in fp32."""
    context, module = def_use.context, def_use.module
    powers: dict[Node, ast.Call] = {}
    for call in module.calls("norm", "vector_norm") if ".grad" in module.text else ():
        if ".grad" in module.source(call):
            steps = (step for use, step in steps_after(def_use, call, SAME | {"stack"}) if use is step.subject)
            powers |= {step.node: call for step in steps if step.name in ("pow", "square")}
    for way in context.operations("pow", "square", where=powers.__contains__) if powers else ():
        if way.operands[0].dtype != "other":
            message = "In fp16 the power of this gradient norm can overflow: a norm of 256 makes its square Inf."
            context.report(powers[way.node], message, way.result, _fixes(def_use, [way]))


def _fixes(def_use: DefUse, ways: list[Evaluation]) -> Iterator[Offer]:
    steps = filter(None, (def_use.operation(way.node) for way in ways))
    if operands := {step.node: step.args[:1] for step in steps}:
        yield upcast_fix(def_use, operands)
    yield bf16_fix(def_use.context, ways[0].result)


def _loss_fixes(def_use: DefUse, loss: ast.Call, precision: Precision) -> Iterator[Offer]:
    step = def_use.operation(loss)
    is_plain = step and step.name in _CLASS_LOSSES and len(step.args) == 2 and "weight" not in step.keywords
    if step and is_plain and def_use.context.precision(step.args[1]).dtype != "fp16":  # soft targets have to match
        yield upcast_fix(def_use, {loss: step.args[:1]})
    yield bf16_fix(def_use.context, precision)


RULE = Rule(
    name="sum-overflow",
    summary="A sum over all pixels, tokens or elements is taken in fp16.",
    explanation="""\
Flags a long `sum` or `cumsum` in fp16 whose terms have one sign: the sums of a Dice or Jaccard score, a count of a \
mask, squared errors, a layer's activations, log-probabilities, a loss with `reduction="sum"`, \
and the square of a gradient norm. So is a product over all pixels that is divided by a sum, as in mask pooling.

torch adds in fp32, but rounds the total to fp16, which ends at 65,504. One mask of 256 x 256 is enough. A quotient \
of two such sums is NaN, and one that is divided by it is silently zero.

Not flagged: `mean`; a sum under CUDA's autocast, which is fp32; sums over features or over one sequence; terms of \
both signs; weights; what is left of another reduction. Where the precision is unknown, only overlap scores and \
gradient norms get a hint.

The fix upcasts the terms, and leaves the result in fp32.""",
    bad="""\
import torch

guess, truth = torch.randn(512, 512).half().sigmoid(), torch.ones(512, 512).half()
result = 2 * (guess * truth).sum() / (guess.sum() + truth.sum())  # NaN
""",
    good="""\
import torch

guess, truth = torch.randn(512, 512).half().sigmoid(), torch.ones(512, 512).half()
guess, truth = guess.float(), truth.float()
result = 2 * (guess * truth).sum() / (guess.sum() + truth.sum())
""",
    check=check,
    needs_16_bits=True,
    needles=("sum", ".grad", "size_average"),
)
