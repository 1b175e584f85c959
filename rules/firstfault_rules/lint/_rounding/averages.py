"""Finds the updates of moving averages, however they are spelled."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import stored_as
from firstfault_engine.analysis.def_use.kinds import sets_dtype
from firstfault_engine.analysis.def_use.operations import Operation, literal
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import CASTS
from firstfault_rules.lint._rounding.spelling import SAME_VALUES

_BLENDS = ("add_", "addcmul_", "sub_", "lerp_", "copy_", "_foreach_add_", "_foreach_addcmul_", "_foreach_lerp_")
# The classes that copy a model's parameters in their own dtype, each with its package.
_AVERAGERS = {
    "AveragedModel": "torch",
    "EMAModel": "diffusers",
    "EMA": "ema_pytorch",
    "ExponentialMovingAverage": "torch_ema",
    **dict.fromkeys(("ModelEma", "ModelEmaV2", "ModelEmaV3"), "timm"),
}
_UPDATES = ("update", "update_parameters", "step")
_RATE = re.compile(r"(?i)decay|momentum|ema|tau|beta|rate|polyak|smooth|^(?:m|mm|d|mu)$")


class Update(NamedTuple):
    node: ast.expr | ast.stmt
    average: ast.expr  # what has the dtype in which the new average is held
    weight: ast.expr | None  # of the new value, or of the old average: the two add up to 1. None if out of view


def updates(def_use: DefUse) -> Iterator[Update]:
    module = def_use.module
    for call in module.calls(*_BLENDS):
        if (operation := def_use.operation(call)) and len(operation.args) > 1:
            yield from _in_place(def_use, operation, call)
    for change in module.nodes(ast.AugAssign):
        if isinstance(change.op, ast.Add | ast.Sub) and isinstance(change.value, ast.BinOp):
            operation = def_use.operation(change)
            yield from _in_place(def_use, operation, change) if operation else ()
    for assignment in module.nodes(ast.Assign):
        if isinstance(assignment.value, ast.BinOp | ast.IfExp) or last_name(assignment.value) == "lerp":
            for blend, kept, weight in _blends(def_use, assignment.value):
                if any(_is_same(def_use, kept, each) for each in _stores_of(def_use, assignment)):
                    yield Update(assignment, blend, weight)
    for rule in module.nodes(ast.Lambda):
        if isinstance(rule.body, ast.BinOp) and len(rule.args.args) > 1:
            yield from (Update(blend, blend, weight) for blend, _, weight in _blends(def_use, rule.body))
    for returned in module.nodes(ast.Return):
        function = module.function_of(returned) if isinstance(returned.value, ast.BinOp) else None
        if function and returned.value and re.search(r"(?:^|_)(?:ema|avg|average)(?:_|$)", function.name):
            yield from (Update(returned, blend, weight) for blend, _, weight in _blends(def_use, returned.value))


def library_averages(def_use: DefUse) -> Iterator[Update]:
    """Yields the averages that a library keeps: in the dtype of a cast before their first update, or the model's."""
    module = def_use.module
    for call in module.calls(*_AVERAGERS):
        if not call.args or (module.qualified(call.func) or "").partition(".")[0] != _AVERAGERS[last_name(call)]:
            continue
        names = set(stored_as(def_use, call)) - {""}
        roots = {cast: def_use.root(cast, CASTS | {"cuda", "eval"}) for cast in module.calls(*CASTS)}
        steps = (each for each in module.calls(*_UPDATES) if last_name(getattr(each.func, "value", each)) in names)
        until = min((module.start(each) for each in steps if each.lineno > call.lineno), default=len(module.text))
        own = (
            cast
            for cast, root in roots.items()
            if (root is call or last_name(root) in names) and module.end(call) <= module.end(cast) <= until
        )
        casts = [cast for cast in own if sets_dtype(def_use, def_use.operation(cast))]
        first = min(casts, key=module.end, default=None)
        yield Update(first, first, None) if first else Update(call, call.args[0], None)


def rate_of(def_use: DefUse, weight: ast.expr) -> float | None:
    """Returns the smallest share that a new value is known to get; 0 if only its name tells. None if it is no rate."""
    for node in (weight, _complement(def_use, weight)):
        numbers = [number for number in def_use.numbers(node) if 0 < number < 1]
        if numbers:
            return min(min(number, 1 - number) for number in numbers)
    names = (last_name(part) for part in ast.walk(weight) if isinstance(part, ast.Name | ast.Attribute))
    keys = (str(part.value) for part in ast.walk(weight) if isinstance(part, ast.Constant))
    return 0 if any(map(_RATE.search, (*names, *keys))) else None


def _stores_of(def_use: DefUse, assignment: ast.Assign) -> Iterator[ast.expr]:
    """Yields where a value is stored: its own target, and those of the statements that only pass it on."""
    yield assignment.targets[0]
    for use in def_use.uses(assignment.value):
        statement = def_use.module.statement_of(use)
        if isinstance(statement, ast.Assign) and _holder(def_use, statement.value) is use:
            yield statement.targets[0]


def _holder(def_use: DefUse, node: ast.expr) -> ast.expr:
    """Returns the variable or attribute whose tensor an expression is, or changes in place."""
    while True:
        operation = def_use.operation(node)
        if isinstance(node, ast.Attribute) and node.attr == "data":
            node = node.value
        elif operation and operation.subject and (operation.in_place or operation.name in SAME_VALUES):
            node = operation.subject
        else:
            return node


