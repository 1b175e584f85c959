"""Finds the constants that keep a value from 0, and the divisions, logarithms and roots that rely on them."""

import ast
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import all_callers, helper_of, stored_as
from firstfault_engine.analysis.def_use.kinds import defaults_of, kind_of
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.module import last_name, span_of
from firstfault_engine.analysis.operator_table import CASTS
from firstfault_engine.analysis.precision import ROUNDS_TO_ZERO, Evaluation, Guard, Place, Precision
from firstfault_rules.lint._stability.gradients import feeds_loss
from firstfault_rules.lint._stability.steps import LOGS, Step, operators, step_of

Harm = Literal["division", "logarithm", "root"]
_FLOORS = ("add", "clamp", "clamp_min", "clip", "maximum", "max", "masked_fill", "where")
_HOLDERS = {"tensor": 0, "as_tensor": 0, "FloatTensor": 0, "Tensor": 0, "new_tensor": 1, "full_like": 1, "full": 1}
_SMALL_NAME = re.compile(r"(?<!st)eps|tiny|small|guard")
_SINKS = ("div", "addcdiv", "reciprocal", "rsqrt", "pow", "sqrt", *LOGS)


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
    named = _names_of_tiny_numbers(def_use)
    for node, given in _candidates(def_use):
        holder = next((each for each in given if _looks_small(_held(each), named)), None)
        step = step_of(def_use, node) if holder else None
        if holder is None or step is None:
            continue
        is_choice = step.name == "where" and not step.operation.is_method
        tensor, eps = next((arg for arg in step.args[is_choice:] if arg is not holder), None), _held(holder)
        if (made := def_use.operation(tensor)) and not made.args:
            continue  # its operand is not typed yet
        if tensor and not kind_of(def_use, tensor) and (number := tiny_number(def_use, eps)):
            yield Floor(step, tensor, eps, number)


def _candidates(def_use: DefUse) -> Iterator[tuple[ast.AST, list[ast.expr]]]:
    """Yields each sum, clamp and fill, with those of its operands that may be an eps."""
    module = def_use.module
    for node in operators(def_use, ast.Add):
        yield node, [node.left, node.right] if isinstance(node, ast.BinOp) else [node.value]
    for call in module.calls(*_FLOORS, *(f"{name}_" for name in _FLOORS)):
        yield call, [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg != "max")]
    for store in module.nodes(ast.Assign):
        if isinstance(store.targets[0], ast.Subscript):
            yield store.targets[0], [store.value]


def _held(node: ast.expr) -> ast.expr:
    """Returns the number in `torch.tensor([1e-8]).to(x)` or `1e-8 * torch.ones_like(x)`. Anything else is itself."""
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Call() as inner, attr=name)) if name in CASTS or name == "cuda":
            return _held(inner)
        case ast.Call(args=args) if (at := _HOLDERS.get(last_name(node), len(args))) < len(args):
            return _held(args[at])
        case ast.List(elts=[only]):
            return only
        case ast.BinOp(left=left, op=ast.Mult(), right=right):
            for number, ones in ((left, right), (right, left)):
                if isinstance(ones, ast.Call) and last_name(ones) in ("ones", "ones_like", "new_ones"):
                    return number
    return node


def tiny_number(def_use: DefUse, eps: ast.expr) -> float | None:
    """Returns the constant too small for fp16 that an expression can be."""
    numbers = def_use.numbers(eps) or [def_use.context.precision(eps).range.size]  # a tensor may hold it
    return next((number for number in numbers if 0 < number <= ROUNDS_TO_ZERO), None)


def reliances(floor: Floor) -> Iterator[Reliance]:
    """Yields the operations that a zero would break, in the floor's function, its callers and its helpers."""
    step = floor.step
    place = Place(step.def_use.module.path, span_of(step.node))
    for def_use, near in _neighbours(step):
        for way in _sinks_beside(def_use, near):
            operand = way.operands[-1 if way.name.endswith("div") else 0]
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
        return _SMALL_NAME.search(name) is not None or last_name(node) in named
    if isinstance(node, ast.BinOp):
        is_power = isinstance(node.op, ast.Pow)
        if is_power and literal(node.left) in (2, 10):
            return isinstance(node.right, ast.UnaryOp)
        is_square = is_power or (isinstance(node.op, ast.Mult) and _looks_small(node.right, named))
        return is_square and _looks_small(node.left, named)
    if isinstance(node, ast.Call):
        return last_name(node) == "spacing"
    return isinstance(number := literal(node), float) and 0 < number <= ROUNDS_TO_ZERO
