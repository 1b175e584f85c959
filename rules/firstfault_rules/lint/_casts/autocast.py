"""The fix that turns `.half()` on a model and its inputs into autocast, with a GradScaler where it is trained."""

import ast
from collections.abc import Sequence

from firstfault_engine.analysis.flow.core.state import NO_GRADIENTS
from firstfault_engine.analysis.module import FunctionNode, Module, last_name
from firstfault_engine.analysis.precision import CastExtent, Precision
from firstfault_engine.analysis.rule import Context
from firstfault_engine.fixes.rewriting.unavailable import FixUnavailable, offered_as, require, require_torch
from firstfault_engine.model.findings import Fix
from firstfault_rules.lint._casts.cast_conditions import Switch, as_passed, holds_at, is_bool, switch_of
from firstfault_rules.lint._casts.changes import Changes, Spot, where
from firstfault_rules.lint._casts.checking import checked
from firstfault_rules.lint._casts.removal import remove_casts
from firstfault_rules.lint._casts.scaler import add_scaler, is_scaled

_SOMETIMES = (ast.IfExp, ast.BoolOp, ast.ListComp, ast.SetComp, ast.DictComp)  # may not evaluate a part just once


@offered_as("Run under torch.autocast")
def autocast_fix(context: Context, precision: Precision) -> Fix:
    changes = Changes(context)
    extent = changes.reach_of(precision)
    require_torch(context, (1, 10), "torch.autocast")
    if other := min((s.place for s in extent.sources if s.kind not in ("tensor", "module")), default=None):
        raise FixUnavailable(f"fp16 also comes from {where(context, other)}, which is no plain cast")
    if not extent.sites or () in extent.sites:
        raise FixUnavailable("the call that runs the model is out of view")
    sites, refusing = _sites(changes, extent)
    # A cast to the dtype of something else follows it by itself.
    sources = sorted((s for s in extent.sources if not s.chosen or s.chosen.kind == "dtype"), key=lambda s: s.place)
    switches: list[Switch] = []
    for source in sources:
        callers = [changes.spot(call) for call in source.calls]
        switch = switch_of(changes.spot(source.place), callers, sites)
        switches += filter(None, [switch, as_passed(switch, callers)])
    casts = [changes.spot(place) for place in dict.fromkeys(source.place for source in sources)]
    backward_calls = [changes.spot(place) for place in sorted(extent.backward_calls)]
    blocks = _blocks(sites, switches, may_widen=not backward_calls)
    still_read = {ast.unparse(switch.dtype) for _, switch in blocks.values() if switch.dtype}
    remove_casts(changes, casts, any(switch.flag for switch in switches), still_read)
    headers: dict[ast.stmt | None, str] = {}
    for statement, (spot, switch) in blocks.items():
        rewrite = changes.rewrite(spot.context, statement)
        headers[statement] = headers.get(rewrite.lines.previous(statement)) or _header(changes, spot, switch, casts)
        if statement in refusing:
            _compute_ahead(changes, [site[-1] for site in sites if site[-1].statement is statement], headers[statement])
        else:
            rewrite.enclose(statement, headers[statement])
    flag = next((Spot(s.spot.context, s.flag) for _, s in blocks.values() if s.flag), None)
    unscaled = [call for call in backward_calls if not is_scaled(call)]
    for backward in unscaled:
        add_scaler(changes, backward, flag, device="cuda" if _is_on_cuda(casts) else None)
    title = f"Run under torch.autocast{' with a GradScaler' if unscaled else ''} (weights and inputs stay fp32)"
    edits, remark = checked(context, changes.edits(), flag)
    return Fix(id="autocast", title=title + remark, safety="unsafe", edits=edits)


