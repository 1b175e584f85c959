"""The fixes that widen a guard to what the tensor's dtype can hold."""

import ast

from firstfault_engine.fixes.rewriting.limits import bound_in_fp16
from firstfault_engine.fixes.rewriting.portability import can_call_finfo
from firstfault_engine.fixes.rewriting.proof import cut_out
from firstfault_engine.fixes.rewriting.rewrite import Rewrite
from firstfault_engine.fixes.rewriting.unavailable import Inapplicable, offered_as, require
from firstfault_engine.fixes.rewriting.upcasting import is_path, split_off, tensor_of
from firstfault_engine.model.findings import Fix
from firstfault_rules.lint._stability.steps import Step
from firstfault_rules.lint.eps_underflow.ceilings import Ceiling
from firstfault_rules.lint.eps_underflow.floors import Floor

_FP16_TINY = "6.1e-5"
_FP32_TINY = 2.0**-126  # a smaller eps would be raised in fp32 too
_GIVE_FLOATS = ("exp", "softmax", "sigmoid", "softplus", "sqrt", "norm", "vector_norm", "std", "var")
_TITLE = "Raise the eps to the smallest normal value of the tensor's dtype"


@offered_as("Raise the eps")
def floor_fix(floor: Floor) -> Fix:
    step, def_use = floor.step, floor.step.def_use
    if step.name == "setitem":
        raise Inapplicable
    require(step.precision.is_at_risk, "the eps is lost only in a later cast")
    is_bare = floor.eps in (*step.args, *step.operation.keywords.values())
    require(is_bare, "the eps is put in a tensor, whose dtype may be another")
    require(def_use.context.precision(floor.eps).dtype == "other", "the eps may be a tensor")
    rewrite = Rewrite(def_use, floor.eps)
    tensor = tensor_of(def_use, floor.tensor)
    whole = def_use.root(tensor, {"norm", "sum", "mean", "std", "abs", "amax", "sqrt"})
    source = whole if isinstance(whole, ast.Name) else tensor
    precision = def_use.context.precision(source)
    needs_floats = step.name in ("normalize", "cosine_similarity") or def_use.name_of(tensor) in ("norm", "std")
    is_floating = needs_floats or precision.product or precision.facts.made_by in _GIVE_FLOATS
    require(
        is_floating or (precision.dtype == "fp16" and not precision.is_assumed),
        "the tensor may hold integers, for which `torch.finfo` raises",
    )
    dtype = f"{split_off(rewrite, source, 'value')}.dtype"
    if can_call_finfo(def_use, floor.eps) and min(def_use.numbers(floor.eps)) >= _FP32_TINY:
        limit = f"{rewrite.names.library('torch.finfo')}({dtype}).tiny"
        rewrite.replace(floor.eps, f"{rewrite.names.builtin('max')}(", floor.eps, f", {limit})")
    else:
        bound_in_fp16(rewrite, floor.eps, dtype, "max", _FP16_TINY)
    guarded = step.operation.node
    result = next((use.node for _, use in def_use.consumers(guarded) if use and use.name in ("div", "log")), guarded)
    proof = cut_out(rewrite, [guarded], result, {source: "activation"})
    return Fix(id="finfo-eps", title=_TITLE, safety="safe", edits=rewrite.edits(), proof=proof)


@offered_as("Raise the eps")
def default_eps_fix(step: Step, eps: float) -> Fix:
    """Returns the fix that passes an `eps` to a call that has none."""
    call, def_use = step.node, step.def_use
    require(isinstance(call, ast.Call) and not step.operation.is_layer, "the eps belongs to a layer")
    assert isinstance(call, ast.Call)
    is_open = "**" in step.operation.keywords or any(isinstance(arg, ast.Starred) for arg in call.args)
    require(not is_open, "the call may pass an eps already")
    rewrite = Rewrite(def_use, call)
    source = step.args[0]
    is_last = not call.keywords and call.args[-1] is source
    dtype = f"{split_off(rewrite, source, 'value')}.dtype"
    if can_call_finfo(def_use, call):
        new = f"{rewrite.names.builtin('max')}({eps:g}, {rewrite.names.library('torch.finfo')}({dtype}).tiny)"
    else:
        new = f"{_FP16_TINY} if {dtype} == {rewrite.names.library('torch.float16')} else {eps:g}"
    last = max([*call.args, *(keyword.value for keyword in call.keywords)], key=def_use.module.end)
    text = def_use.module.text
    require(
        text[def_use.module.end(last) : def_use.module.end(call)].count(")") == 1, "its last argument is in parentheses"
    )
    rewrite.replace(last, rewrite.named[source] if is_last and not is_path(source) else last, f", eps={new}")
    proof = cut_out(rewrite, [call], call, dict.fromkeys(step.args[: 1 + (step.name != "normalize")], "activation"))
    return Fix(id="finfo-eps", title=_TITLE, safety="safe", edits=rewrite.edits(), proof=proof)


@offered_as("Widen the margin")
def ceiling_fix(ceiling: Ceiling) -> Fix:
    """Returns the fix that clamps at most at the last number below 1 that the tensor's dtype has."""
    step, def_use = ceiling.step, ceiling.step.def_use
    if step.name not in ("clamp", "clamp_max"):
        raise Inapplicable
    require(can_call_finfo(def_use, ceiling.limit), "TorchScript has no `torch.finfo`")
    require(def_use.context.precision(ceiling.limit).dtype == "other", "the limit may be a tensor")
    rewrite = Rewrite(def_use, ceiling.limit)
    half_step = f"{rewrite.names.library('torch.finfo')}({split_off(rewrite, step.args[0], 'value')}.dtype).eps / 2"
    rewrite.replace(ceiling.limit, f"{rewrite.names.builtin('min')}(", ceiling.limit, f", 1 - {half_step})")
    floor = step.operation.argument(1, "min") if step.name == "clamp" else None
    if floor and -1 < (step.number(floor) or 0) < -0.5:
        rewrite.replace(floor, f"{rewrite.names.builtin('max')}(", floor, f", {half_step} - 1)")
    title = "Clamp at the last number below 1 that the tensor's dtype has"
    return Fix(id="finfo-eps", title=title, safety="safe", edits=rewrite.edits())
