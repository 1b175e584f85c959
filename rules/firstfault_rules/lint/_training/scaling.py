"""Finds where a loss is scaled and its gradients are unscaled, by a GradScaler or by hand."""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from firstfault_engine.analysis.module import Module, last_name
from firstfault_engine.analysis.rule import Context
from firstfault_rules.lint._training.frames import Frame, ScopeNode
from firstfault_rules.lint._training.paths import Helper, Visit, Way, scope_of, visits

_STAGE_OF_A_STEP = re.compile(r"backward_|_backward|optim\w*_step|step_optim")
_TOUCHES_GRADIENTS = re.compile(r"unscale|[sS]caler|clip_grad|\.backward\(|\.grad\b")


class Unscaling(NamedTuple):
    """A statement that divides gradients by a factor."""

    statement: ast.stmt
    gradient: ast.expr


class HandScale(NamedTuple):
    """A backward pass on a loss times a factor."""

    backward: ast.Call
    factors: list[ast.expr]  # the one that is divided out, or else both, since either may be the loss
    unscalings: list[Unscaling]


def loop_visits(context: Context, scope: ScopeNode) -> list[Visit]:
    """Returns a function's calls, with those of the helpers that may work on gradients."""

    def find_helper(frame: Frame, call: ast.Call, _: Way) -> Helper | None:
        helper = frame.context.definition(call) or _method_with_scaler(frame, call)
        return helper if helper and _touches_gradients(helper[0].text) else None

    return visits(Frame(context, scope), find_helper)


def _method_with_scaler(frame: Frame, call: ast.Call) -> Helper | None:
    """Returns the project's method that `engine.backward_loss(...)` is, if the engine is one with a GradScaler."""
    if not isinstance(call.func, ast.Attribute) or not _STAGE_OF_A_STEP.search(call.func.attr):
        return None
    methods = frame.context.methods_named(call.func.attr)
    return next(((module, method) for module, method in methods if "scaler." in module.source(method)), None)


@lru_cache(maxsize=32)
def _touches_gradients(text: str) -> bool:
    return _TOUCHES_GRADIENTS.search(text) is not None


def receiver(call: ast.Call) -> str:
    return ast.unparse(call.func.value) if isinstance(call.func, ast.Attribute) else ""


def scaler_calls(found: list[Visit], method: str) -> list[Visit]:
    """Returns the calls of a GradScaler's `scale` or `step`. It goes by that name, or is asked to do both."""

    def named(name: str) -> list[Visit]:
        return [each for each in found if last_name(each.call) == name and each.call.args and not each.is_entered]

    both = {receiver(each.call) for each in named("scale")} & {receiver(each.call) for each in named("step")}
    return [each for each in named(method) if receiver(each.call) in both or "scaler" in receiver(each.call).lower()]


def is_switched_off(context: Context) -> bool:
    made = (call for call in context.module.calls("GradScaler") if isinstance(context.module.parent(call), ast.Assign))
    flags = [keyword.value for call in made for keyword in call.keywords if keyword.arg == "enabled"]
    return len(flags) == 1 and context.constants(flags[0]) == (False,) and context.precision(flags[0]).dtype == "other"


def hand_scales(context: Context) -> Iterator[HandScale]:
    module = context.module
    for backward in module.calls("backward"):
        if not isinstance(backward.func, ast.Attribute):
            continue
        frame = Frame(context, scope_of(module, backward))
        if factors := _factors(frame, backward.func.value, backward):
            divisions = list(_divisions(context))
            undone = {one: [each for each, by in divisions if by & _spellings(frame, one)] for one in factors}
            unscalings = [each for found in undone.values() for each in found]
            yield HandScale(backward, [one for one in factors if undone[one]] or factors, unscalings)


def _factors(frame: Frame, loss: ast.expr, backward: ast.Call) -> list[ast.expr]:
    value: ast.AST = loss
    if isinstance(loss, ast.Name):
        block = frame.module.block_of(statement := frame.module.statement_of(backward))
        for earlier in reversed(block[: block.index(statement)]):
            if isinstance(earlier, ast.Assign) and last_name(earlier.targets[0]) == loss.id:
                value = earlier.value
                break
            if isinstance(earlier, ast.AugAssign) and last_name(earlier.target) == loss.id:
                return [earlier.value] if isinstance(earlier.op, ast.Mult) else []
    return [value.left, value.right] if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Mult) else []


def _spellings(frame: Frame, node: ast.expr) -> set[str]:
    return {ast.unparse(each).removesuffix(".0") for each in (node, frame.meaning(node)[1])}


def _divisions(context: Context) -> Iterator[tuple[Unscaling, set[str]]]:
    """Yields each division of a gradient in the file, with the spellings of its divisor."""
    module = context.module
    for node in module.nodes(ast.Attribute):
        if node.attr != "grad":
            continue
        gradient: ast.expr = node
        outer = module.parent(gradient)
        if isinstance(outer, ast.Attribute) and outer.attr == "data":
            gradient, outer = outer, module.parent(outer)
        if isinstance(outer, ast.AugAssign) and outer.target is gradient:
            kind, operand = type(outer.op).__name__, outer.value
        elif isinstance(outer, ast.BinOp) and outer.left is gradient and _is_assigned(module, outer):
            kind, operand = type(outer.op).__name__, outer.right
        elif isinstance(outer, ast.Attribute) and isinstance(call := module.parent(outer), ast.Call) and call.args:
            kind, operand = {"div_": "Div", "mul_": "Mult"}.get(outer.attr, ""), call.args[0]
        else:
            continue
        frame = Frame(context, scope_of(module, node))
        inverse = frame.meaning(operand)[1]
        if kind == "Mult" and isinstance(inverse, ast.BinOp) and isinstance(inverse.op, ast.Div):
            kind, operand = "Div", inverse.right
        if kind == "Div":
            yield Unscaling(module.statement_of(node), node), _spellings(frame, operand)


def _is_assigned(module: Module, value: ast.BinOp) -> bool:
    statement = module.parent(value)
    return isinstance(statement, ast.Assign) and ".grad" in ast.unparse(statement.targets[0])
