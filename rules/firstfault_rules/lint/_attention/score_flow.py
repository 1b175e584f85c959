"""Follows scores forward, through scaling, masks, bias and helpers, to the softmaxes that they reach."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from firstfault_engine.analysis.def_use.bindings import Binding, Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.dependence import Use, can_store_any_dtype
from firstfault_engine.analysis.def_use.helpers import MAX_HELPER_DEPTH, Helper, helper_of
from firstfault_engine.analysis.def_use.kinds import is_upcast
from firstfault_engine.analysis.def_use.operations import Operation
from firstfault_engine.analysis.def_use.products import Product, product_at
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import ARITHMETIC, CASTS, CLAMPS, POOLS, PRODUCTS, SHAPE_READS, VIEWS
from firstfault_engine.analysis.precision import FP16_MAX

# These give fp32 when the scores are fp32, whatever the dtype of their other operands.
_PROMOTING = VIEWS | ARITHMETIC | CLAMPS | POOLS | {
    "masked_fill", "where", "cat", "stack", "tanh", "amax", "sum", "mean", "dropout", "identity", "split", "chunk",
    "unbind", "topk", "nan_to_num", "abs", "relu", "leaky_relu", "setitem", "fill_diagonal", "logsumexp",
}  # fmt: skip
_CEILINGS = ("tanh", "clamp", "clamp_max", "minimum")
_ONLY_SHAPE_OF_SECOND = frozenset({"view_as", "reshape_as", "expand_as"})
_NO_FLOAT_RESULT = SHAPE_READS | {
    "argmax", "argsort", "isnan", "isinf", "isfinite", "item", "tolist", "eq", "ne", "ge", "gt", "le", "lt",
    "builtins.print", "builtins.len",
}  # fmt: skip
_WEIGHTING = VIEWS | CASTS | ARITHMETIC | {"dropout", "identity", "masked_fill", "layer", "nan_to_num"}


class Softmax(NamedTuple):
    call: ast.expr
    helper: Helper | None = None  # the call runs a function that holds the softmax...
    parameter: Binding | None = None  # ...and takes the scores as this


class _State(NamedTuple):
    is_wide: bool = False  # already upcast, so that a fix changes nothing from here on
    is_shifted: bool = False  # the row's maximum was subtracted, which turns an Inf into NaN
    is_capped: bool = False  # tanh or a clamp has made any Inf finite
    is_exponential: bool = False  # a softmax is being written out by hand
    is_mixed: bool = False  # it went through a layer or unknown code, so only a product with values shows attention


@dataclass
class ScoreFlow:
    exposed: list[Softmax] = field(default_factory=list)  # those that an overflow turns to NaN
    narrow: list[Softmax] = field(default_factory=list)  # those whose result has the scores' dtype
    carriers: set[Node] = field(default_factory=set)  # what has the scores' dtype
    passed: set[Node] = field(default_factory=set)  # those, and what follows an upcast
    dtype_reads: list[Operation] = field(default_factory=list)
    downcasts: list[Operation] = field(default_factory=list)
    mixers: list[Operation] = field(default_factory=list)  # the layers and weights that talking heads go through
    results: list[Use] = field(default_factory=list)  # where something of the scores' dtype is returned
    stores: list[Use] = field(default_factory=list)  # where it is stored or unpacked, or returned by a helper
    returned: bool = False
    returns_inf: bool = False  # it is returned with nothing before that makes an Inf finite
    is_exponentiated: bool = False  # with nothing before that makes an Inf finite
    obstacle: str | None = None  # why the scores cannot simply be fp32


def follow_scores(def_use: DefUse, starts: Iterable[Node], depth: int = 0) -> ScoreFlow:
    walk = _Walk(def_use, depth)
    walk.run(starts)
    return walk.score_flow


def value_product(def_use: DefUse, weights: Node) -> tuple[Product, ast.expr] | None:
    """Returns the product in which the weights are applied, and their side of it."""
    pending, seen = [weights], {weights}
    for node in pending:
        for use, operation in def_use.consumers(node):
            if operation and (product := product_at(def_use, operation.node)) and use in (product.left, product.right):
                return product, use
            following: list[Node] = [operation.node] if operation and operation.name in _WEIGHTING else []
            if isinstance(store := def_use.consumer(use), ast.Assign):
                following += _later_reads(def_use, store)
            pending += (more for more in following if more not in seen)
            seen.update(following)
    return None


def is_peak(def_use: DefUse, node: ast.expr) -> bool:
    """Whether it is the maximum of something along an axis."""
    root = def_use.root(node)
    unpacked = (binding.unpacked for binding in def_use.bindings(root)) if isinstance(root, ast.Name) else ()
    origins = [*def_use.origins(node, VIEWS), *unpacked]
    peaks = (origin.value if isinstance(origin, ast.Attribute) else origin for origin in origins)
    return any(peak and def_use.name_of(def_use.origins(peak, VIEWS)[0]) in ("amax", "max") for peak in peaks)


class _Walk:
    def __init__(self, def_use: DefUse, depth: int) -> None:
        self.def_use = def_use
        self.depth = depth
        self.score_flow = ScoreFlow()
        self._pending: list[tuple[Node, _State]] = []
        self._in_place: list[Operation] = []

    def run(self, starts: Iterable[Node]) -> None:
        self._pending = [(start, _State()) for start in starts]
        seen = set()
        for node, state in self._pending:
            if (node, state) not in seen:
                seen.add((node, state))
                uses = self.def_use.uses(node)
                self.score_flow.passed.add(node)
                if not state.is_wide:
                    self.score_flow.carriers.update([node, *uses])
                for use in uses:
                    self._visit(use, state)
        for operation in self._in_place:
            changed = operation.subject and self.def_use.root(operation.subject)
            if changed not in self.score_flow.carriers or (
                operation.name == "setitem" and not self._is_filling(operation)
            ):
                self.score_flow.obstacle = "the scores are written into another tensor"

    def _visit(self, use: ast.expr, state: _State) -> None:
        consumer = self.def_use.consumer(use)
        operation = self.def_use.operation(consumer)
        if isinstance(consumer, ast.Return) or (isinstance(consumer, ast.Tuple) and _is_output(self.def_use, consumer)):
            self.score_flow.returned = True
            self.score_flow.results += [] if state.is_wide else [Use(self.def_use, use)]
            self.score_flow.returns_inf |= not state.is_capped
        elif _holds(consumer, use):
            assert isinstance(consumer, ast.expr)
            self._pending.append((consumer, state))
        elif operation and operation.name == "append" and use is not operation.subject:
            self._append(operation, state)
        elif operation and ("softmax" in operation.name or operation.name == "softmin") and use is operation.subject:
            if "out" in operation.keywords:
                self._block(state, "the weights are written into another tensor")
            self._arrive(Softmax(_call_of(operation)), state, is_upcast(self.def_use, operation))
        elif operation:
            self._operate(use, operation, state)
        elif isinstance(consumer, ast.Call):
            self._call(use, consumer, state)
        elif isinstance(consumer, ast.Assign):
            self.score_flow.stores += [] if state.is_wide else [Use(self.def_use, use)]
            self._pending += ((read, state) for read in _later_reads(self.def_use, consumer))
            self._pending += ((top, state) for top in _unpacked_top(self.def_use, use, consumer))
        elif not isinstance(consumer, ast.Compare | ast.Delete | ast.FormattedValue | ast.Expr):
            self._block(state, "the scores are also used in a way that may need them in 16 bits")

    def _operate(self, use: ast.expr, operation: Operation, state: _State) -> None:
        name, is_subject = operation.name, use is operation.subject
        self.score_flow.is_exponentiated |= name == "exp" and not state.is_capped
        if "out" in operation.keywords:
            self._block(state, "the scores are written into another tensor")
        if name in _NO_FLOAT_RESULT or (name in _ONLY_SHAPE_OF_SECOND and not is_subject):
            return
        if name == "dtype" or (name in CASTS and not is_subject):
            self.score_flow.dtype_reads += [] if state.is_wide else [operation]
        elif name in CASTS:
            is_wide = is_upcast(self.def_use, operation)
            if not is_wide and not state.is_wide and not _only_moves(operation):
                self.score_flow.downcasts.append(operation)
            self._pending.append((operation.node, state._replace(is_wide=state.is_wide or is_wide)))
        elif name == "exp" and _is_log_normalised(self.def_use, use):
            if operation.in_place:
                self._block(state, "the softmax is computed in place, so its result cannot be cast back")
            self._arrive(Softmax(_call_of(operation)), state, False)
        elif name == "exp":
            self._pending.append((operation.node, state._replace(is_exponential=True)))
        elif name == "div" and state.is_exponential and (state.is_shifted or _divides_by_sum(self.def_use, operation)):
            if isinstance(operation.node, ast.expr) and not operation.in_place:
                # With no shift it is mostly a similarity of unit vectors, unless it goes on to weigh values.
                is_doubtful = state.is_mixed or not state.is_shifted
                self._arrive(Softmax(operation.node), state._replace(is_mixed=is_doubtful), False)
            else:
                self._block(state, "the softmax is computed in place, so its result cannot be cast back")
        elif name in _PROMOTING or (is_subject and (name.endswith("_like") or name.startswith("new_"))):
            self._in_place += [operation] if operation.in_place and not state.is_wide else []
            if not (name.endswith("_like") and "dtype" in operation.keywords):
                self._pending.append((operation.node, self._after(operation, state)))
        elif _is_linear_layer(self.def_use, operation) or self._mixes_with_weights(use, operation):
            if not state.is_wide and operation not in self.score_flow.mixers:
                self.score_flow.mixers.append(operation)
            self._pending.append((operation.node, state._replace(is_mixed=True)))
        elif name == "layer":
            self._leave(_call_of(operation), state, comes_back=True)
        elif (product := product_at(self.def_use, operation.node)) and use is product.addend:
            self._block(state, "the scores are added within another product, which refuses mixed dtypes")
            self._pending.append((operation.node, state))
        elif name == "apply" and "softmax" in ast.unparse(operation.args[0]).lower():
            self._block(state, "the softmax is a custom autograd function, which may need 16 bits")
            self._arrive(Softmax(_call_of(operation)), state, False)
        elif operation.is_method and not is_subject and name not in PRODUCTS:  # a method of something else
            self._leave(_call_of(operation), state, _is_rebound(self.def_use, use, operation.node))
        else:
            self._block(
                state, f"the scores go through `{name.removeprefix('builtins.')}`, which may need them in 16 bits"
            )

    def _mixes_with_weights(self, use: ast.expr, operation: Operation) -> bool:
        """Whether it is talking heads, with the layer written out as a product."""
        product = product_at(self.def_use, operation.node)
        if product is None or use not in (product.left, product.right):
            return False
        other = self.def_use.root(product.right if use is product.left else product.left)
        return isinstance(other, ast.Attribute) and self.def_use.context.precision(other).learned

    def _after(self, operation: Operation, state: _State) -> _State:
        if operation.name == "sub" and len(operation.args) > 1 and is_peak(self.def_use, operation.args[1]):
            return state._replace(is_shifted=not state.is_capped)
        if operation.name == "nan_to_num" or (not state.is_shifted and self._caps(operation)):
            return state._replace(is_capped=True)
        return state

    def _caps(self, operation: Operation) -> bool:
        """Whether it sets a ceiling that fp16 can hold."""
        has_ceiling = operation.name in _CEILINGS and (operation.name != "clamp" or operation.argument(2, "max"))
        if not has_ceiling or not isinstance(operation.node, ast.expr):
            return False
        return self.def_use.context.precision(operation.node).range.high <= FP16_MAX

    def _call(self, use: ast.expr, call: ast.Call, state: _State) -> None:
        helper = helper_of(self.def_use, call) if self.depth < MAX_HELPER_DEPTH else None
        parameter = helper and next((name for name, value in helper.arguments().items() if value is use), None)
        if helper is None or parameter is None:
            self._leave(call, state, _is_rebound(self.def_use, use, call))
            return
        inner = follow_scores(helper.def_use, parameter.uses, self.depth + 1)
        if inner.obstacle or inner.downcasts or inner.mixers:
            self._block(state, inner.obstacle or "a function that is given the scores needs them in 16 bits")
        if not state.is_wide:
            # What it returns is followed as the scores below, unless it has a softmax of its own.
            leaving = [*inner.stores, *(inner.results if inner.exposed else ())]
            self.score_flow.stores += (each._replace(callers=((self.def_use, call), *each.callers)) for each in leaving)
        if inner.exposed:
            self._arrive(Softmax(call, helper, parameter), state, not inner.narrow and not inner.dtype_reads)
        elif inner.is_exponentiated and "softmax" in helper.function.name.lower():
            self._leave(call, state, comes_back=False)  # a variant, whose steps are not a plain softmax's
        elif inner.returned:
            is_capped = state.is_capped or not (inner.returns_inf or state.is_shifted)
            self._pending.append((call, state._replace(is_capped=is_capped)))

    def _append(self, append: Operation, state: _State) -> None:
        """Follows an `append`: the list stands for the scores from here on."""
        lists = self.def_use.bindings(append.subject) if isinstance(append.subject, ast.Name) else ()
        if not lists or any(isinstance(binding.site, ast.arg) for binding in lists):
            self._block(state, "the scores are kept in a list that other code reads")
        uses = (use for binding in lists for use in binding.uses)
        self._pending += ((use, state) for use in uses if self.def_use.name_of(self.def_use.consumer(use)) != "append")

    def _leave(self, call: ast.expr, state: _State, comes_back: bool) -> None:
        assert isinstance(call, ast.Call)
        self._block(state, "the scores are passed to code that may need them in 16 bits")
        if "softmax" in ast.unparse(call.func).lower():
            self._arrive(Softmax(call), state, False)
        elif _may_be_softmax(self.def_use, call.func):
            self._arrive(Softmax(call), state._replace(is_mixed=True), False)
        elif comes_back:
            self._pending.append((call, state._replace(is_wide=True, is_mixed=True)))

    def _arrive(self, softmax: Softmax, state: _State, is_widening: bool) -> None:
        is_attention = not state.is_mixed or value_product(self.def_use, softmax.call)
        if is_attention and not state.is_capped and softmax not in self.score_flow.exposed:
            self.score_flow.exposed.append(softmax)
        if not state.is_wide and not is_widening and softmax not in self.score_flow.narrow:
            self.score_flow.narrow.append(softmax)

    def _block(self, state: _State, reason: str) -> None:
        if not state.is_wide:
            self.score_flow.obstacle = self.score_flow.obstacle or reason

    def _is_filling(self, store: Operation) -> bool:
        return store.args[2] in self.score_flow.carriers or can_store_any_dtype(self.def_use, store)


def _later_reads(def_use: DefUse, store: ast.Assign) -> list[ast.expr]:
    """Where the function reads `self.scores` back, unless it sets that again on the same path."""
    function, target = def_use.module.function_of(store), store.targets[-1]
    if function is None or not isinstance(target, ast.Attribute) or not def_use.is_self(target.value):
        return []
    alike = (node for node in ast.walk(function) if isinstance(node, ast.Attribute) and node.attr == target.attr)
    others = [node for node in alike if node is not target and def_use.is_self(node.value)]
    later = [node for node in others if node.lineno > store.lineno and not _are_exclusive(def_use, store, node)]
    return [] if any(isinstance(node.ctx, ast.Store) for node in later) else list(later)


def _are_exclusive(def_use: DefUse, first: ast.AST, second: ast.AST) -> bool:
    """Whether they are in the two arms of one `if`."""
    around_first, around_second = ({node, *def_use.module.ancestors(node)} for node in (first, second))
    branches = (outer for outer in around_first & around_second if isinstance(outer, ast.If))
    return any(not around_first.isdisjoint(b.body) and not around_second.isdisjoint(b.orelse) for b in branches)


def _holds(outer: ast.AST | None, use: ast.expr) -> bool:
    is_item = isinstance(outer, ast.ListComp) and use is outer.elt
    return is_item or (isinstance(outer, ast.Attribute) and outer.attr in ("values", "data"))


def _is_output(def_use: DefUse, outputs: Node) -> bool:
    """Whether a tuple is only lengthened and returned, as by `outputs = (x, scores)` and `return outputs + cache`."""
    pending = [outputs]
    for node in pending:
        for consumer in map(def_use.consumer, def_use.uses(node)):
            if isinstance(consumer, ast.BinOp | ast.AugAssign) and isinstance(consumer.op, ast.Add):
                pending += [] if consumer in pending else [consumer]
            elif not isinstance(consumer, ast.Return):
                return False
    return True


def _unpacked_top(def_use: DefUse, value: ast.expr, store: ast.Assign) -> list[ast.Name]:
    """The uses of `top` after `top, index = scores.topk(k)`."""
    match store.targets:
        case [ast.Tuple(elts=[ast.Name(id=name), _])] if def_use.name_of(value) == "topk":
            return [use for found in def_use.scope(store).named(name) if found.site is store for use in found.uses]
    return []


def _is_rebound(def_use: DefUse, use: ast.expr, call: Node) -> bool:
    """Whether the result takes the same name, as in `scores = adjust(scores)`, and so is still the scores."""
    names = (binding.name for binding in def_use.scope(call).of_value.get(call, []))
    return isinstance(use, ast.Name) and use.id in names


def _may_be_softmax(def_use: DefUse, function: ast.expr) -> bool:
    """Whether it is chosen among several, as by `nn.Softmax(-1) if soft else nn.ReLU()`, or is a `partial`."""
    choices = (choice for choice in def_use.origins(function) if choice)
    return any("softmax" in last_name(node).lower() for choice in choices for node in ast.walk(choice))


def _is_log_normalised(def_use: DefUse, exponent: ast.expr) -> bool:
    differences = (found for found in def_use.sources(exponent) if found.name == "sub" and len(found.args) > 1)
    return any(term.name == "logsumexp" for found in differences for term in def_use.sources(found.args[1], VIEWS))


def _divides_by_sum(def_use: DefUse, division: Operation) -> bool:
    divisors = (def_use.sources(divisor, VIEWS | CLAMPS | {"add"}) for divisor in division.args[1:])
    return any(source.name == "sum" for sources in divisors for source in sources)


def _is_linear_layer(def_use: DefUse, call: Operation) -> bool:
    return bool(call.layers) and all(def_use.name_of(layer) in ("Linear", "Conv1d", "Conv2d") for layer in call.layers)


def _call_of(operation: Operation) -> ast.expr:
    assert isinstance(operation.node, ast.expr)
    return operation.node


def _only_moves(cast: Operation) -> bool:
    """Whether it is `.to(device)`."""
    given = [*cast.args[1:], *cast.keywords.values()]
    return cast.name == "to" and "dtype" not in cast.keywords and all("device" in ast.unparse(arg) for arg in given)
