"""clip-before-unscale: gradients are clipped while they still carry the loss scale."""

import ast
import re
from collections.abc import Iterable, Iterator

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.module import Module, argument, last_name, span_of
from firstfault_engine.analysis.precision import Place
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.fixes.rewriting.rewrite import Rewrite
from firstfault_engine.fixes.rewriting.unavailable import FixUnavailable, Inapplicable, offered_as
from firstfault_engine.model.findings import Fix
from firstfault_rules.lint._training.formulas import can_hold
from firstfault_rules.lint._training.frames import ScopeNode
from firstfault_rules.lint._training.loop import CLIPS, calls_in, runs_once_before
from firstfault_rules.lint._training.makers import making_calls, modules_on_runs
from firstfault_rules.lint._training.paths import Visit, scope_of
from firstfault_rules.lint._training.scaling import hand_scales, is_switched_off, loop_visits, receiver, scaler_calls

_MESSAGE = (
    "These gradients still carry the loss scale, so clipping shrinks the real ones by that factor (65,536 at first)."
)
_BY_HAND = "These gradients are unscaled only afterwards, so clipping can shrink the real ones by the loss scale."
_IN_HOOK = "A hook sees gradients before a GradScaler unscales them, so this limit can act 65,536 times too early."
_SCALED_HERE = "the loss is scaled here"
_CLIPPERS = re.compile(r"(?:torch\.nn\.utils|timm)\..*clip_grad\w*")
_CLIP_NAME = re.compile(r"clip_?grad|grad\w*_clip")
_CHANGES_IN_PLACE = re.compile(r"(?:mul|div|clamp|clip|copy)\w*_\(|[*/]=|\.grad(?:\.data)? = ")
_FRAMEWORKS = {"Accelerator": "mixed_precision", "Fabric": "precision"}
_FP16 = ("fp16", "16-mixed", "16", 16)


def check(context: Context) -> None:
    for scope in _scopes_that_clip(context.module):
        found = loop_visits(context, scope)
        for index, clip in enumerate(found):
            if _is_clip(clip):
                _check_scaler(context, clip, found[:index], found[index + 1 :])
                _check_framework(context, clip, found[:index])
            elif _is_own_clip(clip):
                _check_scaler(context, clip, found[:index], found[index + 1 :])
    _check_hand_scales(context)
    _check_hooks(context)


def _scopes_that_clip(module: Module) -> list[ScopeNode]:
    """Returns the functions that clip, and their callers in this file."""
    clips = [call for call in module.nodes(ast.Call) if _CLIP_NAME.search(last_name(call))] + module.calls(*CLIPS)
    scopes = [scope_of(module, clip) for clip in clips]
    scopes += [scope_of(module, call) for call in module.calls(*{getattr(scope, "name", "") for scope in scopes})]
    return list(dict.fromkeys(scopes))


def _is_clip(visit: Visit) -> bool:
    module = visit.frame.module
    if visit.is_entered or not _CLIPPERS.fullmatch(module.qualified(visit.call.func) or ""):
        return False
    limits = (visit.frame.meaning(each)[1] for each in (*visit.call.args[1:], *(k.value for k in visit.call.keywords)))
    return "scale" not in " ".join(map(ast.unparse, limits)).lower()  # else the threshold is scaled instead


def _is_own_clip(visit: Visit) -> bool:
    """Whether it is named for clipping gradients, and is out of view or does that by hand, with no word of a scale."""
    module, call = visit.frame.module, visit.call
    if not _CLIP_NAME.search(last_name(call)) or not isinstance(module.statement_of(call), ast.Expr | ast.Assign):
        return False
    helper = visit.frame.context.definition(call)
    source = helper[0].source(helper[1]) if helper else ""
    if "scale" in (source + module.source(call)).lower():
        return False
    if helper is None:
        return "parameters" in module.source(call) and not _CLIPPERS.fullmatch(module.qualified(call.func) or "")
    body = source.partition("\n")[2]
    return ".grad" in source and bool(_CHANGES_IN_PLACE.search(source)) and not any(name in body for name in CLIPS)


