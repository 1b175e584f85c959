"""Names the axes of q, k, v and the scores, and turns each tensor to SDPA's layout: (..., length, features)."""

import ast
from dataclasses import dataclass

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.kinds import kind_of
from firstfault_engine.analysis.def_use.ndim import ndim_of
from firstfault_engine.analysis.def_use.operations import Operation, integers, literal, spread_out
from firstfault_engine.analysis.def_use.products import Product
from firstfault_engine.analysis.module import argument
from firstfault_engine.analysis.operator_table import CASTS, TRANSPOSES, VIEWS
from firstfault_engine.fixes.rewriting.rewrite import Rewrite, as_primary
from firstfault_engine.fixes.rewriting.unavailable import FixUnavailable, require
from firstfault_rules.lint.attention_overflow.sdpa.chain import Chain, Ending, Step, stacked_layers

Axes = list[str]  # a first "..." stands for any number of axes

_FEATURES = "value features"
_ONE_QUERY = "one query"  # the axis that SDPA needs, and attention with a single query may not have


@dataclass
class Operand:
    node: ast.expr
    axes: Axes
    wanted: Axes


@dataclass
class Layout:
    query: Operand
    key: Operand
    value: Operand
    scores: Axes  # as SDPA has them
    masks: Axes  # as the scores are when masks and biases meet them
    result: Axes  # as SDPA gives it
    wanted_result: Axes
    is_turned: bool  # somewhere the scores have their axes in another order than SDPA's


def read_layout(def_use: DefUse, chain: Chain, ending: Ending) -> Layout:
    product = chain.product
    ndim = _ndim_of_scores(def_use, chain, ending.product)
    if product.pattern:
        left, right, scores = _einsum_axes(def_use, product.pattern, ndim, of_scores=2)
    else:
        batch = ["..."] if ndim is None else [f"batch {number}" for number in range(ndim - 2)]
        left, right, scores = [*batch, "rows", "inner"], [*batch, "inner", "columns"], [*batch, "rows", "columns"]
        right = [*batch, "columns", "inner"] if product.operation.name == "linear" else right
    _check_reshapes(def_use, chain, scores)
    mask_ndims = (ndim_of(def_use, step.operand) or 0 for step in chain.of_kind("bias", "fill"))
    is_fixed = "..." not in scores and not chain.of_kind("reshape")
    require(not is_fixed or max(mask_ndims, default=0) <= len(scores), "a mask adds an axis to the scores")
    inner = [axis for axis in left if axis in right and axis not in scores]
    require(len(inner) == 1 and {*left, *right} == {*scores, *inner}, "the product does not sum over exactly one axis")

    seen, weights, keys = _follow_axes(def_use, chain, ending, scores)
    require((keys in left) != (keys in right), "the softmax is over a batch axis")
    (query, query_axes), (key, key_axes) = sorted(
        [(product.left, left), (product.right, right)], key=lambda side: keys in side[1]
    )
    rows = next((axis for axis in reversed(scores) if axis not in key_axes), _ONE_QUERY)
    batch = [axis for axis in scores if axis not in (rows, keys)]
    canonical = [*batch, rows, keys]
    has_every_axis = {*batch, rows} <= {*query_axes}
    require(
        has_every_axis or not any(step.is_indexed for step in chain.steps),
        "the scores are filled by index, and q lacks one of their axes",
    )
    masks = _axes_of_masks(def_use, chain, seen, canonical)

    value_axes, result_axes = _value_axes(def_use, ending, weights, ndim)
    result = [*batch, rows, _FEATURES]
    kept = [axis for axis in result if axis != _ONE_QUERY]
    require({keys, _FEATURES} <= {*value_axes} <= {*batch, keys, _FEATURES}, "the softmax is not over the keys")
    require(sorted(result_axes) == sorted(kept), "the product with the values sums over other axes")
    return Layout(
        query=Operand(query, query_axes, [*batch, rows, *inner]),
        key=Operand(key, key_axes, [*batch, keys, *inner]),
        value=Operand(ending.value, value_axes, [*batch, keys, _FEATURES]),
        scores=canonical,
        masks=masks,
        result=result,
        wanted_result=result_axes,
        is_turned=scores != canonical or bool(chain.of_kind("transpose")),
    )


