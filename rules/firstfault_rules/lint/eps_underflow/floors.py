"""Finds the constants that keep a value from 0, and the divisions, logarithms and roots that rely on them."""

import ast
from collections.abc import Iterator
from typing import Literal, NamedTuple

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import all_callers, helper_of, stored_as
from firstfault_engine.analysis.def_use.kinds import defaults_of, kind_of
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.module import last_name, span_of
from firstfault_engine.analysis.precision import ROUNDS_TO_ZERO, Evaluation, Guard, Place, Precision
from firstfault_rules.lint._stability.gradients import feeds_loss
from firstfault_rules.lint._stability.steps import LOGS, Step, operators, step_of

Harm = Literal["division", "logarithm", "root"]
_FLOORS = ("add", "clamp", "clamp_min", "clip", "maximum", "max")
_SINKS = ("div", "reciprocal", "rsqrt", "pow", "sqrt", *LOGS)


class Floor(NamedTuple):
    step: Step  # the addition or the clamp
    tensor: ast.expr
    eps: ast.expr
    number: float


class Reliance(NamedTuple):
    harm: Harm
    guard: Guard
    operand: Precision


def find_floors(def_use: DefUse) -> Iterator[Floor]:
    module = def_use.module
    named = _names_of_tiny_numbers(def_use)
    for node in (*operators(def_use, ast.Add), *module.calls(*_FLOORS, *(f"{name}_" for name in _FLOORS))):
        if isinstance(node, ast.Call):
            given = [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg != "max")]
        else:
            given = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.value]
        eps = next((each for each in given if _looks_small(each, named)), None)
        step = step_of(def_use, node) if eps else None
        tensor = next((arg for arg in step.args if arg is not eps), None) if step else None
        if (made := def_use.operation(tensor)) and not made.args:
            continue  # its operand is not typed yet
        if eps and step and tensor and not kind_of(def_use, tensor) and (number := tiny_number(def_use, eps)):
            yield Floor(step, tensor, eps, number)


def tiny_number(def_use: DefUse, eps: ast.expr) -> float | None:
    """Returns the constant too small for fp16 that an expression can be."""
    return next((number for number in def_use.numbers(eps) if 0 < number <= ROUNDS_TO_ZERO), None)


def reliances(floor: Floor) -> Iterator[Reliance]:
    """Yields the operations that a zero would break, in the floor's function, its callers and its helpers."""
    step = floor.step
    place = Place(step.def_use.module.path, span_of(step.node))
    for def_use, near in _neighbours(step):
        for way in _sinks_beside(def_use, near):
            operand = way.operands[-1 if way.name == "div" else 0]
            guard = operand.facts.guard
            if guard and guard.place == place and guard.precision.is_at_risk and (harm := _harm(def_use, way)):
                yield Reliance(harm, guard, operand)


def _sinks_beside(def_use: DefUse, near: ast.AST) -> list[Evaluation]:
    function = def_use.module.function_of(near)
    return def_use.context.operations(*_SINKS, where=lambda node: def_use.module.function_of(node) is function)


def _harm(def_use: DefUse, way: Evaluation) -> Harm | None:
    if way.name in LOGS:
        return "logarithm"
    exponent = way.operands[-1].number if way.name == "pow" else 0.5 if way.name == "sqrt" else -1
    if exponent is None or exponent >= 1:
        return None
    if exponent < 0:
        return "division"
    return "root" if way.records_gradients and feeds_loss(def_use, way.node) else None


def _neighbours(step: Step) -> Iterator[tuple[DefUse, ast.AST]]:
    def_use = step.def_use
    yield def_use, step.node
    for use in def_use.uses(step.operation.node):
        consumer = def_use.consumer(use)
        if isinstance(consumer, ast.Return):
            yield from all_callers(def_use, use)
        elif helper := helper_of(def_use, consumer):
            yield helper.def_use, helper.function.body[0]


def _names_of_tiny_numbers(def_use: DefUse) -> set[str]:
    """The variables, attributes and parameters to which this file gives a literal that is 0 in fp16."""
    names = set()
    for node in def_use.module.nodes(ast.Constant):
        if type(node.value) is float and 0 < node.value <= ROUNDS_TO_ZERO:
            parent = def_use.module.parent(node)
            if isinstance(parent, ast.arguments):
                names |= {arg.arg for arg, default in defaults_of(parent).items() if default is node}
            elif isinstance(parent, ast.Assign | ast.AnnAssign):
                names.update(stored_as(def_use, node))
    return names


def _looks_small(node: ast.expr, named: set[str]) -> bool:
    """Whether it looks like an eps. Only these are looked up, which spares the analysis nearly every sum."""
    if isinstance(node, ast.Name | ast.Attribute):
        name = last_name(node).lower()
        return ("eps" in name and "steps" not in name) or "tiny" in name or "small" in name or last_name(node) in named
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, ast.Pow) and literal(node.left) in (2, 10) and isinstance(node.right, ast.UnaryOp)
    return isinstance(number := literal(node), float) and 0 < number <= ROUNDS_TO_ZERO
