"""Finds the uses of a value that would notice if its dtype changed."""

import ast
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import all_callers, helper_of
from firstfault_engine.analysis.def_use.kinds import sets_dtype
from firstfault_engine.analysis.def_use.operations import Operation, literal
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import ARITHMETIC, CASTS, CLAMPS, KEEPING_DTYPE, PRODUCTS, SHAPE_READS

# The result has the widest dtype among the operands, which may differ.
_PROMOTING = ARITHMETIC | CLAMPS | {"cat", "stack", "pow", "where"}
_NO_FLOAT_RESULT = SHAPE_READS | {
    "all", "any", "argmax", "argmin", "argsort", "bool", "eq", "equal", "ge", "gt", "int", "isfinite", "isinf", "isnan",
    "item", "le", "long", "lt", "multinomial", "ne", "numpy", "tolist", "backward", "builtins.float", "builtins.len",
    "builtins.print",
}  # fmt: skip
_CAST_BY_AUTOCAST = PRODUCTS | {"linear", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"}
_LAYERS_CAST_BY_AUTOCAST = {"Linear", "Conv1d", "Conv2d", "Conv3d"}
_CLASS_LOSSES = ("cross_entropy", "nll_loss")
_MAX_STEPS = 2_000
_ANY = -1  # of the items of a tuple


class Use(NamedTuple):
    def_use: DefUse
    node: ast.expr
    item: int | None = None  # the node is a tuple, and holds the value here
    callers: tuple[tuple[DefUse, ast.Call], ...] = ()  # the calls by which the value came into this function


@dataclass
class Dependence:
    """How the code that a value reaches depends on its dtype."""

    place: str | None = None  # the first use that may raise or change a checkpoint, as "line 12 of train.py"
    is_returned: bool = False  # to no caller that is in sight


def dependence_on_dtype(uses: Iterable[Use], only_under_autocast: bool, settled: Collection[Node] = ()) -> Dependence:
    """Follows values through functions and attributes, up to the `settled` nodes. What is not known to fit, depends.

    If the dtype changes `only_under_autocast`, a product that autocast reaches takes it.
    """
    walk = _Walk(list(uses), only_under_autocast, settled)
    walk.run()
    return walk.found


def uses_of(def_use: DefUse, node: Node) -> list[Use]:
    """Returns the uses of a value. Where the value is the target of a cast, the uses of that cast stand in."""
    found = []
    for use, operation in def_use.consumers(node):
        is_target = operation and operation.name in CASTS and use is not operation.subject
        following = def_use.uses(operation.node) if operation and is_target else [use]
        found += [Use(def_use, each) for each in following]
    return found


class _Walk:
    def __init__(self, uses: list[Use], only_under_autocast: bool, settled: Collection[Node]) -> None:
        self.found = Dependence()
        self._pending = uses
        self._only_under_autocast = only_under_autocast
        self._settled = settled

    def run(self) -> None:
        seen = set()
        for use in self._pending:
            if (key := (use.node, use.item, *(call for _, call in use.callers))) not in seen:
                seen.add(key)
                if len(seen) > _MAX_STEPS or not self._fits(use):
                    module = use.def_use.module
                    self.found.place = f"line {module.position(module.start(use.node)).line} of {module.path.name}"
                    return

    def _go_on(self, use: Use, node: Node, item: int | None = None) -> bool:
        if node not in self._settled:
            self._pending += (use._replace(node=each, item=item) for each in use.def_use.uses(node))
        return True

    def _fits(self, use: Use) -> bool:
        def_use, node = use.def_use, use.node
        parent, consumer = def_use.module.parent(node), def_use.consumer(node)
        operation = def_use.operation(consumer)
        if isinstance(parent, ast.Tuple | ast.List) and not operation:
            is_placed = use.item is None and not any(isinstance(part, ast.Starred) for part in parent.elts)
            return self._go_on(use, parent, parent.elts.index(node) if is_placed else _ANY)
        if isinstance(consumer, ast.Return):
            return self._return(use)
        if isinstance(consumer, ast.Assign):
            return all(self._store(use, target, consumer) for target in consumer.targets)
        if operation:
            return self._operate(use, operation) if use.item is None else self._operate_on_tuple(use, operation)
        if isinstance(consumer, ast.Call):
            return self._call(use, consumer)
        if isinstance(consumer, ast.Attribute):
            return consumer.attr == "indices" or (consumer.attr in ("values", "data") and self._go_on(use, consumer))
        return isinstance(consumer, ast.Compare | ast.Delete | ast.FormattedValue | ast.Expr | ast.If | ast.Assert)

    def _operate(self, use: Use, operation: Operation) -> bool:
        def_use, name, is_subject = use.def_use, operation.name, use.node is operation.subject
        if "out" in operation.keywords:
            return False
        if name in _NO_FLOAT_RESULT or (is_subject and sets_dtype(def_use, operation)):
            return True
        if name == "setitem":
            return can_store_any_dtype(def_use, operation)
        if operation.in_place and not is_subject:
            starts_as_number = any(literal(origin) is not None for origin in def_use.origins(operation.args[0]))
            return self._go_on(use, operation.node) if starts_as_number else name in ARITHMETIC or name == "copy"
        if self._only_under_autocast and _is_cast_by_autocast(def_use, operation):
            return True
        is_keeping = name in KEEPING_DTYPE or name in CASTS or (name in _CLASS_LOSSES and len(operation.args) == 2)
        if name not in _PROMOTING and not (is_subject and is_keeping and "weight" not in operation.keywords):
            return False
        # What was fp32 in every run is none the wider.
        result = operation.node.target if isinstance(operation.node, ast.AugAssign) else operation.node
        was_wide = def_use.context.precision(result).dtype == "fp32" != def_use.context.precision(use.node).dtype
        return was_wide or self._go_on(use, operation.node)

    def _operate_on_tuple(self, use: Use, operation: Operation) -> bool:
        if operation.name == "getitem":
            index = literal(operation.args[1])
            if isinstance(index, int) and index >= 0 and use.item != _ANY:
                return index != use.item or self._go_on(use, operation.node)
            return self._go_on(use, operation.node, None if isinstance(index, int) else _ANY)
        if operation.name == "add":
            return self._go_on(use, operation.node, use.item if use.node is operation.subject else _ANY)
        if operation.name in ("cat", "stack"):
            return self._go_on(use, operation.node)
        return operation.name in ("builtins.len", "builtins.print")

    def _return(self, use: Use) -> bool:
        callers = use.callers[-1:] or all_callers(use.def_use, use.node)
        self.found.is_returned |= not callers
        return all(self._go_on(Use(def_use, call, None, use.callers[:-1]), call, use.item) for def_use, call in callers)

    def _call(self, use: Use, call: ast.Call) -> bool:
        helper = helper_of(use.def_use, call)
        parameter = helper and next((name for name, value in helper.arguments().items() if value is use.node), None)
        if helper is None or parameter is None:
            return False
        if all(call is not outer for _, outer in use.callers):
            callers = (*use.callers, (use.def_use, call))
            self._pending += (Use(helper.def_use, name, use.item, callers) for name in parameter.uses)
        return True

    def _store(self, use: Use, target: ast.expr, statement: ast.Assign) -> bool:
        if isinstance(target, ast.Tuple | ast.List):
            is_placed = use.item not in (None, _ANY) and not any(isinstance(part, ast.Starred) for part in target.elts)
            # `top, index = scores.max(-1)`: only the first is of floats.
            has_indexes = use.item is None and use.def_use.name_of(use.node) in ("max", "min", "topk", "sort")
            first = 0 if has_indexes else use.item if is_placed else None
            parts = target.elts if first is None else target.elts[first : first + 1]
            return all(self._store(use._replace(item=None), part, statement) for part in parts)
        if isinstance(target, ast.Name):
            bindings = (each for each in use.def_use.scope(statement).named(target.id) if each.site is statement)
            names = (name for each in bindings for name in each.uses if name not in self._settled)
            self._pending += (use._replace(node=name) for name in names)
            return True
        return isinstance(target, ast.Attribute) and self._store_in_attribute(use, target)

    def _store_in_attribute(self, use: Use, target: ast.Attribute) -> bool:
        """Follows a value that is stored in an attribute.

        Any attribute of that name may be this one. A buffer's dtype is in the `state_dict`.
        """
        context = use.def_use.context
        for module in filter(None, map(context.module_at, context.files_on_runs)):
            if target.attr in module.text:
                def_use = use.def_use.within(module)
                if any(literal(node) == target.attr for node in module.nodes(ast.Constant)):
                    return False  # it is registered as a buffer, or read with `getattr`
                alike = [node for node in module.nodes(ast.Attribute) if node.attr == target.attr]
                if any(last_name(getattr(module.parent(node), "value", node)) == "Buffer" for node in alike):
                    return False
                reads = (node for node in alike if isinstance(node.ctx, ast.Load) and not module.qualified(node))
                for read in reads:
                    self._go_on(Use(def_use, read), read, use.item)
        return target.attr not in ("data", "grad")


def can_store_any_dtype(def_use: DefUse, store: Operation) -> bool:
    """Whether `tensor[index] = value` takes any dtype: the index is slices alone, or the value a number."""
    _, index, value = store.args
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    return all(isinstance(part, ast.Slice | ast.Constant) for part in parts) or bool(def_use.numbers(value))


def _is_cast_by_autocast(def_use: DefUse, operation: Operation) -> bool:
    is_layer = bool(operation.layers) and {*map(def_use.name_of, operation.layers)} <= _LAYERS_CAST_BY_AUTOCAST
    if operation.in_place or not isinstance(operation.node, ast.expr):
        return False
    if not is_layer and operation.name not in _CAST_BY_AUTOCAST:
        return False
    precision = def_use.context.precision(operation.node)
    return precision.autocast is not None or precision.dtype == "other"  # the second: no run gets there