def arranged(rewrite: Rewrite, operand: Operand) -> str:
    """Returns the operand in SDPA's layout.

    A transpose that only served the product is taken off, not answered by another.
    """
    def_use = rewrite.def_use
    node = operand.node
    if operand.axes != operand.wanted:
        inner = node
        while (operation := def_use.operation(inner)) and operation.subject and _keeps_axes(def_use, operation):
            inner = operation.subject
        is_turn = operation and operation.name in TRANSPOSES and _undone(operation, operand) == operand.wanted
        if operation and is_turn:
            rewrite.replace_with_primary(inner, rewrite.primary(operation.args[0]))
            return rewrite.text(node)
    return turned(rewrite.text(node), operand.axes, operand.wanted)


def turned(text: str, axes: Axes, wanted: Axes) -> str:
    """Returns an expression with its axes reordered, and one of size 1 put in for each that it lacks."""
    if _ONE_QUERY in axes and _ONE_QUERY not in wanted:
        text = f"{as_primary(text)}.squeeze({axes.index(_ONE_QUERY) - len(axes)})"
        axes = [axis for axis in axes if axis != _ONE_QUERY]
    order = [axes.index(axis) for axis in wanted if axis in axes]
    moved = [place for place, source in enumerate(order) if place != source]
    is_open = axes[0] == "..."
    calls = ""
    if len(moved) == 2:
        is_from_end = is_open or moved[0] == len(axes) - 2
        first, second = (place - len(axes) if is_from_end else place for place in moved)
        calls = f".transpose({first}, {second})"
    elif moved:
        require(not is_open, "q, k or v must be transposed, and their number of axes is not known")
        calls = f".permute({', '.join(map(str, order))})"
    missing = [place for place, axis in enumerate(wanted) if axis not in axes]
    require(not (missing and "..." in wanted), "q, k or v must be transposed, and their number of axes is not known")
    calls += "".join(f".unsqueeze({place})" for place in missing)
    return as_primary(text) + calls if calls else text


def _follow_axes(def_use: DefUse, chain: Chain, ending: Ending, scores: Axes) -> tuple[dict[Step, Axes], Axes, str]:
    """The axes that each step meets, those of the weights after the last, and the one that the softmax is over."""
    axes, keys, seen = scores, "", {}
    for step in chain.steps:
        seen[step] = axes
        if step.operation.name in ("squeeze", "unsqueeze"):
            # Where the axis is longer than 1 a squeeze does nothing, and only bmm is sure to raise for that.
            require(
                ending.product.operation.name == "bmm",
                "the scores are squeezed along an axis that may be longer than 1",
            )
            axes = _with_axis_toggled(step.operation, axes, scores)
        elif step.kind == "transpose":
            axes = require(
                _transposed(step.operation, axes), "the scores are transposed, and their number of axes is not known"
            )
        elif step.kind == "softmax":
            require(keys in ("", _softmax_axis(def_use, step, axes)), "the branches differ in the softmax's axis")
            keys = _softmax_axis(def_use, step, axes)
    return seen, axes, keys


def _axes_of_masks(def_use: DefUse, chain: Chain, seen: dict[Step, Axes], canonical: Axes) -> Axes:
    """Returns the one order of axes in which all masks meet the scores. Only plain ones can be turned to SDPA's."""
    masks = next((seen[step] for step in chain.of_kind("bias", "fill")), canonical)
    for step in chain.of_kind("scale", "bias", "fill", "shift", "reshape"):
        is_number = step.kind == "scale" and kind_of(def_use, step.operand) == "number"
        can_turn = step.kind in ("bias", "fill") and not step.is_indexed
        is_in_line = seen[step] == masks and (can_turn or masks == canonical)
        require(is_number or is_in_line, "the scores are scaled or masked with their axes in another order")
    return masks


