"""Decides conditions where it can, and follows both branches where it cannot."""

import ast
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from firstfault_engine.analysis.flow.core.state import Changes, Exit, State, Write
from firstfault_engine.analysis.flow.core.values import (
    NONE,
    Const,
    DictValue,
    DType,
    Library,
    ListValue,
    OneOf,
    Plain,
    Tensor,
    Unknown,
    Value,
    elements,
    join_all,
    options,
    or_bf16_of,
)
from firstfault_engine.analysis.precision import NARROW, bf16_origin

_ORDERINGS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_DEFINITION = re.compile(r"^(?:builtins|torch\.(?:nn|optim))\.|^(?:torch\.)?\w+$|\.[A-Z]\w*[a-z]\w*$")
_NEGATIONS = (ast.NotEq, ast.IsNot, ast.NotIn)


class Condition(NamedTuple):
    truth: bool | None
    if_true: tuple[Write, ...] = ()  # what each outcome teaches
    if_false: tuple[Write, ...] = ()
    value: Value | None = None  # the operand that made it elementwise, or that it only tests
    parts_bf16: bool = False  # `truth` is that of fp16, and bf16, which the dtype can be as well, goes the other way

    def negated(self) -> "Condition":
        truth = None if self.truth is None else not self.truth
        return Condition(truth, self.if_false, self.if_true, parts_bf16=self.parts_bf16)


def branch(state: State, test: Condition, then: Callable[[], Exit], otherwise: Callable[[], Exit]) -> Exit:
    """Runs the branch that is taken, or both.

    If only one of the two brings in fp16, the rest of the run is that one's future. So `if half: x = x.half()` and a
    later `if half: x = x.float()` belong together. A second pass takes the other future where that could matter.
    """
    if test.truth is not None:
        return then() if test.truth else otherwise()
    outcomes: list[tuple[Exit, Changes, bool]] = []
    for lessons, body in ((test.if_true, then), (test.if_false, otherwise)):
        mentions = state.fp16_mentions
        ending, changes = state.attempt(lambda: _learn(state, lessons) or body())  # noqa: B023 (called at once)
        outcomes.append((ending, changes, state.fp16_mentions > mentions))
    through = [(changes, has_fp16) for ending, changes, has_fp16 in outcomes if ending is None]
    endings = [ending for ending, _, _ in outcomes if ending not in (None, "raise")]
    if not through:
        state.merge([changes for ending, changes, _ in outcomes if ending != "raise"])
        return ("loop" if "loop" in endings else "return") if endings else "raise"
    state.frame.early_exits += [(ending, changes) for ending, changes, _ in outcomes if ending in endings]
    if len(through) == 2 and through[0][1] != through[1][1] and not state.running:
        (kept, _), (left_out, _) = sorted(through, key=lambda outcome: outcome[1] == state.avoids_fp16_branches)
        for slot in kept.keys() & left_out.keys():
            kept[slot] = (*kept[slot][:2], or_bf16_of(kept[slot][2], left_out[slot][2]))
        through = [(kept, True)]
        state.write(state.flags, "<chose a future>", Const(True))
        state.has_left_out_a_branch |= state.audit is not None
    state.merge([changes for changes, _ in through])
    return None


def suppose(state: State, test: Condition) -> bool:
    """Decides a condition that brings in 16 bits as this pass takes such branches, and keeps to that."""
    if test.truth is not None:
        return test.truth
    state.has_left_out_a_branch = True
    _learn(state, test.if_false if state.avoids_fp16_branches else test.if_true)
    return not state.avoids_fp16_branches


def _learn(state: State, lessons: Iterable[Write]) -> Exit:
    for lesson in lessons:
        state.write(*lesson)
    return None


def condition(state: State, node: ast.expr) -> Condition:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return condition(state, node.operand).negated()
    if isinstance(node, ast.BoolOp):
        if isinstance(node.op, ast.And):
            return _all(condition(state, part) for part in node.values)
        return _all(condition(state, part).negated() for part in node.values).negated()
    if isinstance(node, ast.Compare):
        return comparison(state, node)
    value = state.evaluate(node)
    if state.is_local and isinstance(node, ast.Attribute) and _is_only_initial(state, node.attr, value):
        return _question(state, (node.attr, None))
    return truth_of(state, value)


def _is_only_initial(state: State, name: str, value: Value) -> bool:
    """Calls that are out of view may have filled an empty container, or turned a switch that the file sets again."""
    if type(value) in (ListValue, DictValue):
        return _truth(value) is False
    if type(value) is not Const or type(value.value) is not bool:
        return False
    return name in state.frame.scope.module.reassigned_attributes


def truth_of(state: State, value: Value) -> Condition:
    truth = _agreed(_truth(option) for option in options(value))
    return _flag(state, value, None) if truth is None else Condition(truth)


