"""Follows a statistic that turns fp32, and casts back wherever a value leaves the norm."""

import ast

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.dependence import dependence_on_dtype, uses_of
from firstfault_engine.analysis.def_use.dtypes import dtype_sources
from firstfault_engine.analysis.def_use.helpers import all_callers, calls_of
from firstfault_engine.analysis.def_use.kinds import is_upcast, kind_of, sets_dtype
from firstfault_engine.analysis.def_use.operations import Operation
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import CASTS, SHAPE_READS
from firstfault_engine.fixes.rewriting.rewrite import Rewrite
from firstfault_engine.fixes.rewriting.unavailable import require
from firstfault_engine.fixes.rewriting.upcasting import (
    NarrowDtype,
    is_cast_at_once,
    is_path,
    reads_own_walrus,
    runs_conditionally,
    split_off,
    tensor_of,
)
from firstfault_rules.lint._norms.statistics import (
    ADJUSTMENTS,
    REDUCTIONS,
    Norm,
    Square,
    is_root,
)

_OVERWRITING_COLLECTIVES = ("all_reduce", "reduce", "broadcast")
_PROMOTING = (ADJUSTMENTS - CASTS) | REDUCTIONS | SHAPE_READS | {"mul", "div", "pow", "square", "sqrt", "rsqrt"}
_RECORDING = ("append", "log", "info", "debug", "add_scalar", "add_histogram")


