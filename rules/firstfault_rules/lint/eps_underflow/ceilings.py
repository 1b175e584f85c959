"""Finds the margins that keep a value from 1, where what follows is singular at 1."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_rules.lint._stability.gradients import feeds_loss
from firstfault_rules.lint._stability.steps import LOGS, Step, calls_named, operators, roots, step_of

# Half of the step below 1. A margin up to this is rounded away.
LOST_UP_TO = {"fp32": 2.0**-25, "fp16": 2.0**-12, "bf16": 2.0**-9}
_NEEDLES = ("clamp", "clip(", "clip_(", "log(", "log_(", "log2", "log1", "logit(", "logit_(")


class Ceiling(NamedTuple):
    step: Step  # the clamp, the subtraction from `1 + eps`, or `logit`
    limit: ast.expr
    margin: float
    sink: Step


def find_ceilings(def_use: DefUse) -> Iterator[Ceiling]:
    if not any(needle in def_use.module.text for needle in _NEEDLES):
        return
    for log in calls_named(def_use, *LOGS):
        yield from _under_difference(log, log.args[0], looks_far=True)
    for log in calls_named(def_use, "log1p"):
        for negation in log.before():
            yield from _clamps(log, negation, negation.args[0]) if negation.name == "neg" else ()
    for call in def_use.module.calls("logit", "logit_"):
        if (step := step_of(def_use, call)) and (eps := step.operation.argument(1, "eps")):
            yield from (Ceiling(step, eps, margin, step) for margin in def_use.numbers(eps)[:1] if margin > 0)
    for arc in calls_named(def_use, "atanh", "arctanh", "logit", "erfinv", looks_far=True):
        yield from _clamps(arc, arc, arc.args[0])
    if "clamp" not in def_use.module.text and "clip" not in def_use.module.text:
        return
    for node in operators(def_use, ast.Div):
        if (step := step_of(def_use, node)) and isinstance(step.args[1], ast.BinOp):
            yield from _under_difference(step, step.args[1])
    # These are finite at 1, and only their slope is not.
    arcs = calls_named(def_use, "acos", "arccos", "asin", "arcsin")
    steep = [found for arc in arcs for found in _clamps(arc, arc, arc.args[0])]
    steep += (found for root in roots(def_use) for found in _under_difference(root, root.args[0]))
    yield from (found for found in steep if feeds_loss(def_use, found.sink.operation.node))


def _under_difference(sink: Step, operand: ast.expr, looks_far: bool = False) -> Iterator[Ceiling]:
    for difference in sink.before(operand):
        if whole := difference.complemented():
            yield from _clamps(sink, difference._replace(looks_far=looks_far), whole)
        elif difference.name == "sub" and _adds_to_one(top := difference.args[0]):
            number = difference.number(top)
            yield from [Ceiling(difference, top, number - 1, sink)] if number and number > 1 else ()


def _adds_to_one(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, ast.Add) and 1 in (literal(node.left), literal(node.right))
    return isinstance(number := literal(node), float) and 1 < number < 1.01


def _clamps(sink: Step, step: Step, operand: ast.expr) -> Iterator[Ceiling]:
    for maker in step.before(operand):
        if maker.name == "square":
            yield from _clamps(sink, maker, maker.args[0])
        elif maker.name in ("clamp", "clamp_max"):
            limit = maker.operation.argument(2 if maker.name == "clamp" else 1, "max")
            if limit and (number := maker.number(limit)) and 0 < 1 - number <= LOST_UP_TO["bf16"]:
                yield Ceiling(maker, limit, 1 - number, sink)