def _sites(changes: Changes, extent: CastExtent) -> tuple[list[list[Spot]], set[ast.stmt]]:
    """Returns the sites that autocast can run, and the statements of the others, such as a BCELoss."""
    sites, refusing = [], set()
    for places in sorted(extent.sites):
        site = [changes.spot(place) for place in places]
        refused = next((way for way in sorted(extent.refusals) if way[: len(places)] == places), None)
        if refused is None:
            sites.append(site)
            continue
        context, node = site[-1]
        is_model = isinstance(node, ast.Call) and context.precision(node.func).dtype == "fp16" and refused != places
        if is_model or len(extent.sites) == 1:
            raise FixUnavailable(f"CUDA's autocast refuses the binary cross entropy on {where(context, refused[-1])}")
        refusing.add(site[-1].statement)
    return require(sites or None, "CUDA's autocast refuses binary cross entropy"), refusing


def _compute_ahead(changes: Changes, spots: Sequence[Spot], header: str) -> None:
    """Moves the calls that need autocast into a block of their own, ahead of the rest of their statement."""
    nodes = {spot.node: spot for spot in spots}
    if not nodes:
        raise FixUnavailable("a helper that needs autocast shares its statement with a binary cross entropy")
    for node, spot in nodes.items():
        around = list(spot.module.ancestors(node))
        if any(isinstance(outer, _SOMETIMES) for outer in around):
            raise FixUnavailable(f"the model and a binary cross entropy cannot be taken apart on {spot.where}")
        if nodes.keys().isdisjoint(around):
            rewrite = changes.rewrite(spot.context, node)
            rewrite.move(node, rewrite.names.fresh("output", "prediction"), header)


def _blocks(
    sites: Sequence[Sequence[Spot]], switches: Sequence[Switch], may_widen: bool
) -> dict[ast.stmt, tuple[Spot, Switch]]:
    """For each site, the innermost statement on the way to it where the casts' condition can be said."""
    needed = [switch for switch in switches if switch.is_conditional] or sorted(switches, key=lambda s: not s.dtype)
    if not any(switch.is_conditional for switch in needed):
        needed.append(Switch(sites[0][0]))
    chosen: list[tuple[Sequence[Spot], Spot, Switch]] = []
    for site in sites:
        candidates = (
            (site, spot, fitting)
            for spot in reversed(site if may_widen else site[-1:])
            if (fitting := [switch for switch in needed if holds_at(switch, spot, spot.statement)])
        )
        reason = f"the condition under which the casts happen cannot be repeated on {site[-1].where}"
        _, spot, fitting = require(next(candidates, None), reason)
        if len({ast.unparse(switch.flag) for switch in fitting if switch.flag and switch.spot.scope is spot.scope}) > 1:
            raise FixUnavailable("the casts happen under different conditions")
        chosen.append((site[: site.index(spot)], spot, fitting[0]))
    enclosed = {spot.statement for _, spot, _ in chosen}
    blocks: dict[ast.stmt, tuple[Spot, Switch]] = {}
    for callers, spot, switch in sorted(chosen, key=lambda choice: choice[1].node.lineno):
        _check_enclosable(spot)
        if not any(caller.statement in enclosed for caller in callers):
            blocks.setdefault(spot.statement, (spot, switch))
    return blocks


def _check_enclosable(spot: Spot) -> None:
    is_lazy = any(isinstance(outer, ast.Lambda | ast.GeneratorExp) for outer in spot.module.ancestors(spot.node))
    leaves = any(
        isinstance(node, ast.Yield | ast.Await) or last_name(node) == "backward" for node in ast.walk(spot.statement)
    )
    if is_lazy or leaves or hasattr(spot.statement, "body"):
        raise FixUnavailable(f"the statement on {spot.where} cannot be put in a `with` block of its own")
    cell = spot.module.position(spot.module.start(spot.node)).cell
    if cell and isinstance(spot.statement, ast.Expr) and spot.module.parent(spot.statement) is spot.module.tree:
        raise FixUnavailable(f"the notebook would no longer show the value of {spot.where}")
    may_be_compiled = isinstance(spot.scope, FunctionNode) and _may_be_compiled(spot.module, spot.scope)
    if may_be_compiled and (user := spot.context.project_uses("script", "fx", "meta")):
        raise FixUnavailable(f"autocast on {spot.where} may break TorchScript, torch.fx or the meta device in {user}")


