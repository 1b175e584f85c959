"""The safe fix: the scores in fp32 with autocast off, and the weights cast back after the softmax."""

import ast
from collections.abc import Sequence

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.dependence import Use, dependence_on_dtype, uses_of
from firstfault_engine.analysis.def_use.dtypes import dtype_sources
from firstfault_engine.analysis.def_use.helpers import Helper, all_callers
from firstfault_engine.analysis.def_use.kinds import sets_dtype
from firstfault_engine.analysis.def_use.operations import Operation, literal
from firstfault_engine.analysis.def_use.products import product_at
from firstfault_engine.analysis.operator_table import CASTS, PRODUCTS
from firstfault_engine.analysis.precision import FP16_MAX
from firstfault_engine.fixes.rewriting.autocast_off import name_operands, without_autocast
from firstfault_engine.fixes.rewriting.portability import user_of
from firstfault_engine.fixes.rewriting.proof import cut_out
from firstfault_engine.fixes.rewriting.rewrite import Rewrite
from firstfault_engine.fixes.rewriting.unavailable import FixUnavailable, offered_as, require, require_torch
from firstfault_engine.fixes.rewriting.upcasting import (
    NarrowDtype,
    at_least_fp32,
    drop_cast,
    is_cast_at_once,
    is_path,
    is_wide_already,
    model_of_cast,
    runs_conditionally,
    tensor_of,
    upcast,
    widen_cast,
)
from firstfault_engine.model.findings import Fix, InputRole
from firstfault_rules.lint._attention.score_flow import ScoreFlow, Softmax, follow_scores, value_product
from firstfault_rules.lint._attention.sites import AttentionSite, passed_operands
from firstfault_rules.lint._norms.fp32 import upcast_square
from firstfault_rules.lint._norms.statistics import squares_under

_TITLE = "Compute the scores in fp32"


@offered_as(_TITLE)
def fp32_fix(sites: Sequence[AttentionSite]) -> Fix:
    """Returns one fix for all the products that meet in the same softmax."""
    def_use, helper = sites[0].def_use, sites[0].helper
    starts = [site.helper.call if site.helper else site.product.node for site in sites]
    score_flow = follow_scores(def_use, starts)
    if score_flow.obstacle:
        raise FixUnavailable(score_flow.obstacle)
    require(bool(score_flow.exposed), "the scores come back from their function in a tuple")
    is_returned = _check_other_uses([*score_flow.results, *score_flow.stores], score_flow.carriers)
    rewrite = Rewrite(def_use, starts[0])
    _keep_wide(rewrite, score_flow, [side for site in sites for side in (site.product.left, site.product.right)])
    operands = [operand for site in sites for operand in _upcast_product(rewrite, site)]
    for mixer in score_flow.mixers:
        _mix_in_fp32(
            rewrite, mixer, score_flow, [*starts, *(other.node for other in score_flow.mixers if other is not mixer)]
        )
    inputs = [operand for operand in operands if not is_wide_already(def_use, operand)]
    inputs = [*filter(None, (model_of_cast(def_use, cast) for cast in score_flow.downcasts)), *inputs]
    values = [value for softmax in score_flow.exposed if (value := _value_of(def_use, softmax.call))]
    if inputs or not operands:
        _cast_back(rewrite, score_flow, NarrowDtype(rewrite, inputs, values), [*values, *inputs])
    else:  # only autocast had lowered them, so no tensor has the dtype to cast back to
        reads = (
            read.node for read in score_flow.dtype_reads if not _only_feeds(def_use, read.node, score_flow.carriers)
        )
        lowered = (each.call for each in score_flow.narrow if def_use.context.precision(each.call).dtype != "fp32")
        for node in (*reads, *lowered):
            _check_fp32_will_do(def_use, node)
    edits = require(
        rewrite.edits() or None, "the block around it already switches autocast off, but for another device"
    )
    roles: dict[ast.expr, InputRole] = {tensor_of(def_use, value): "value" for value in values}
    roles |= {tensor_of(def_use, operand): "query" for operand in operands}
    return Fix(
        id="fp32-attention",
        title=f"{_TITLE} (they are returned in fp32)" if score_flow.results else _TITLE,
        safety="unsafe" if is_returned else "safe",
        edits=edits,
        proof=None if helper else cut_out(rewrite, score_flow.passed, score_flow.exposed[0].call, roles),
    )


