"""Switches autocast off around one product."""

import ast
import re
from collections.abc import Collection

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.dependence import dependence_on_dtype, uses_of
from firstfault_engine.analysis.def_use.helpers import modules_on_the_way
from firstfault_engine.analysis.operator_table import ARITHMETIC, CASTS, SHAPE_READS, SOFTMAXES, VIEWS
from firstfault_engine.analysis.precision import Origin
from firstfault_engine.analysis.rule import Context
from firstfault_engine.fixes.rewriting.portability import is_before, user_of
from firstfault_engine.fixes.rewriting.proof import cut_out
from firstfault_engine.fixes.rewriting.rewrite import Rewrite
from firstfault_engine.fixes.rewriting.unavailable import offered_as, require, require_torch
from firstfault_engine.fixes.rewriting.upcasting import (
    INNER_SCOPES,
    reads_own_walrus,
    runs_conditionally,
    split_off,
    tensor_of,
)
from firstfault_engine.model.findings import Fix

_TITLE = "Switch autocast off for this product"
_SCRIPTING = re.compile(r"jit\.(script|Script)|jit import")
_NAMED_DEVICE = re.compile(r"""autocast\(\s*(?:device_type\s*=\s*)?["'](\w+)|(cuda|cpu)\.amp\.""")
_USUAL_DEVICES = ("cuda", "cpu")
_SAME_UNDER_AUTOCAST = VIEWS | CASTS | ARITHMETIC | SOFTMAXES | SHAPE_READS | {
    "pow", "sqrt", "rsqrt", "exp", "floor_divide", "masked_fill", "dropout", "empty", "zeros", "tensor", "finfo",
    "promote_types",
}  # fmt: skip


@offered_as(_TITLE)
def autocast_off_fix(def_use: DefUse, product: ast.expr, left: ast.expr, right: ast.expr) -> Fix:
    """For a product whose operands are fp32 already."""
    place = dependence_on_dtype(uses_of(def_use, product), only_under_autocast=True).place
    require(place is None, f"the product would become fp32, and {place} may need it in 16 bits")
    rewrite = Rewrite(def_use, product)
    name_operands(rewrite, product, {left: "left", right: "right"})
    without_autocast(rewrite, product, [left, right], "product")
    edits = require(
        rewrite.edits() or None, "the block around it already switches autocast off, but for another device"
    )
    proof = cut_out(rewrite, [], product, {tensor_of(def_use, side): "activation" for side in (left, right)})
    return Fix(id="autocast-off", title=_TITLE, safety="safe", edits=edits, proof=proof)


def name_operands(rewrite: Rewrite, node: ast.expr, wishes: dict[ast.expr, str]) -> None:
    """Gives a variable to each operand that is computed in line, so that its layers still run under autocast."""
    is_in_head = hasattr(rewrite.module.statement_of(node), "body")
    require(not is_in_head, "the product is in the first line of an `if`, a loop or a `with`")
    require(not reads_own_walrus(rewrite.def_use, node), "an operand is assigned with `:=` in the same statement")
    for operand, wish in wishes.items():
        split_off(rewrite, tensor_of(rewrite.def_use, operand), wish)


def without_autocast(rewrite: Rewrite, node: ast.expr, operands: Collection[ast.expr], result: str) -> None:
    """Makes `node` run with autocast off, once its operands have names.

    If something else in its statement needs autocast, `node` is assigned to `result` ahead of it.
    """
    def_use = rewrite.def_use
    statement = rewrite.module.statement_of(node)
    tensors = [tensor_of(def_use, operand) for operand in operands]
    header = _header(rewrite, node, split_off(rewrite, tensors[0], "hidden"))
    if header is None:
        return
    is_nested = any(isinstance(outer, INNER_SCOPES) for outer in rewrite.module.ancestors(node))
    require(not is_nested, "the product is in a comprehension or a lambda, where no `with` block can stand")
    if _needs_autocast(def_use, statement, node, tensors):
        require(not runs_conditionally(def_use, node), "the product is computed only under a condition")
        rewrite.move(node, rewrite.names.fresh(result, f"raw_{result}"), header)
    else:
        rewrite.enclose(statement, header)