def _with(clip: Visit, others: list[Visit]) -> list[Visit]:
    return [other for other in others if can_hold(other.way.condition, clip.way.condition)]


def _may_unscale(visit: Visit) -> bool:
    """Whether a call unscales, or hands the scaler to code out of view."""
    call = visit.call
    given = (*call.args, *(keyword.value for keyword in call.keywords))
    is_handed_on = any(last_name(each).lower().endswith("scaler") for each in given)
    return not visit.is_entered and ("unscale" in last_name(call) or is_handed_on)


def _check_scaler(context: Context, clip: Visit, before: list[Visit], after: list[Visit]) -> None:
    steps = _with(clip, [step for step in scaler_calls(before + after, "step") if step in after])
    scales = [scale for scale in scaler_calls(before + after, "scale") if scale in before]
    if not steps or (scales and not (scales := _with(clip, scales))):
        return
    since = before[before.index(scales[-1]) :] if scales else before
    optimizer = ast.unparse(steps[0].call.args[0])
    earlier = [each for each in before if optimizer in map(ast.unparse, each.call.args)]
    if _with(clip, list(filter(_may_unscale, since + earlier))) or is_switched_off(clip.frame.context):
        return
    if not scales and _is_unscaled_elsewhere(context, after):
        return
    is_here = clip.frame.module is context.module
    if is_here or clip.outermost_call is not steps[0].outermost_call:
        related = [context.related(scale.place, _SCALED_HERE) for scale in scales[-1:]]
        fixes = [_unscale_fix(context, clip.call, [step.call for step in steps])] if is_here else []
        context.report(clip.call if is_here else clip.outermost_call, _MESSAGE, None, fixes, related)


def _is_unscaled_elsewhere(context: Context, after: list[Visit]) -> bool:
    """Whether a caller, which scales the loss out of view, may also unscale the gradients."""
    late = {visit.call for visit in after}
    calls = (call for module in modules_on_runs(context, "unscale") for call in module.nodes(ast.Call))
    return any("unscale" in last_name(call) and call not in late for call in calls)


def _check_framework(context: Context, clip: Visit, before: list[Visit]) -> None:
    passes = (each for each in reversed(before) if last_name(each.call) in ("backward", "manual_backward"))
    backward = next((each for each in passes if each.call.args), None)
    blocks = (outer for outer in clip.frame.module.ancestors(clip.call) if isinstance(outer, ast.With))
    if clip.frame.module is context.module and any(
        last_name(each.items[0].context_expr) == "scale_loss" for each in blocks
    ):
        context.report(clip.call, f"{_MESSAGE} apex unscales them at the end of this block.")
    if backward is None or clip.frame.module is not context.module or not _with(clip, [backward]):
        return
    since = before[before.index(backward) + 1 :]
    if any(
        _may_unscale(each) or last_name(each.call) == "step" or "clip_grad" in last_name(each.call) for each in since
    ):
        return
    if made := _fp16_framework(backward):
        related = [context.related(made, "fp16 can be chosen here"), context.related(backward.place, _SCALED_HERE)]
        message = f"In fp16, t{_MESSAGE[1:]}"
        context.report(clip.call, message, None, [_accelerate_fix(context, clip, backward, made)], related)


def _fp16_framework(backward: Visit) -> Place | None:
    """Returns where the object whose `backward` this is gets made, if it can be given a GradScaler there."""
    if not isinstance(method := backward.call.func, ast.Attribute):
        return None
    if method.attr == "manual_backward":  # Lightning's, whose Trainer has the scaler
        autocast = backward.frame.context.precision(backward.call.args[0]).autocast
        return autocast.place if autocast and autocast.kind == "setting" else None
    for frame, made in making_calls(backward.frame, method.value):
        if keyword := _FRAMEWORKS.get((frame.module.qualified(made.func) or "").rpartition(".")[2]):
            place, choice = Place(frame.module.path, span_of(made)), argument(made, None, keyword)
            autocasts = (use.weights.autocast for use in frame.context.uses([]))
            is_chosen = choice is not None and any(word in _FP16 for word in frame.context.constants(choice))
            if is_chosen or any(autocast and autocast.place == place for autocast in autocasts):
                return place
    return None