def _check_other_uses(uses: list[Use], scores: set[Node]) -> bool:
    """Withholds the fix if fp32 may not do where the scores are returned or stored. True if that is out of sight."""
    found = dependence_on_dtype(uses, only_under_autocast=False, settled=scores)
    require(found.place is None, f"the scores would become fp32, and {found.place} may need them in 16 bits")
    return found.is_returned


def _upcast_product(rewrite: Rewrite, site: AttentionSite) -> list[ast.expr]:
    """Gives the operands, if they are in the function that has the softmax."""
    product, helper = site.product, site.helper
    require("out" not in product.operation.keywords, "the product is written into another tensor")
    if helper:
        inner = follow_scores(helper.def_use, [product.node])
        is_free = not (inner.obstacle or inner.downcasts or inner.mixers)
        require(is_free, "the function that computes the scores needs them in 16 bits")
        _check_other_uses(inner.stores, inner.carriers)
        passed = passed_operands(helper, product)
        if passed and not product.addend and not product.weight and _only_computes(helper, product.node):
            name_operands(rewrite, helper.call, dict(zip(passed, ("query", "key"), strict=False)))
            upcast(rewrite, passed)
            without_autocast(rewrite, helper.call, passed, "scores")
            return passed
        # Changing what a helper returns is sound only where this is its one caller.
        is_own = helper.function.name.startswith("_") or rewrite.module.class_of(helper.function) is not None
        is_own = is_own and site.node is product.node and helper.def_use is site.def_use
        is_own = is_own and len(all_callers(helper.def_use, product.node)) == 1
        require(is_own, "the function that computes the scores may have other callers")
    sides = [product.left, product.right]
    name_operands(rewrite, product.node, {product.left: "query", product.right: "key"})
    # An elementwise product promotes its other factor, which may be wider.
    operands = sides[:1] if product.operation.name == "mul" else [*sides, *filter(None, [product.weight])]
    buffer = None
    if product.addend:
        require(product.operation.name != "linear", "the bias of `F.linear` may be None, which cannot be upcast")
        made = site.def_use.operation(product.addend)
        buffer = made.keywords.get("dtype") if made and made.name in ("empty", "zeros") else None
        operands += [] if buffer else [product.addend]
    dtype = upcast(rewrite, operands)
    if buffer:
        rewrite.replace(buffer, dtype or rewrite.names.library("torch.float32"))
    without_autocast(rewrite, product.node, sides, "scores")
    return [] if helper else sides


def _mix_in_fp32(rewrite: Rewrite, mixer: Operation, score_flow: ScoreFlow, others: list[Node]) -> None:
    """Runs the layer of talking heads in fp32. It is still called, so that its hooks and adapters stay at work."""
    def_use, call = rewrite.def_use, mixer.node
    statement = rewrite.module.statement_of(call)
    is_alone = all(rewrite.module.statement_of(other) is not statement for other in others)
    require(is_alone, "the scores are computed and mixed in one statement")
    assert isinstance(call, ast.expr)
    if product := product_at(def_use, call):
        require(product.addend is None, "the product that mixes the scores also adds to them")
        weight = product.right if product.left in score_flow.carriers else product.left
        name_operands(rewrite, call, {weight: "mixing"})
        upcast(rewrite, [weight])
        without_autocast(rewrite, call, [weight], "mixed")
        return
    assert isinstance(call, ast.Call)
    is_plain = is_path(call.func) and len(call.args) == 1 and not runs_conditionally(def_use, call)
    require(is_plain, "the layer that mixes the scores is not called plainly, so it cannot be given fp32 weights")
    require_torch(def_use.context, (2, 0), "running the layer that mixes the scores on fp32 weights")
    file = user_of(def_use, call, "script", "trace", "onnx", "fx", "compile", "flat-parameters")
    require(
        file is None, f"giving fp32 weights to the layer that mixes the scores may break what {file} does with a model"
    )
    name_operands(rewrite, call, {call.args[0]: "scores"})
    layer, weights = rewrite.text(call.func), rewrite.names.fresh("fp32_weights")
    wide = f"p.to({at_least_fp32(rewrite, call, 'p.dtype')})"
    rewrite.prepend(statement, f"{weights} = {{name: {wide} for name, p in {layer}.named_parameters()}}")
    function = rewrite.names.library("torch.func.functional_call")
    rewrite.replace(call, f"{function}({layer}, {weights}, ", call.args[0], ")")
    without_autocast(rewrite, call, call.args, "mixed")