def _header(rewrite: Rewrite, node: ast.expr, tensor: str) -> str | None:
    """The `with` line that switches it off, or None where there is none to write."""
    def_use, context, names = rewrite.def_use, rewrite.def_use.context, rewrite.names
    precision = context.precision(node)
    scripting = user_of(def_use, node, "script")
    if scripting and any(_SCRIPTING.search(module.text) for module in modules_on_the_way(context, precision)):
        require(
            precision.autocast is None, "the code may be scripted, and TorchScript may keep the caller's autocast on"
        )
        return None
    if _is_switched_off(rewrite, node) or (
        precision.autocast is None and is_before(context, (2, 1) if scripting else (1, 10))
    ):
        return None
    if scripting:
        require_torch(context, (2, 1), f"switching autocast off under TorchScript, which {scripting} uses,")
    # No other device had an autocast then, so a project that uses one has outgrown its pin.
    device = _device_of(context, precision.autocast) if precision.autocast else None
    if is_before(context, (1, 10)) and device in (None, "cuda"):
        return f"with {names.library('torch.cuda.amp.autocast')}(enabled=False):"
    autocast = names.library("torch.autocast")
    if precision.autocast and _follows_tensor(def_use, node, device):
        return f"with {autocast}({tensor}.device.type, enabled=False):"
    # Before torch 2.6, TorchScript fails on an autocast that names no dtype.
    needs_dtype = scripting and (context.torch_version is None or is_before(context, (2, 6)))
    dtype = f"{names.library('torch.float16')}, " if needs_dtype else ""
    return f"with {', '.join(f'{autocast}({names.quoted(each)}, {dtype}enabled=False)' for each in _USUAL_DEVICES)}:"


def _follows_tensor(def_use: DefUse, node: ast.expr, device: str | None) -> bool:
    """Whether to read the device from a tensor, which only another device than the usual ones is worth.

    That fails under TorchScript and torch.fx, on the meta device, and on mps before torch 2.5.
    """
    context = def_use.context
    if device in _USUAL_DEVICES or not context.project_uses("mps", "other-device"):
        return False
    has_no_mps = context.torch_version is None or is_before(context, (2, 5))
    obstacle = user_of(def_use, node, "script", "fx") or context.project_uses("meta")
    obstacle = obstacle or (context.project_uses("mps") if has_no_mps and device != "mps" else None)
    require(
        not (device and obstacle), f"switching autocast off on {device} would break what {obstacle} does with a model"
    )
    return not obstacle


def _device_of(context: Context, autocast: Origin) -> str | None:
    """The device that the call which switches autocast on names, if it names one."""
    module = context.module_at(autocast.place.path)
    call = module and module.expression_at(autocast.place.span)
    found = _NAMED_DEVICE.search(module.source(call)) if module and call else None
    return found[1] or found[2] if found else None


def _is_switched_off(rewrite: Rewrite, node: ast.expr) -> bool:
    items = getattr(rewrite.module.parent(rewrite.module.statement_of(node)), "items", [])
    managers = [ast.unparse(item.context_expr) for item in items]
    off = [manager for manager in managers if "autocast(" in manager and "enabled=False" in manager]
    # A block that names one device leaves autocast on for the others.
    return len(off) > 1 or any("cuda" not in manager and "cpu" not in manager for manager in off)


def _needs_autocast(def_use: DefUse, statement: ast.stmt, node: ast.expr, split_off: list[ast.expr]) -> bool:
    """Whether, apart from `node`, the statement does something that autocast may change."""
    pending: list[ast.AST] = [statement]
    for inner in pending:
        if inner in split_off:
            continue
        if isinstance(inner, ast.Call | ast.BinOp) and inner is not node:
            name = def_use.name_of(inner)
            if name not in _SAME_UNDER_AUTOCAST and not name.startswith(("math.", "numpy.", "builtins.", "new_")):
                return True
        pending += ast.iter_child_nodes(inner)
    return False