def _check_reshapes(def_use: DefUse, chain: Chain, scores: Axes) -> None:
    """Checks that scores which are reshaped to meet a mask are shaped back at once."""
    steps = chain.steps
    places = [place for place, step in enumerate(steps) if step.kind == "reshape"]
    require(len(places) % 2 == 0, "the scores are reshaped, and not shaped back")
    for there, back in zip(places[::2], places[1::2], strict=True):
        between = steps[there + 1 : back]
        require(
            bool(between) and all(step.kind in ("bias", "fill") for step in between),
            "more than masks is applied to the scores while they are reshaped",
        )
        is_back = "..." not in scores and ndim_of(def_use, steps[back].operation.node) == len(scores)
        ends = {tuple(map(ast.dump, spread_out(steps[place].operation.args[1:])[-2:])) for place in (there, back)}
        require(
            is_back and len(ends) == 1 and steps[there].conditions == steps[back].conditions,
            "the scores are reshaped, and may not be shaped back",
        )


def _ndim_of_scores(def_use: DefUse, chain: Chain, applied: Product) -> int | None:
    product = chain.product
    ndims = [ndim_of(def_use, side) for side in (product.left, product.right)]
    require(1 not in ndims, "q or k has only one axis")
    for each in (product, applied):
        if each.pattern is None and (ndim := ndim_of(def_use, each.node)):
            return ndim
    if product.pattern or product.operation.name == "linear":
        return None if product.pattern else ndims[0]
    turns = def_use.sources(product.right, (VIEWS | CASTS | {"mul", "div"}) - TRANSPOSES)
    has_rows = (turn.name in TRANSPOSES or _is_convolution(def_use, turn) for turn in turns)
    require(bool(ndims[1]) or (bool(turns) and all(has_rows)), "the keys may have only one axis")
    if applied.pattern:
        terms = _terms(def_use, applied.pattern)
        weights = terms[0 if def_use.sources(applied.left, VIEWS | CASTS | {"dropout"}) else 1]
        if "..." not in weights and len(terms[0]) == len(terms[1]):
            return len(weights)
    # `k.transpose(2, 3)` in a product can only be meant for the last two axes.
    last = def_use.origins(product.right, CASTS | {"contiguous"})
    turn = def_use.operation(last[0]) if len(last) == 1 else None
    swapped = integers(turn.args[1:]) if turn and turn.name == "transpose" else None
    if not ndims[1] and swapped and min(swapped) >= 0 and max(swapped) - min(swapped) == 1:
        ndims[1] = max(swapped) + 1
    # Keys that are one matrix may be shared by a batch of queries.
    return max(ndim or 0 for ndim in ndims) if ndims[0] or (ndims[1] or 0) > 2 else None


def _is_convolution(def_use: DefUse, operation: Operation) -> bool:
    return bool(operation.layers) and all(def_use.name_of(layer).startswith("Conv") for layer in operation.layers)


def _terms(def_use: DefUse, pattern: ast.expr) -> list[Axes]:
    """The axes of both operands and of the result, as an einsum names them."""
    origins = def_use.origins(pattern)
    match origins[0].values if len(origins) == 1 and isinstance(origins[0], ast.JoinedStr) else origins:
        case [ast.Constant(value=str(text))] if text.count("->") == 1 and text.count(",") == 1:
            call = def_use.module.parent(pattern)
            is_einops = isinstance(call, ast.Call) and call.args[-1] is pattern
            texts = text.replace("->", ",").replace("...", " . ").split(",")
            terms = [term.split() if is_einops else list(term.replace(" ", "")) for term in texts]
        case _:
            raise FixUnavailable("the einsum's pattern is not a plain string")
    require(
        all(len(set(term)) == len(term) and "." not in term[1:] for term in terms),
        "the einsum repeats an axis, or has `...` in only some places",
    )
    require(len({"." in term for term in terms}) == 1, "the einsum repeats an axis, or has `...` in only some places")
    return [["..." if axis == "." else axis for axis in term] for term in terms]


def _einsum_axes(def_use: DefUse, pattern: ast.expr, ndim: int | None, of_scores: int) -> list[Axes]:
    terms = _terms(def_use, pattern)
    if ndim is None or terms[0][:1] != ["..."]:
        return terms
    batch = [f"batch {number}" for number in range(ndim - len(terms[of_scores]) + 1)]
    return [batch + term[1:] for term in terms]