def _only_computes(helper: Helper, allowed: ast.expr | None = None) -> bool:
    """Whether it runs no layer and no further product, so it works on fp32 whatever the dtype of the model."""
    for node in ast.walk(helper.function):
        name = helper.def_use.name_of(node) if isinstance(node, ast.Call | ast.BinOp) else "other"
        if node is not allowed and (name in PRODUCTS or name in ("layer", "linear") or name.startswith("conv")):
            return False
        if not name and isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            return False
    return True


def _keep_wide(rewrite: Rewrite, score_flow: ScoreFlow, operands: list[ast.expr]) -> None:
    """Takes out what would bring the scores back into the range of fp16 before the softmax."""
    def_use = rewrite.def_use
    narrow = [dtype_sources(def_use, operand) for operand in operands if not is_wide_already(def_use, operand)]
    for cast in score_flow.downcasts:
        model = require(model_of_cast(def_use, cast), "the scores are cast before the softmax, perhaps back to 16 bits")
        if score_flow.carriers.issuperset(def_use.origins(cast.args[0])) and dtype_sources(def_use, model) in narrow:
            drop_cast(rewrite, cast)
        else:  # it may also widen them, or the scores of another branch
            widen_cast(rewrite, cast)
    for step in filter(None, map(def_use.operation, score_flow.carriers)):
        if step.name == "where" and not score_flow.dtype_reads:
            require_torch(def_use.context, (1, 12), "`where` between fp32 scores and another dtype")
        terms = [term for term in step.args if isinstance(term, ast.BinOp)] if step.name == "add" else []
        for term in terms:  # `mask * -1e9` would be -inf in fp16
            is_low = isinstance(number := literal(term.right), float) and number < -FP16_MAX
            is_narrow = is_low and term not in score_flow.carriers and def_use.context.precision(term).is_at_risk
            if is_narrow and not _takes_dtype_of_scores(def_use, term, score_flow):
                upcast(rewrite, [term], in_line=True)
        for other in (arg for arg in step.args if step.name in ("add", "sub") and arg not in score_flow.carriers):
            for square in squares_under(def_use, other):  # the other terms of a squared distance overflow as readily
                require(
                    other in rewrite.module.ancestors(square.node),
                    "a square that is added to the scores overflows too, and is computed elsewhere",
                )
                upcast_square(rewrite, square)
        # The lowest fp16 value no longer hides a key once the scores can be lower.
        value = step.argument(2, "value") if step.name == "masked_fill" else None
        limits = (def_use.operation(node) for node in ast.walk(value)) if value else ()
        for limit in (found for found in limits if found and found.name == "finfo" and found.subject):
            if isinstance(step.subject, ast.Name) and def_use.name_of(limit.subject) == "dtype":
                rewrite.replace(limit.args[0], f"{step.subject.id}.dtype")


def _takes_dtype_of_scores(def_use: DefUse, term: ast.expr, score_flow: ScoreFlow) -> bool:
    """Whether it follows the scores' dtype, as `mask.to(scores.dtype) * -1e9` does, and so widens with them."""
    cast = def_use.operation(tensor_of(def_use, term))
    reads = (read.node for read in score_flow.dtype_reads if _only_feeds(def_use, read.node, score_flow.carriers))
    return cast is not None and cast.name in CASTS and any(read in (cast.node, *cast.args[1:]) for read in reads)


