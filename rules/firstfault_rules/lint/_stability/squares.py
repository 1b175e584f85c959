"""Recognises sums of squares, and the differences of them that rounding takes below zero."""

import ast
import re

from firstfault_engine.analysis.def_use.kinds import kind_of
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import CONTRACTIONS, POOLS
from firstfault_rules.lint._stability.logits import is_cosine
from firstfault_rules.lint._stability.steps import Step, addends, are_alike

_SUMS = POOLS | {"sum", "mean", "nansum", "nanmean"}
_SETTINGS = re.compile(r"(?i)(?:\b|_)(?:config|cfg|conf|args|opts?|options|hparams|hps|flags)\b")
_SQUARES = ("square", "var", "mse_loss")


def is_sum_of_squares(step: Step, operand: ast.expr) -> bool:
    """Whether an operand is squares, or sums, means and multiples of them, with nothing else added."""
    makers = step.before(operand)
    return bool(makers) and all(map(_sums_squares, makers))


def is_cancelling(step: Step, operand: ast.expr) -> bool:
    """Whether an operand is `a² + b² - 2ab` or `E[x²] - E[x]²`: never negative on paper, and 0 where the two agree."""
    terms = list(addends(step, operand))
    if len(terms) < 2:
        return False
    squares = [term for sign, taker, term in terms if sign > 0 and is_sum_of_squares(taker, term)]
    rest = [(sign, taker, term) for sign, taker, term in terms if term not in squares]
    if len(terms) == 2 and not squares:
        return _is_chord(terms)
    if not squares or len(rest) != 1:
        return False
    sign, taker, term = rest[0]
    makers = taker.before(term)
    if len(squares) == 2:
        return any(_doubles_product(maker, sign) for maker in makers)
    return sign < 0 and any(map(_squares_mean, makers))


def _is_chord(terms: list[tuple[int, Step, ast.expr]]) -> bool:
    """Whether the terms are `2 - 2 * cos`, the squared distance of two vectors of length 1."""
    (_, _, constant), (sign, taker, term) = terms
    if literal(constant) != 2 or sign > 0:
        return False
    for double in taker._replace(looks_far=True).before(term):
        if double.name == "mul" and _doubles_product(double, sign):
            return any(is_cosine(inner) for arg in double.args for inner in double.before(arg))
        if _doubles_product(double, sign):  # `2 * a @ b`
            return is_cosine(double)
    return False


def _is_zero(step: Step, operand: ast.expr) -> bool:
    """Whether it is the number 0, as an eps is that has been switched off."""
    return step.number(operand) == 0 and step.def_use.context.precision(operand).dtype == "other"


def _sums_squares(step: Step) -> bool:
    name, args = step.name, step.args
    if name == "var" and len(args) == 1 and step.operation.argument(None, "dim", "axis") is None:
        return False  # a whole batch is not constant
    if name in _SQUARES:
        return not (args and _is_setting(step, args[0]))  # a guard
    if not args:
        return False
    if name == "add":
        others = [arg for arg in args if not is_sum_of_squares(step, arg)]
        return len(others) < len(args) and all(not literal(arg) and _is_zero(step, arg) for arg in others)
    if name in CONTRACTIONS:  # a weighted sum
        factors = args[1:] if name == "einsum" else args
        is_own_product = name in ("einsum", "dot") and len(factors) == 2 and _is_dot_with_itself(step)
        return is_own_product or (len(factors) == 2 and all(is_sum_of_squares(step, factor) for factor in factors))
    if name == "mul":
        return any(is_sum_of_squares(step, arg) for arg in args)
    return (name in _SUMS or name == "div") and is_sum_of_squares(step, args[0])


def _is_setting(step: Step, operand: ast.expr) -> bool:
    """Whether it is a number, an eps or a field of a configuration."""
    is_field = isinstance(operand, ast.Attribute) and _SETTINGS.search(ast.unparse(operand.value)) is not None
    return is_field or bool(kind_of(step.def_use, operand)) or "eps" in last_name(operand).lower()


def _is_dot_with_itself(step: Step) -> bool:
    words = str(literal(step.args[0])).replace(" ", "").partition("->")[0].split(",") if step.name == "einsum" else [""]
    return are_alike(*step.args[-2:]) and len(set(words)) == 1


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
