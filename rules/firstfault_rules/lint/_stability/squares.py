"""Recognises sums of squares, and the differences of them that rounding takes below zero."""

import ast

from firstfault_engine.analysis.def_use.kinds import kind_of
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import CONTRACTIONS, POOLS
from firstfault_rules.lint._stability.steps import Step, addends

_SUMS = POOLS | {"sum", "mean", "nansum", "nanmean"}
_SQUARES = ("square", "var", "mse_loss")


def is_sum_of_squares(step: Step, operand: ast.expr) -> bool:
    """Whether an operand is squares, or sums, means and multiples of them, with nothing else added."""
    makers = step.before(operand)
    return bool(makers) and all(map(_sums_squares, makers))


def is_cancelling(step: Step, operand: ast.expr) -> bool:
    """Whether an operand is `a² + b² - 2ab` or `E[x²] - E[x]²`: never negative on paper, and 0 where the two agree."""
    terms = list(addends(step, operand))
    squares = [term for sign, taker, term in terms if sign > 0 and is_sum_of_squares(taker, term)]
    rest = [(sign, taker, term) for sign, taker, term in terms if term not in squares]
    if not squares or len(rest) != 1:
        return False
    sign, taker, term = rest[0]
    makers = taker.before(term)
    if len(squares) == 2:
        return any(_doubles_product(maker, sign) for maker in makers)
    return sign < 0 and any(map(_squares_mean, makers))


def _sums_squares(step: Step) -> bool:
    name, args = step.name, step.args
    if name == "var" and len(args) == 1 and step.operation.argument(None, "dim", "axis") is None:
        return False  # a whole batch is not constant
    if name in _SQUARES:
        return not (args and (kind_of(step.def_use, args[0]) or "eps" in last_name(args[0]).lower()))  # a guard
    if not args:
        return False
    if name == "add":
        return all(is_sum_of_squares(step, arg) for arg in args)
    if name == "mul":
        return any(is_sum_of_squares(step, arg) for arg in args)
    return (name in _SUMS or name == "div") and is_sum_of_squares(step, args[0])


def _doubles_product(step: Step, sign: int) -> bool:
    """Whether the term, with its sign, is -2 times a dot product."""
    if step.name == "mul" and any(literal(arg) == -2 * sign for arg in step.args):
        return any(inner.name in CONTRACTIONS | _SUMS for arg in step.args for inner in step.before(arg))
    factors = step.before() if step.name in CONTRACTIONS else []  # `2 * a @ b`
    return any(factor.name == "mul" and -2 * sign in map(literal, factor.args) for factor in factors)


def _squares_mean(step: Step) -> bool:
    if step.name == "div":
        return any(_squares_mean(inner) for inner in step.before())
    return step.name == "square" and any(inner.name in _SUMS or inner.name == "div" for inner in step.before())