def _cast_back(rewrite: Rewrite, score_flow: ScoreFlow, dtype: NarrowDtype, models: list[ast.expr]) -> None:
    """Gives what follows the softmax the dtype that it had, which is that of the `models`."""
    def_use = rewrite.def_use
    for read in score_flow.dtype_reads:
        assert isinstance(read.node, ast.expr)
        if _only_feeds(def_use, read.node, score_flow.carriers):
            continue
        _check_autocast_dtype(def_use, read.node, models)
        if read.name == "dtype":
            rewrite.replace(read.node, dtype.at(read.node))
        else:
            rewrite.replace(read.node, *rewrite.grouped(read.args[0]), dtype.cast_at(read.node))
    for softmax in score_flow.narrow:
        if softmax.helper and not _returns_weights(softmax.helper):
            _cast_back_in_helper(rewrite, softmax, softmax.helper)
        elif not is_cast_at_once(def_use, softmax.call) and (
            weights := _weights_to_cast(def_use, softmax.call, models)
        ):
            rewrite.append(weights, dtype.cast_at(weights))


def _weights_to_cast(def_use: DefUse, softmax: ast.expr, models: list[ast.expr]) -> ast.expr | None:
    """Returns the weights to cast back: mostly the softmax itself. Its result may have been fp32 all along, though."""
    precision = def_use.context.precision(softmax)
    if precision.dtype != "fp32":
        _check_autocast_dtype(def_use, softmax, models)
        return softmax
    # CUDA's autocast or a term in fp32 has made it so. Only the product with the values may need another dtype.
    if precision.autocast:
        found = dependence_on_dtype(uses_of(def_use, softmax), only_under_autocast=True)
        if not found.place and not found.is_returned:
            return softmax
    applied, value = value_product(def_use, softmax), _value_of(def_use, softmax)
    return applied[1] if applied and value and (precision.autocast or is_path(def_use.root(value))) else None


def _check_autocast_dtype(def_use: DefUse, node: ast.expr, models: list[ast.expr]) -> None:
    """Checks the dtype to cast back to.

    Under autocast the scores had 16 bits even if q and v have not, so a cast to their dtype may not restore it.
    """
    model = def_use.context.precision(models[0] if models else node)
    if model.autocast and not model.product and model.origin != model.autocast:
        _check_fp32_will_do(def_use, node)


def _check_fp32_will_do(def_use: DefUse, weights: Node) -> None:
    place = dependence_on_dtype(uses_of(def_use, weights), only_under_autocast=True).place
    require(place is None, f"under autocast the weights may become fp32, and {place} may need them in 16 bits")


def _returns_weights(helper: Helper) -> bool:
    results = (node.value for node in ast.walk(helper.function) if isinstance(node, ast.Return))
    return _only_computes(helper) and not any(isinstance(result, ast.Tuple) for result in results)


def _cast_back_in_helper(rewrite: Rewrite, softmax: Softmax, helper: Helper) -> None:
    """Casts back in a helper that applies the weights itself, which changes nothing for its other callers."""
    require(helper.def_use is rewrite.def_use, "the function that has the softmax is in another file")
    def_use = helper.def_use
    score_flow = follow_scores(def_use, require(softmax.parameter, "the softmax is out of sight").uses)
    is_contained = all(_only_feeds(def_use, read.node, score_flow.carriers) for read in score_flow.dtype_reads)
    require(is_contained, "the function that has the softmax gives other tensors the dtype of the scores")
    for inner in dict.fromkeys([*score_flow.exposed, *score_flow.narrow]):
        value = require(
            _value_of(def_use, inner.call), "the function that has the softmax has no values to cast back to"
        )
        is_recast = any(sets_dtype(def_use, use) for _, use in def_use.consumers(inner.call))
        require(
            not is_recast and inner.helper is None, "the function that has the softmax casts or hands on the weights"
        )
        rewrite.append(inner.call, NarrowDtype(rewrite, [], [value]).cast_at(inner.call))


def _value_of(def_use: DefUse, weights: ast.expr) -> ast.expr | None:
    found = value_product(def_use, weights)
    return found and (found[0].right if found[1] is found[0].left else found[0].left)


def _only_feeds(def_use: DefUse, node: Node, scores: set[Node]) -> bool:
    """Whether all that is computed from this node ends up in the scores, as a mask or a fill value does."""
    pending, seen = [node], {node}
    for current in pending:
        for use in def_use.uses(current):
            consumer = def_use.consumer(use)
            if not isinstance(consumer, ast.expr | ast.AugAssign):
                return False
            if consumer not in scores and consumer not in seen:
                seen.add(consumer)
                pending.append(consumer)
    return True
