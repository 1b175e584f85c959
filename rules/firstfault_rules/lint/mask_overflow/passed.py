"""Finds the fills whose value is chosen by a call in another file, which is then the line to change."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import Helper, caller_elsewhere, helper_of
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_rules.lint.mask_overflow.fills import Fill, find_fills
from firstfault_rules.lint.mask_overflow.values import is_too_large


class PassedFill(NamedTuple):
    helper: DefUse  # of the file that has the fill
    fill: Fill
    tensor: ast.expr  # the call's arguments
    value: ast.expr
    number: float


def find_passed_fills(def_use: DefUse) -> Iterator[PassedFill]:
    for call in def_use.module.nodes(ast.Call):
        given = (*call.args, *(keyword.value for keyword in call.keywords))
        helper = helper_of(def_use, call) if len(given) > 1 and any(map(_large_literal, given)) else None
        if helper and helper.def_use.module is not def_use.module:
            yield from filter(None, (_as_passed(helper, fill) for fill in find_fills(helper.def_use)))


def is_chosen_in_another_file(def_use: DefUse, fill: Fill) -> bool:
    function = def_use.module.function_of(fill.value)
    if function is None or fill.tensor is None or not def_use.parameter(fill.value):
        return False
    return any(
        caller.module is not def_use.module and _as_passed(Helper(def_use, function, call), fill)
        for caller, call in caller_elsewhere(def_use, fill.tensor)
    )


def _as_passed(helper: Helper, fill: Fill) -> PassedFill | None:
    parameters = [helper.def_use.parameter(node) if node else None for node in (fill.tensor, fill.value)]
    tensor, value = (helper.arguments().get(each) if each else None for each in parameters)
    number = _large_literal(value) if value else None
    return PassedFill(helper.def_use, fill, tensor, value, number) if tensor and value and number else None


def _large_literal(node: ast.expr) -> float | None:
    number = literal(node.operand if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.UAdd) else node)
    return number if isinstance(number, float) and is_too_large(number) else None
