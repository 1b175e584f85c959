"""Finds where a value gets its dtype from."""

import ast

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.kinds import kind_of
from firstfault_engine.analysis.operator_table import ARITHMETIC, KEEPING_DTYPE


def dtype_sources(def_use: DefUse, value: Node) -> frozenset[object]:
    """Returns the tensors whose dtypes decide this value's. Two values with the same sources have the same dtype."""
    found: set[object] = set()
    pending: list[Node] = [value]
    for node in pending:
        operation, following = def_use.operation(node), []
        if kind_of(def_use, node) == "number":
            continue
        if (
            operation
            and operation.name in KEEPING_DTYPE
            and "dtype" not in operation.keywords
            and not operation.is_layer
        ):
            following = operation.args[:1]
        elif operation and operation.name in ARITHMETIC | {"pow"}:
            following = operation.args[:1] if operation.in_place else operation.args
        elif isinstance(node, ast.Name) and (bindings := def_use.bindings(node)):
            values = {each: each.value or each.unpacked for each in bindings}
            known = {each for each in bindings if each.value or def_use.name_of(each.unpacked) in KEEPING_DTYPE}
            found |= bindings - known
            pending += (given for each in known if (given := values[each]) and given not in pending)
        else:
            found.add(ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute) else node)
        pending += (more for more in following if more not in pending)
    return frozenset(found)