def _check_hand_scales(context: Context) -> None:
    module = context.module
    for scale in hand_scales(context):
        for clip in module.calls(*CLIPS):
            scope = scope_of(module, clip)
            own = [each.gradient for each in scale.unscalings if scope_of(module, each.gradient) is scope]
            is_late = own and len(own) == len(scale.unscalings) and all(_leads_to(module, clip, each) for each in own)
            names = {last_name(node) for factor in scale.factors for node in ast.walk(factor)} - {"", "self", "args"}
            if is_late and not names & set(map(last_name, ast.walk(clip))) and "scale" not in module.source(clip):
                related = [context.related(Place(module.path, span_of(scale.backward)), _SCALED_HERE)]
                context.report(clip, _BY_HAND, related=related)


def _check_hooks(context: Context) -> None:
    module = context.module
    for hook in _clamping_hooks(module):
        _report_hook(context, hook, modules_on_runs(context, "GradScaler"))
    # No run may reach the helper, which this file's scaler then shows to be harmful.
    calls = module.nodes(ast.Call) if module.calls("GradScaler") else []
    for call in (call for call in calls if "clip" in last_name(call)):
        helper = context.definition(call)
        there = context.at(helper[0].path) if helper else None
        hooks = _clamping_hooks(there.module) if there and module.path not in there.files_on_runs else ()
        if helper and any(helper[0].function_of(hook) is helper[1] for hook in hooks):
            _report_hook(context, call, [module])


def _clamping_hooks(module: Module) -> Iterator[ast.Call]:
    for hook in module.calls("register_hook"):
        body = hook.args[0].body if hook.args and isinstance(hook.args[0], ast.Lambda) else hook
        if re.match("clamp|clip", last_name(body)) and "scale" not in module.source(hook).lower():
            yield hook


def _report_hook(context: Context, call: ast.Call, modules: Iterable[Module]) -> None:
    for module in modules:
        if (made := module.calls("GradScaler")) and not is_switched_off(context.at(module.path) or context):
            related = [context.related(Place(module.path, span_of(made[0])), "the GradScaler is made here")]
            context.report(call, _IN_HOOK, related=related)


def _leads_to(module: Module, first: ast.expr, second: ast.expr) -> bool:
    """Whether one comes before the other, and not in the opposite arm of an `if`."""
    around = {first, *module.ancestors(first)}
    for outer in module.ancestors(second):
        if outer in around:
            is_opposite = (
                isinstance(outer, ast.If)
                and not around.isdisjoint(outer.body)
                and second.lineno >= (outer.orelse[0].lineno if outer.orelse else float("inf"))
            )
            return not is_opposite and span_of(first) < span_of(second)
    return False


@offered_as("Let accelerate unscale and clip")
def _accelerate_fix(context: Context, clip: Visit, backward: Visit, made: Place) -> Fix:
    module, call = context.module, clip.call
    maker = context.module_at(made.path)
    if not maker or not any(span_of(each) == made.span for each in maker.calls("Accelerator")):
        raise Inapplicable("it is not accelerate")
    name = (module.qualified(call.func) or "").rpartition(".")[2]
    known = {"parameters", "max_norm", "norm_type", "clip_value"}
    if name not in CLIPS[:2] or len(call.args) > 3 or not {keyword.arg for keyword in call.keywords} <= known:
        raise FixUnavailable("accelerate's own clipping does not take these arguments")
    tests = (module.source(outer.test) for outer in module.ancestors(call) if isinstance(outer, ast.If))
    is_once = "accumulat" not in module.text or any(test.endswith(".sync_gradients") for test in tests)
    clips = [each for each in module.nodes(ast.Call) if "clip_grad" in last_name(each)]
    if clip.frame is not backward.frame or not is_once or len(clips) > 1 or len(module.calls("backward")) > 1:
        raise FixUnavailable("gradients may be unscaled only once for each step, and here this could run more often")
    rewrite = Rewrite(DefUse(context), call)
    rewrite.replace(call.func, f"{receiver(backward.call)}.{name}")
    return Fix(id="unscale", title="Let accelerate unscale and clip", safety="unsafe", edits=rewrite.edits())