def comparison(state: State, node: ast.Compare) -> Condition:
    left, right, *more = (state.evaluate(operand) for operand in (node.left, *node.comparators))
    kind = node.ops[0]
    is_elementwise = not isinstance(kind, ast.Is | ast.IsNot | ast.In | ast.NotIn)
    if is_elementwise and (tensor := next((side for side in (left, right) if type(side) is Tensor), None)):
        return Condition(None, value=tensor)
    if more:
        return Condition(None)
    if type(kind) in _ORDERINGS:
        return Condition(_ordered(_ORDERINGS[type(kind)], left, right))
    if isinstance(kind, ast.In | ast.NotIn):
        test = Condition(_agreed(_contains(state, right, option) for option in options(left)))
    else:
        test = equality(state, left, right)
        if test.truth is None and right == NONE and type(left) is OneOf and isinstance(node.left, ast.Name):
            rest = join_all(option for option in left.options if option != NONE)
            names, name = state.frame.scope.names, node.left.id
            test = Condition(None, (*test.if_true, (names, name, NONE)), (*test.if_false, (names, name, rest)))
    if test.truth is None and not state.audit:
        test = _narrowed_by_dtype(
            state, test, node.left, elements(right).items if type(right) is ListValue else [right]
        )
    is_decided = test.truth is not None and not state.audit
    for dtype, other in ((left, right), (right, left)):
        if type(dtype) is DType and dtype.dtype == "fp16" and bf16_origin(dtype.dtype, dtype.origin):
            named: list[Value] = [each for each in elements(other).items if type(each) is DType]
            named = named or [other]
            halves = {each.dtype for each in named if type(each) is DType and each.literal} & set(NARROW)
            test = test._replace(parts_bf16=test.parts_bf16 or (len(halves) == 1 and is_decided))
    return test.negated() if isinstance(kind, _NEGATIONS) else test


def _narrowed_by_dtype(state: State, test: Condition, subject: ast.expr, dtypes: list[Value]) -> Condition:
    """Adds that a variable holds no fp16 tensor on the side of `x.dtype == ...` where it cannot."""
    names = state.frame.scope.names
    match subject:
        case ast.Attribute(value=ast.Name(id=name), attr="dtype") if type(value := names.get(name)) is OneOf:
            rest = [option for option in value.options if not (type(option) is Tensor and option.dtype == "fp16")]
            answers = {_equal(state, DType("fp16"), dtype) for dtype in dtypes}
            lesson = ((names, name, join_all(rest)),) if len(rest) < len(value.options) else ()
            if True in answers:
                return test._replace(if_false=test.if_false + lesson)
            if answers == {False}:
                return test._replace(if_true=test.if_true + lesson)
    return test


def equality(state: State, left: Value, right: Value) -> Condition:
    truth = _agreed(_equal(state, one, other) for one in options(left) for other in options(right))
    if truth is None and type(right) is Const:
        return _flag(state, left, (right.value,))
    return Condition(truth)


def _flag(state: State, subject: Value, question: object) -> Condition:
    return _question(state, (subject, question)) if type(subject) in (Unknown, OneOf, Library) else Condition(None)


def _question(state: State, key: object) -> Condition:
    """An open question, which gets the same answer each time that it is asked."""
    if type(known := state.flags.get(key)) is Const:
        state.has_left_out_a_branch |= "<chose a future>" in state.flags
        return Condition(known.value)
    return Condition(None, ((state.flags, key, Const(True)),), ((state.flags, key, Const(False)),))


def _all(parts: Iterable[Condition]) -> Condition:
    undecided = []
    for part in parts:
        if part.truth is False:
            return Condition(False, parts_bf16=part.parts_bf16)
        if part.truth is None:
            undecided.append(part)
    if len(undecided) < 2:
        return undecided[0] if undecided else Condition(True)
    return Condition(None, tuple(lesson for part in undecided for lesson in part.if_true))


def _agreed(answers: Iterable[bool | None]) -> bool | None:
    distinct = set(answers)
    return distinct.pop() if len(distinct) == 1 else None


def _truth(value: Value) -> bool | None:
    if type(value) is Const:
        return bool(value.value)
    if type(value) is ListValue:
        return bool(value.items) if value.exact else None
    if type(value) is DictValue:
        return bool(value.entries) if value.exact else None
    if type(value) is Library:  # unless it is a class or a layer's function, it may be a switch
        return True if _DEFINITION.search(value.name) else None
    return None if type(value) in (Unknown, Tensor, Plain) else True


def _equal(state: State, one: Value, other: Value) -> bool | None:
    if type(one) is DType and type(other) is DType:
        if state.audit:
            is_open = any(side.varies or side.dtype == "unknown" for side in (one, other))
            return None if is_open or one.dtype == other.dtype == "other" else one.dtype == other.dtype
        # Only fp16 can hurt, so a dtype that may be fp16 is taken to be it: guards for that case then count.
        first, second = ("fp16" if side.dtype == "unknown" else side.dtype for side in (one, other))
        return (first == second) if "fp16" in (first, second) or first != second else None
    if type(one) is Const and type(other) is Const:
        return bool(one.value == other.value)
    if NONE in (one, other):
        rest = other if one == NONE else one
        may_be_none = type(rest) in (Unknown, Plain) or (type(rest) is Tensor and rest.guessed)
        return None if may_be_none else False
    return None


def _contains(state: State, container: Value, item: Value) -> bool | None:
    if type(container) is Const and type(item) is Const:
        return item.value in container.value if type(container.value) is type(item.value) is str else None
    if type(container) is DictValue and type(item) is Const:
        return None if item.value in container.entries or not container.exact else False
    if type(container) is not ListValue or not container.exact:
        return None
    answers = {_equal(state, item, member) for member in container.items}
    return True if True in answers else None if None in answers else False


def _ordered(compare: Callable[[Any, Any], bool], left: Value, right: Value) -> bool | None:
    if type(left) is Const and type(right) is Const and {type(left.value), type(right.value)} <= {int, float}:
        return compare(left.value, right.value)
    return None
