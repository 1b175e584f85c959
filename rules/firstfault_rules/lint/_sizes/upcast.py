"""The fix that computes a large value in fp32, and leaves it so."""

import ast
from collections.abc import Mapping, Sequence

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.dependence import dependence_on_dtype, uses_of
from firstfault_engine.analysis.def_use.kinds import is_upcast, sets_dtype
from firstfault_engine.analysis.operator_table import PRODUCTS
from firstfault_engine.fixes.rewriting.autocast_off import name_operands, without_autocast
from firstfault_engine.fixes.rewriting.rewrite import Rewrite
from firstfault_engine.fixes.rewriting.unavailable import offered_as, require
from firstfault_engine.fixes.rewriting.upcasting import upcast
from firstfault_engine.model.findings import Fix
from firstfault_rules.lint._sizes.steps import ADJUSTING, steps_after

_TITLE = "Compute it in fp32"


@offered_as(_TITLE)
def upcast_fix(def_use: DefUse, operations: Mapping[Node, Sequence[ast.expr]]) -> Fix:
    """Upcasts these operands of each operation. All that is computed from the results has to take fp32."""
    for node, operands in operations.items():
        step = require(def_use.operation(node), "the operation is inside a layer")
        require(step.keywords.keys().isdisjoint({"dtype", "out", "**"}), "the dtype of the result is set in the call")
        for operand in operands:
            precision = def_use.context.precision(operand)
            is_float = precision.dtype in ("fp16", "bf16") and not precision.is_assumed
            require(is_float, "an operand may hold integers or be a numpy array")
        later = (each for _, each in steps_after(def_use, node, ADJUSTING))
        is_undone = any(sets_dtype(def_use, each) and not is_upcast(def_use, each) for each in later)
        require(not is_undone, "the result is cast back while it is still large")
    uses = [use for node in operations for use in uses_of(def_use, node)]
    dependence = dependence_on_dtype(uses, only_under_autocast=False)
    require(dependence.place is None, f"the result would become fp32, and {dependence.place} may need it in 16 bits")
    rewrite = Rewrite(def_use, next(iter(operations)))
    for node, operands in operations.items():
        is_lowered = def_use.name_of(node) in PRODUCTS
        if is_lowered and isinstance(node, ast.expr):
            name_operands(rewrite, node, dict.fromkeys(operands, "hidden"))
        upcast(rewrite, operands)
        if is_lowered and isinstance(node, ast.expr):
            without_autocast(rewrite, node, operands, "product")
    if dependence.is_returned:
        return Fix(id="upcast", title=f"{_TITLE} (callers then get fp32)", safety="unsafe", edits=rewrite.edits())
    return Fix(id="upcast", title=_TITLE, safety="safe", edits=rewrite.edits())
