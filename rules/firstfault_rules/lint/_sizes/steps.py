"""Follows a value a few steps forward or back within its function, to tell what it is for."""

import ast
from collections.abc import Collection, Iterator

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import Operation
from firstfault_engine.analysis.operator_table import ARITHMETIC, CASTS, CLAMPS, SHAPE_READS, VIEWS
from firstfault_engine.analysis.precision import Precision

SAME = VIEWS | CASTS
ADJUSTING = SAME | CLAMPS | (ARITHMETIC - {"div"})
_OF_SIZES = ARITHMETIC | {"pow", "sqrt", "getitem", "builtins.float", "builtins.max", "math.sqrt"}


def steps_after(def_use: DefUse, node: Node, through: Collection[str]) -> Iterator[tuple[ast.expr, Operation]]:
    """Yields the operations that take a value, or what those in `through` make of it, each with its argument."""
    pending = [node]
    for current in pending:
        for use, step in def_use.consumers(current):
            if step and step.name not in SHAPE_READS and (step.name not in SAME or use is step.subject):
                yield use, step
                pending += [step.node] if step.name in through and step.node not in pending else []


def parts_of(def_use: DefUse, node: Node, through: Collection[str]) -> list[Node]:
    """Returns all that a value is computed from by the operations in `through`, with those operations and the names."""
    found = [node]
    for current in found:
        following: list[Node | None] = []
        if step := def_use.operation(current):
            following += (step.args[:1] if step.name in SAME else step.args) if step.name in through else []
        elif isinstance(current, ast.IfExp):
            following += [current.body, current.orelse]
        elif isinstance(current, ast.Name):
            following += (binding.value or binding.unpacked for binding in def_use.bindings(current))
        found += (each for each in dict.fromkeys(following) if each and each not in found)
    return found


def divisions_of(def_use: DefUse, node: Node) -> list[Operation]:
    """Returns the divisions that have the value on either side."""
    return [step for _, step in steps_after(def_use, node, ADJUSTING) if step.name == "div" and len(step.args) == 2]


def may_be_lifted(precision: Precision) -> bool:
    """Whether a sum or a loss is fp16 only if the autocast around it is off, which mostly goes with no cast either."""
    return precision.autocast is not None and precision.origin != precision.autocast


def is_size(def_use: DefUse, node: ast.expr) -> bool:
    """Whether it is worked out from the shape of a tensor."""
    names = {def_use.name_of(part) for part in parts_of(def_use, node, _OF_SIZES)}
    return not names.isdisjoint({"shape", "size", "numel", "nelement", "builtins.len"})