class Spread:
    """The values that turn fp32 with the squares. `run` finds them, and writes the casts."""

    def __init__(self, rewrite: Rewrite, norm: Norm, squares: list[Square], ends_at_root: bool = False) -> None:
        self.rewrite, self.def_use = rewrite, rewrite.def_use
        self.root = norm.root.node
        self._roots = {self.root, *(root.node for root in norm.earlier_roots)}
        self.wide: list[Node] = []
        self.results: list[Node] = []  # the normalised tensors
        self._squares = squares
        self._ends_at_root = ends_at_root
        self._rooted: set[Node] = set()
        self._stays_wide = False
        self._inputs = [square.operand for square in squares]
        self._dtype = NarrowDtype(rewrite, self._inputs, [])
        self._recast_like: dict[ast.expr, ast.expr] = {}  # the results that had the dtype of their other factor
        self._recast: dict[ast.expr, None] = {}

    def run(self) -> None:
        self.wide = [square.node for square in self._squares]
        for node in self.wide:
            if self._ends_at_root and node is self.root and isinstance(node, ast.expr):
                self._recast[node] = None
                continue
            for use in self._uses(node):
                self._visit(use, node in self._rooted)
        require(self.root in self.wide or self._stays_wide, "the statistic is handed to other code before its root")
        is_undone = any(square.node in self._recast for square in self._squares)
        require(not is_undone, "the square is handed to other code, and cast back for that it would overflow again")
        for node in self._recast:
            if not is_cast_at_once(self.def_use, node) and not self._has_to_stay_fp32(node):
                require(self._shares_function(node), "the tensor whose dtype must be restored is in another function")
                require(self._is_always_tensor(node), "on another path the statistic may be None or a number")
                if other := self._recast_like.get(node):
                    self.rewrite.append(node, f".type_as({split_off(self.rewrite, other, 'scaled')})")
                else:
                    self.rewrite.append(node, self._dtype.cast_at(node))

    def _has_to_stay_fp32(self, node: ast.expr) -> bool:
        """Whether CUDA's autocast gives it in fp32 already, and what follows may rely on that."""
        precision = self.def_use.context.precision(node)
        if precision.dtype != "fp32" or not precision.autocast:
            return False
        return dependence_on_dtype(uses_of(self.def_use, node), only_under_autocast=True).place is not None

    def _is_always_tensor(self, node: ast.expr) -> bool:
        bindings = self.def_use.bindings(node) if isinstance(node, ast.Name) else ()
        others = (each.value for each in bindings if each.value not in self.wide and each.unpacked not in self.wide)
        origins = [origin for value in others for origin in (self.def_use.origins(value) if value else [None])]
        return all(
            origin in self.wide or (self.def_use.operation(origin) and kind_of(self.def_use, origin) != "number")
            for origin in origins
        )

    def _uses(self, node: Node) -> list[ast.expr]:
        match self.def_use.name_of(node), self.def_use.module.parent(node):
            case "var_mean", ast.Assign(targets=[ast.Tuple(elts=[ast.Name(id=one), ast.Name(id=other)])]):
                scope = self.def_use.scope(node)
                bindings = (binding for name in (one, other) for binding in scope.named(name))
                return [use for binding in bindings if binding.unpacked is node for use in binding.uses]
        require(self.def_use.name_of(node) != "var_mean", "the result of `var_mean` is not unpacked into two names")
        return self.def_use.uses(node)

    def _visit(self, use: ast.expr, is_rooted: bool) -> None:
        consumer = self.def_use.consumer(use)
        operation = self.def_use.operation(consumer)
        if self._may_be_overwritten(use, consumer):
            # A cast would hand over a copy, and what the call writes would be lost.
            require(
                self.def_use.name_of(consumer) in _OVERWRITING_COLLECTIVES, "a call may change the statistic in place"
            )
        elif isinstance(consumer, ast.Call) and last_name(consumer) == "save_for_backward" and not is_rooted:
            # Cast back, it would be Inf again, and the gradient zero. Autograd casts what `backward` returns.
            require(self._is_backward_elementwise(consumer), "the backward pass may need the statistic in 16 bits")
        elif operation is None:
            if isinstance(consumer, ast.Return) and not is_rooted and self._continues_in_caller(use):
                return
            if not isinstance(consumer, ast.Compare | ast.Delete | ast.FormattedValue):
                self._recast[use] = None
        elif operation.name in SHAPE_READS or operation.name == "isnan":
            return
        elif operation.name in CASTS and use is operation.subject:
            self._meet_cast(operation, is_rooted)
        elif "out" in operation.keywords:
            require(is_rooted or not self._leads_on(operation, False), "the statistic is written into another tensor")
            self._recast[use] = None
        elif (
            operation.name == "dtype"
            or operation.name in CASTS
            or self._is_written_elsewhere(operation, use, is_rooted)
        ):
            self._recast[use] = None
        elif self._is_statistic(operation, use, is_rooted):
            self.wide += [] if operation.node in self.wide else [operation.node]
            self._rooted |= {operation.node} if is_rooted or is_root(operation) else set()
        elif is_rooted and operation.name in ("mul", "div"):
            self._meet_result(operation, use)
        elif ratio := self._ratio_of_statistics(operation):
            self._recast[ratio] = None
        else:
            require(
                is_rooted or not self._leads_on(operation, False),
                "a step before the root may need the statistic in 16 bits",
            )
            self._recast[use] = None

    def _may_be_overwritten(self, use: ast.expr, call: ast.AST | None) -> bool:
        """Whether a collective or code out of sight is given its variable, which is then read again."""
        module = self.rewrite.module
        if not isinstance(call, ast.Call) or not isinstance(name := self.def_use.root(use), ast.Name):
            return False
        operation = self.def_use.operation(call)
        if (module.qualified(call.func) or "").startswith("torch.distributed."):
            return use in call.args[:1] or any(each.value is use and each.arg == "tensor" for each in call.keywords)
        is_known = operation and (operation.in_place or not operation.is_method or operation.subject is use)
        if is_known or last_name(call) in _RECORDING or not isinstance(module.parent(call), ast.Expr):
            return False
        later = (other for binding in self.def_use.bindings(name) for other in binding.uses)
        return any(module.start(other) >= module.end(call) for other in later)

    def _is_backward_elementwise(self, saving: ast.Call) -> bool:
        module = self.rewrite.module
        function = module.function_of(saving)
        owner = module.class_of(function) if function else None
        passes = [member for member in owner.body if getattr(member, "name", "") == "backward"] if owner else []
        steps = (node for member in passes for node in ast.walk(member) if isinstance(node, ast.Call | ast.BinOp))
        return bool(passes) and all(self.def_use.name_of(step) in _PROMOTING for step in steps)

    def _ratio_of_statistics(self, operation: Operation) -> ast.expr | None:
        """Returns a quotient such as a capsule's `n / (1 + n)`, which fits fp16 where neither side does."""
        outer = self.def_use.operation(self.rewrite.module.parent(operation.node))
        ratio = outer if operation.name == "add" else operation
        if ratio is None or ratio.name != "div" or not isinstance(ratio.node, ast.BinOp):
            return None
        sides = ([side.left, side.right] if isinstance(side, ast.BinOp) else [side] for side in ratio.args)
        is_wide = (any(o in self.wide for term in side for o in self.def_use.origins(term)) for side in sides)
        return ratio.node if all(is_wide) else None

    def _is_statistic(self, operation: Operation, use: ast.expr, is_rooted: bool) -> bool:
        if operation.name in ("mul", "div"):
            is_rescaling = not is_rooted or all(arg is use or kind_of(self.def_use, arg) for arg in operation.args)
            return is_rescaling and self._leads_on(operation, is_rooted)
        if operation.name in ADJUSTMENTS or operation.name in REDUCTIONS or is_root(operation):
            return self._leads_on(operation, is_rooted)
        return False

    def _leads_on(self, operation: Operation, is_rooted: bool) -> bool:
        """Whether it is past the root or on the way there, and not a side use such as a running average."""
        pending: list[Node] = [operation.node]
        for node in pending:
            if is_rooted or node in self._roots:
                return True
            for use in self.def_use.uses(node):
                consumer = self.def_use.consumer(use)
                if isinstance(consumer, ast.Return):
                    return not self._shares_function(self.root)
                is_step = isinstance(consumer, ast.expr | ast.AugAssign) and not self._is_after_root(consumer)
                pending += (
                    [consumer]
                    if is_step and isinstance(consumer, ast.expr | ast.AugAssign) and consumer not in pending
                    else []
                )
        return False

    def _is_after_root(self, node: ast.expr | ast.AugAssign) -> bool:
        return self._shares_function(self.root) and self.rewrite.module.end(node) > self.rewrite.module.end(self.root)

    def _is_written_elsewhere(self, operation: Operation, use: ast.expr, is_rooted: bool) -> bool:
        is_normalising = is_rooted and operation.name in ("mul", "div")
        return operation.in_place and use is not operation.subject and not is_normalising

    def _meet_cast(self, cast: Operation, is_rooted: bool) -> None:
        """Handles a cast that the statistic reaches.

        From an upcast on all was fp32 already. Any other cast is sound only once the root has shrunk the value.
        """
        if is_upcast(self.def_use, cast):
            self._stays_wide = True
            return
        require(is_rooted, "the statistic is cast or moved before its root")
        if not sets_dtype(self.def_use, cast):
            self._recast[cast.args[0]] = None

    def _meet_result(self, operation: Operation, use: ast.expr) -> None:
        """Casts the normalised tensor back. Failing a tensor that has its dtype, the root is cast back instead."""
        def_use, result = self.def_use, operation.node
        self.results.append(result)
        other = next(arg for arg in operation.args if arg is not use)
        if operation.in_place or not isinstance(result, ast.expr):
            require(use is not operation.subject, "the statistic is overwritten with the result")
            return
        sources = dtype_sources(def_use, other)
        casts = (def_use.operation(each) for each in sources if isinstance(each, ast.Call))
        if any(is_upcast(def_use, cast) for cast in casts) and def_use.context.precision(other).dtype == "fp32":
            return
        inputs = frozenset().union(*(dtype_sources(def_use, each) for each in self._inputs))
        if self._inputs and sources == inputs == dtype_sources(def_use, tensor_of(def_use, self._inputs[0])):
            self._recast[result] = None
        elif self._inputs and sources >= inputs and (is_path(other) or self._can_be_named(other)):
            self._recast[result], self._recast_like[result] = None, other
        else:
            self._recast[use] = None

    def _can_be_named(self, node: ast.expr) -> bool:
        def_use = self.def_use
        if runs_conditionally(def_use, node) or reads_own_walrus(def_use, node):
            return False
        changed = {use for each in self.wide for use in (each, *self._uses(each))}
        return changed.isdisjoint(ast.walk(node)) and not hasattr(def_use.module.statement_of(node), "body")

    def _continues_in_caller(self, use: ast.expr) -> bool:
        function = self.rewrite.module.function_of(use)
        if function is None or self._shares_function(self.root):
            return False
        calls = calls_of(self.def_use, function)
        is_own = function.name.startswith("_") or self.rewrite.module.class_of(function) is not None
        is_own = is_own and len(calls) == 1 == len(all_callers(self.def_use, use))
        require(is_own, "the function that computes the statistic may have other callers")
        self.wide += [] if calls[0] in self.wide else calls
        self._inputs = calls[0].args[:1]
        self._dtype = NarrowDtype(self.rewrite, self._inputs, [])
        self._squares = [self._squares[0]._replace(node=calls[0])]
        return True

    def _shares_function(self, node: ast.AST) -> bool:
        return self.rewrite.module.function_of(node) is self.rewrite.module.function_of(self._squares[0].node)