def _in_place(def_use: DefUse, change: Operation, node: ast.expr | ast.stmt) -> Iterator[Update]:
    name, (target, given) = change.name.removeprefix("_foreach_"), change.args[:2]
    if name == "copy":
        for value in def_use.values(given):
            for _, old, weight in _blends(def_use, value) if isinstance(value, ast.expr) else ():
                yield from [Update(node, target, weight)] if _is_same(def_use, old, target) else ()
    elif name == "lerp":
        yield from (Update(node, target, weight) for weight in filter(None, [change.argument(2, "weight")]))
    elif step := _step_towards(def_use, given, target, change.argument(None, "alpha")):
        yield Update(node, target, step)
    elif (mean := def_use.operation(given)) and mean.name == "div":  # `(new - old) / count`
        yield from [Update(node, target, None)] if _step_towards(def_use, mean.args[0], target, given) else ()
    elif isinstance(given, ast.Name) and (rate := _decay_before(def_use, given, node)):  # the gap, scaled in place
        gaps = (gap for gap in def_use.sources(given, {"mul"}) if gap.name == "sub")
        if any(_is_same(def_use, side, target) for gap in gaps for side in gap.args):
            yield Update(node, target, rate)
    elif name != "sub" and (decay := _decay_before(def_use, target, node)):
        shares = [*filter(None, [change.argument(None, "alpha", "value")]), *_factors(def_use, given), given]
        if any(_add_up_to_one(def_use, decay, share) for share in shares):
            yield Update(node, target, decay)


def _decay_before(def_use: DefUse, target: ast.expr, node: ast.AST) -> ast.expr | None:
    """Returns what the target is multiplied by in place, in the same chain of calls or in the statement before."""
    statement = def_use.module.statement_of(node)
    block = def_use.module.block_of(statement)
    before = block[: block.index(statement)][-1:]
    for earlier in (target, *(each.value if isinstance(each, ast.Expr) else each for each in before)):
        scaling = def_use.operation(earlier)
        is_scaling = scaling and scaling.in_place and scaling.name.removeprefix("_foreach_") == "mul"
        if scaling and is_scaling and len(scaling.args) == 2 and _is_same(def_use, scaling.args[0], target):
            return scaling.args[1]
    return None


def _blends(def_use: DefUse, node: ast.expr) -> Iterator[tuple[ast.expr, ast.expr, ast.expr]]:
    """Yields a weighted mean of two values, with each of them that may be the old average, and a weight."""
    if isinstance(node, ast.IfExp):
        yield from (blend for arm in (node.body, node.orelse) for blend in _blends(def_use, arm))
    operation = def_use.operation(node)
    if operation is None or len(operation.args) < 2:
        return
    if operation.name == "lerp" and (weight := operation.argument(2, "weight")):
        yield from ((node, side, weight) for side in operation.args[:2])
    elif operation.name in ("add", "sub"):
        for one, other in (operation.args[:2], operation.args[1::-1]):
            if step := _step_towards(def_use, other, one, None):
                yield node, one, step
            factors = _factors(def_use, one) if operation.name == "add" else []
            for old, weight in zip(factors, reversed(factors), strict=True):
                if any(_add_up_to_one(def_use, weight, share) for share in _factors(def_use, other)):
                    yield node, old, weight


def _step_towards(def_use: DefUse, step: ast.expr, old: ast.expr, alpha: ast.expr | None) -> ast.expr | None:
    """Returns the `rate` of `rate * (new - old)`."""
    factors = [step, alpha] if alpha else _factors(def_use, step)
    for difference, rate in zip(factors, reversed(factors), strict=True):
        gap = def_use.operation(difference)
        if gap and gap.name == "sub" and any(_is_same(def_use, side, old) for side in gap.args):
            return rate
    return None


def _factors(def_use: DefUse, node: ast.expr) -> list[ast.expr]:
    product = def_use.operation(node)
    return product.args if product and product.name == "mul" and len(product.args) == 2 else []


def _complement(def_use: DefUse, node: ast.expr) -> ast.expr | None:
    """Returns the `x` of `1 - x`."""
    for value in def_use.values(node):
        difference = def_use.operation(value)
        if difference and difference.name == "sub" and literal(difference.args[0]) == 1:
            return difference.args[-1]
    return None


def _add_up_to_one(def_use: DefUse, one: ast.expr, other: ast.expr) -> bool:
    first, second = literal(one), literal(other)
    if isinstance(first, float) and isinstance(second, float):
        return abs(first + second - 1) < 1e-9
    pairs = ((_complement(def_use, one), other), (_complement(def_use, other), one))
    return any(rest and ast.unparse(rest) == ast.unparse(share) for rest, share in pairs)


def _is_same(def_use: DefUse, old: ast.expr, target: ast.expr) -> bool:
    """Whether a value is read from what the target writes to: directly, by another name, or as an item in a loop."""
    wanted, old = ast.unparse(_holder(def_use, target)), _holder(def_use, old)
    if ast.unparse(old) == wanted:
        return True
    for binding in def_use.bindings(old) if isinstance(old, ast.Name) else ():
        source = binding.site.iter if isinstance(binding.site, ast.For) else binding.value
        if isinstance(source, ast.expr) and isinstance(binding.site, ast.For):
            return any(isinstance(part, ast.expr) and ast.unparse(part) == wanted for part in ast.walk(source))
        if isinstance(source, ast.expr) and ast.unparse(_holder(def_use, source)) == wanted:
            return True
    return False