@offered_as("Unscale the gradients before clipping them")
def _unscale_fix(context: Context, clip: ast.Call, steps: list[ast.Call]) -> Fix:
    module = context.module
    scope = scope_of(module, clip)
    if any(scope_of(module, step) is not scope or not module.parent(step) for step in steps):
        raise FixUnavailable("the step is taken in another function")
    clips = [other for other in calls_in(module, scope, *CLIPS) if _leads_to(module, other, steps[0])] or [clip]
    if len(steps) > 1 or clips[:1] != [clip] or not runs_once_before(module, clip, steps[0]):
        raise FixUnavailable("`unscale_` may be called only once for each step, and here it could run more often")
    def_use = DefUse(context)
    if not def_use.is_unchanged(steps[0], module.statement_of(clip)):
        raise FixUnavailable("the scaler or the optimizer is chosen only after the clipping")
    rewrite = Rewrite(def_use, clip)
    late = [call for call in calls_in(module, scope, "unscale_") if _leads_to(module, clip, call)]
    if late or len(clips) > 1:
        if any(
            module.parent(module.statement_of(call)) is not module.parent(module.statement_of(clip))
            for call in late + clips
        ):
            raise FixUnavailable("the calls that clip and unscale run under different conditions")
        for call in late:
            rewrite.restate(module.statement_of(call))
    rewrite.prepend(module.statement_of(clip), f"{receiver(steps[0])}.unscale_({rewrite.text(steps[0].args[0])})")
    return Fix(id="unscale", title="Unscale the gradients before clipping them", safety="unsafe", edits=rewrite.edits())


RULE = Rule(
    name="clip-before-unscale",
    summary="Gradients are clipped while they still carry the loss scale.",
    explanation="""\
Flags `clip_grad_norm_` or `clip_grad_value_` between `scaler.scale(loss).backward()` and `scaler.step(optimizer)`, \
with no `scaler.unscale_(optimizer)` before it, also across methods and helpers. Likewise it flags the project's \
own clipping there, torch's after accelerate's, Fabric's or Lightning's backward pass in fp16 or inside apex's \
`scale_loss`, clipping before a scale that is written by hand is taken out, \
and a hook that clamps gradients in a run with a GradScaler.

The gradients are then 65,536 times too large, or whatever the scale has become, so they are always clipped. The step \
divides them by the scale again, and what is left is so small that training stalls.

The fix unscales first, or lets accelerate clip. It is unsafe because the run then takes the steps that were \
meant, and the learning rate may have been tuned to the small ones.""",
    bad="""\
import torch
from torch import nn

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu")
scaler.scale(model(torch.ones(1, 4)).mean()).backward()
nn.utils.clip_grad_norm_(model.parameters(), 10.0)
scaler.step(optimizer)
result = model.weight.grad  # 0.00007, not 1
""",
    good="""\
import torch
from torch import nn

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu")
scaler.scale(model(torch.ones(1, 4)).mean()).backward()
scaler.unscale_(optimizer)
nn.utils.clip_grad_norm_(model.parameters(), 10.0)
scaler.step(optimizer)
result = model.weight.grad
""",
    check=check,
    needles=("clip_grad", "grad_clip", "gradient_clip", "register_hook", "GradScaler"),
)