def _value_axes(def_use: DefUse, ending: Ending, weights: Axes, ndim: int | None) -> tuple[Axes, Axes]:
    """The axes of the values and of the result, in the names that the weights have."""
    product = ending.product
    side = 0 if ending.weights is product.left else 1
    require(len(weights) > (weights[0] == "...") + 1, "the weights are a vector")
    if product.pattern is None:
        require(ndim_of(def_use, ending.value) != 1, "the values are a vector")
        *batch, rows, columns = weights
        if side == 0:
            return [*batch, columns, _FEATURES], [*batch, rows, _FEATURES]
        return [*batch, _FEATURES, rows], [*batch, _FEATURES, columns]
    terms = _einsum_axes(def_use, product.pattern, None if weights[0] == "..." else len(weights), side)
    is_alike = len(terms[side]) == len(weights) and (terms[side][0] == "...") == (weights[0] == "...")
    require(
        is_alike and len({*terms[1 - side]} - {*terms[side]}) == 1,
        "the einsum with the values is no weighted sum over the keys",
    )
    names = dict(zip(terms[side], weights, strict=True))
    return [names.get(axis, _FEATURES) for axis in terms[1 - side]], [names.get(axis, _FEATURES) for axis in terms[2]]


def _softmax_axis(def_use: DefUse, step: Step, axes: Axes) -> str:
    operation = step.operation
    require(not operation.is_layer or bool(operation.layers), "the softmax layer is built out of sight")
    layers = [
        layer for layer in stacked_layers(def_use, operation)[:1] or operation.layers if isinstance(layer, ast.Call)
    ]
    given = [argument(layer, None, "dim") or argument(layer, 0) for layer in layers]
    require(not layers or not operation.keywords, "the call overrides the softmax's axis")
    dims = {literal(dim) for dim in given or [operation.argument(1, "dim", "axis")]}
    return axes[require(_place(dims.pop(), axes) if len(dims) == 1 else None, "the softmax's axis is not known")]


def _place(axis: object, axes: Axes) -> int | None:
    if not isinstance(axis, int):
        return None
    named = len(axes) - (axes[0] == "...")
    return len(axes) + axis if -named <= axis < 0 else axis if 0 <= axis < named == len(axes) else None


def _transposed(operation: Operation, axes: Axes) -> Axes | None:
    if operation.name == "mT" or (operation.name in ("T", "t") and len(axes) == 2 and axes[0] != "..."):
        return [*axes[:-2], axes[-1], axes[-2]]
    places = [place for axis in integers(operation.args[1:]) or [] if (place := _place(axis, axes)) is not None]
    if operation.name == "permute" and sorted(places) == list(range(len(axes))):
        return [axes[place] for place in places]
    if operation.name == "transpose" and len(places) == 2:
        swap = {places[0]: places[1], places[1]: places[0]}
        return [axes[swap.get(place, place)] for place in range(len(axes))]
    return None


def _with_axis_toggled(operation: Operation, axes: Axes, whole: Axes) -> Axes:
    """The axes after a squeeze, or after the unsqueeze that brings that axis back."""
    axis, squeezed = literal(operation.argument(1, "dim")), [name for name in whole if name not in axes]
    require(len(squeezed) == (operation.name == "unsqueeze"), "more than one axis of the scores is squeezed or added")
    place = require(
        _place(axis, [*axes, *squeezed]), "the scores are squeezed or unsqueezed along an axis that is not known"
    )
    return [*axes[:place], *squeezed, *axes[place + (not squeezed) :]]


def _undone(operation: Operation, operand: Operand) -> Axes | None:
    """The axes before a transpose. `.T` is taken for a matrix's, as torch deprecates it for anything else."""
    axes = operand.axes
    if operation.name in ("T", "t"):
        return [*axes[:-2], axes[-1], axes[-2]]
    twice = (once := _transposed(operation, axes)) and _transposed(operation, once)
    return once if twice == axes else None


def _keeps_axes(def_use: DefUse, operation: Operation) -> bool:
    is_scaling = operation.name in ("mul", "div") and kind_of(def_use, operation.argument(1)) == "number"
    return is_scaling or operation.name in CASTS or operation.name == "contiguous"