def _may_be_compiled(module: Module, function: FunctionNode) -> bool:
    """Whether it is a method of a module, or a function that is decorated or handed to something."""
    mentions = sum(node.id == function.name for node in module.nodes(ast.Name))
    is_handed_on = mentions > len(module.calls(function.name))
    is_decorated = any(last_name(decorator) not in NO_GRADIENTS for decorator in function.decorator_list)
    owner = module.class_of(function)
    return is_handed_on or is_decorated or bool(owner and owner.bases)


def _header(changes: Changes, spot: Spot, switch: Switch, casts: Sequence[Spot]) -> str:
    rewrite = changes.rewrite(spot.context, spot.node)
    library = rewrite.names.library
    if switch.dtype and switch.spot.context.precision(switch.dtype).dtype == "other":
        raise FixUnavailable(
            f"the cast on {switch.spot.where} is given a type of tensor or a name, and autocast needs a dtype"
        )
    dtype = rewrite.text(switch.dtype) if switch.dtype else library("torch.float16")
    if not _is_on_cuda(casts) and spot.context.project_uses("mps"):
        require_torch(spot.context, (2, 5), "autocast on MPS")
    arguments = ['"cuda"' if _is_on_cuda(casts) else _device(changes, spot), f"dtype={dtype}"]
    if switch.flag:
        flag = rewrite.text(switch.flag)
        is_plain = is_bool(Spot(switch.spot.context, switch.flag))  # autocast takes nothing else
        arguments.append(f"enabled={flag if is_plain else f'bool({flag})'}")
    elif not switch.is_fixed:
        arguments.append(f"enabled={dtype} != {library('torch.float32')}")
    return f"with {library('torch.autocast')}({', '.join(arguments)}):"


def _is_on_cuda(casts: Sequence[Spot]) -> bool:
    return any(
        last_name(node) == "cuda" and isinstance(node, ast.Call) for cast in casts for node in ast.walk(cast.statement)
    )


def _device(changes: Changes, spot: Spot) -> str:
    """The device of a tensor that the statement is given, or else of the model."""
    context, module = spot.context, spot.module
    nodes = list(ast.walk(spot.statement))
    local = {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(module.parent(node), ast.comprehension)
    }
    for node in sorted((n for n in nodes if isinstance(n, ast.Name) and n.id not in local), key=module.start):
        parent = module.parent(node)
        is_only_cast = isinstance(parent, ast.Attribute) and parent.attr in ("half", "to", "type")
        cast = module.parent(parent) if parent and is_only_cast else node
        if is_only_cast and getattr(cast, "func", None) is not parent:  # a flag, as in `self.half`
            continue
        if isinstance(cast, ast.Call) and len(cast.args) + len(cast.keywords) > 1:  # it also moves to a device
            continue
        is_operand = isinstance(module.parent(cast or node), ast.Call | ast.BinOp) and isinstance(node.ctx, ast.Load)
        if is_operand and isinstance(cast, ast.expr) and (known := context.precision(cast)).cast and known.is_tensor:
            return f"{node.id}.device.type"
    callees = [node.func for node in (spot.node, *nodes) if isinstance(node, ast.Call)]
    for model in (part for callee in callees for part in (callee, getattr(callee, "value", None))):
        if not isinstance(model, ast.Name | ast.Attribute) or any(isinstance(n, ast.Call) for n in ast.walk(model)):
            continue
        if (known := context.precision(model)).learned and known.dtype == "fp16":  # a loss has no parameters
            rewrite = changes.rewrite(context, model)
            if last_name(model) in ("weight", "bias") or known.is_tensor:
                return f"{rewrite.text(model)}.device.type"
            return f"{rewrite.names.builtin('next')}({rewrite.text(model)}.parameters()).device.type"
    raise FixUnavailable(f"nothing on {spot.where} shows which device autocast is needed for")
