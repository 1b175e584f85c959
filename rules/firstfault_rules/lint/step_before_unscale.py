"""step-before-unscale: an optimizer steps on gradients that still carry the loss scale."""

import ast
import re
from collections.abc import Iterator

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.module import Module, argument, last_name, span_of
from firstfault_engine.analysis.precision import Place
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.fixes.rewriting.rewrite import Rewrite
from firstfault_engine.fixes.rewriting.unavailable import FixUnavailable, offered_as
from firstfault_engine.model.findings import Fix, Related
from firstfault_rules.lint._training.formulas import can_hold, negation
from firstfault_rules.lint._training.loop import calls_in, optimizer_steps
from firstfault_rules.lint._training.makers import assignments_to, modules_on_runs, reads_of
from firstfault_rules.lint._training.paths import Visit, scope_of
from firstfault_rules.lint._training.scaling import (
    HandScale,
    Unscaling,
    hand_scales,
    is_switched_off,
    loop_visits,
    receiver,
    scaler_calls,
)

_PARTLY = "Only this one of `{}` is unscaled. The other gradients can reach the step with the loss scale still in them."
_NEVER = "Nothing takes the loss scale out of the gradients, so this step can be too large by that factor."
_PAST_THE_SCALER = (
    "This step bypasses the GradScaler, so its gradients still carry the loss scale (65,536 at first), and one that "
    "overflows is not skipped."
)
_IN_PENALTY = (
    "These gradients carry the loss scale, and no optimizer owns them, so a penalty on them can be far too large. "
    "Divide them by `scaler.get_scale()`."
)
_MANY = 1 << 30
_MAX_DEPTH = 4


def check(context: Context) -> None:
    for scale in hand_scales(context):
        if scale.unscalings:
            _check_coverage(context, scale)
        else:
            _check_never_unscaled(context, scale)
    module = context.module
    for scope in dict.fromkeys(scope_of(module, call) for call in module.calls("scale") if call.args):
        if steps := [step for step in optimizer_steps(context, scope) if not step.args and not step.keywords]:
            _check_plain_steps(context, steps, loop_visits(context, scope))
    _check_penalties(context)


def _check_penalties(context: Context) -> None:
    """Reports `autograd.grad` of a scaled output, in a file that never reads the scale."""
    module = context.module
    if not module.calls("grad") or re.search(r"get_scale|\._scale\b", module.text) or is_switched_off(context):
        return
    for call in module.calls("grad"):
        outputs = argument(call, 0, "outputs") if module.qualified(call.func) == "torch.autograd.grad" else None
        for origin in DefUse(context).origins(outputs) if outputs and argument(call, None, "create_graph") else ():
            if isinstance(origin, ast.Call) and last_name(origin) == "scale" and "scaler" in receiver(origin).lower():
                context.report(call, _IN_PENALTY, related=_scaled_at(context, origin))


def _scaled_at(context: Context, call: ast.Call) -> list[Related]:
    return [context.related(Place(context.module.path, span_of(call)), "the loss is scaled here")]


def _check_coverage(context: Context, scale: HandScale) -> None:
    picks = [pick for each in scale.unscalings if (pick := _single_item(context.module, each))]
    if len(picks) < len(scale.unscalings) or len({ast.unparse(pick.value) for pick in picks}) > 1:
        return
    if min(_lengths(context, picks[0].value, _MAX_DEPTH), default=0) > len(set(map(ast.unparse, picks))):
        statement = scale.unscalings[0].statement
        message = _PARTLY.format(ast.unparse(picks[0].value))
        fixes = [_loop_fix(context, scale.unscalings, picks[0])]
        context.report(statement, message, None, fixes, _scaled_at(context, scale.backward))


def _single_item(module: Module, unscaling: Unscaling) -> ast.Subscript | None:
    """Returns the item at a fixed index that a gradient belongs to, itself or through the loop around it."""
    owner = getattr(unscaling.gradient, "value", None)
    for loop in module.ancestors(unscaling.statement):
        if isinstance(loop, ast.For) and isinstance(owner, ast.Name) and last_name(loop.target) == owner.id:
            owner = loop.iter
    while isinstance(owner, ast.Subscript):
        if isinstance(owner.slice, ast.Constant | ast.UnaryOp) and ast.unparse(owner.slice).lstrip("-").isdigit():
            return owner
        owner = owner.value
    return None


def _lengths(context: Context, node: ast.expr, depth: int) -> Iterator[int]:
    """Yields how many items each value of an expression can hold, with 0 for one out of view."""
    module = context.module
    if not depth:
        yield 0
    elif isinstance(node, ast.List | ast.Tuple):
        yield _MANY if any(isinstance(item, ast.Starred) for item in node.elts) else len(node.elts)
    elif isinstance(node, ast.ListComp) or (isinstance(node, ast.Call) and last_name(node) == "parameters"):
        yield _MANY
    elif isinstance(node, ast.Attribute) and node.attr == "param_groups":
        for made in assignments_to(module, node.value):
            groups = made.args[0] if isinstance(made, ast.Call) and made.args else None
            for value in assignments_to(module, groups) if isinstance(groups, ast.Name) else [groups]:
                yield sum(isinstance(each, ast.Dict) for each in getattr(value, "elts", ()))
    elif isinstance(node, ast.Name | ast.Attribute):
        appends = (call for call in module.calls("append") if receiver(call) == ast.unparse(node))
        loops = (loop for call in appends for loop in module.ancestors(call) if isinstance(loop, ast.For))
        if any(scope_of(module, loop) is scope_of(module, node) for loop in loops):
            yield _MANY
            return
        for value in list(assignments_to(module, node)) or [ast.Constant(None)]:
            yield from _lengths(context, value, depth - 1)
    elif isinstance(node, ast.Call) and last_name(node) in ("list", "tuple") and node.args:
        yield from _lengths(context, node.args[0], depth)
    elif isinstance(node, ast.Call) and (helper := context.definition(node)) and (there := context.at(helper[0].path)):
        for result in ast.walk(helper[1]):
            if isinstance(result, ast.Return) and result.value:
                yield from _lengths(there, result.value, depth - 1)
    else:
        yield 0


def _check_never_unscaled(context: Context, scale: HandScale) -> None:
    """A factor may also be a weight, and Adam's steps do not depend on it. So this takes fp16, its name, and SGD."""
    module = context.module
    named = [factor for factor in scale.factors if re.search(r"(?i)loss_?scal", last_name(factor))]
    losses = [factor for factor in scale.factors if factor not in named]
    if not named or not any(context.precision(loss).unscaled for loss in losses):
        return
    if len(reads_of(module, last_name(named[0]))) > 1:
        return
    for step in optimizer_steps(context, scope_of(module, scale.backward)):
        if context.callee(step) == "torch.optim.SGD.step" and not any(modules_on_runs(context, ".grad")):
            context.report(step, _NEVER, related=_scaled_at(context, scale.backward))


def _check_plain_steps(context: Context, steps: list[ast.Call], found: list[Visit]) -> None:
    scales = scaler_calls(found, "scale")
    for index, step in enumerate(found):
        if step.call not in steps or step.is_entered or "sched" in receiver(step.call).lower():
            continue
        before = [each for each in found[:index] if can_hold(each.way.condition, step.way.condition)]
        backwards = [each for each in before if last_name(each.call) == "backward"]
        scale = next((each for each in scales if backwards and _is_scale_of(each, backwards[-1])), None)
        # Under other flags than the scale's, the step may belong to the branch without a scaler.
        if scale is None or can_hold(step.way.condition, negation(scale.way.condition)):
            continue
        if not _may_be_unscaled(context, step.call, scale.call) and not is_switched_off(context):
            fixes = [_scaler_step_fix(context, step.call, scale.call)]
            context.report(step.call, _PAST_THE_SCALER, None, fixes, _scaled_at(context, scale.call))


def _is_scale_of(scale: Visit, backward: Visit) -> bool:
    method = backward.call.func
    is_own = isinstance(method, ast.Attribute) and backward.frame.meaning(method.value)[1] is scale.call
    return is_own and not scale.way.calls


def _may_be_unscaled(context: Context, step: ast.Call, scale: ast.Call) -> bool:
    module, scaler, optimizer = context.module, receiver(scale), receiver(step)
    if "accelerat" in module.text or re.search(r"get_scale|\._scale\b", module.text):
        return True
    for call in module.nodes(ast.Call):
        given = [ast.unparse(each) for each in (*call.args, *(k.value for k in call.keywords)) if last_name(each)]
        is_with_scaler = receiver(call) == scaler or "unscale" in last_name(call)
        is_between = span_of(scale) < span_of(call) < span_of(step)
        if (optimizer in given and (is_with_scaler or scaler in given)) or (is_between and scaler in given):
            return True
        if is_between and "unscale" in last_name(call) and optimizer not in given and len(given) != 1:
            return True
    return False


@offered_as("Unscale every gradient")
def _loop_fix(context: Context, unscalings: list[Unscaling], pick: ast.Subscript) -> Fix:
    module, statement = context.module, unscalings[0].statement
    if len(unscalings) > 1 or getattr(unscalings[0].gradient, "value", None) is not pick:
        raise FixUnavailable("the gradients are not unscaled by one plain statement")
    rewrite = Rewrite(DefUse(context), statement)
    name = rewrite.names.fresh("parameter")
    for node in ast.walk(statement):
        if isinstance(node, ast.Subscript) and ast.dump(node) == ast.dump(pick):
            rewrite.replace(node, name)
    rewrite.enclose(statement, f"for {name} in (p for p in {module.source(pick.value)} if p.grad is not None):")
    return Fix(id="unscale", title="Unscale every gradient", safety="unsafe", edits=rewrite.edits())


@offered_as("Let the GradScaler take the step")
def _scaler_step_fix(context: Context, step: ast.Call, scale: ast.Call) -> Fix:
    module, scaler = context.module, receiver(scale)
    scope, statement = scope_of(module, step), module.statement_of(step)
    others = [call for call in calls_in(module, scope, "step", "update", "unscale_") if receiver(call) == scaler]
    if module.parent(step) is not statement or not isinstance(statement, ast.Expr):
        raise FixUnavailable("the step is no statement of its own")
    if others or len(optimizer_steps(context, scope)) > 1:
        raise FixUnavailable("the scaler has to be updated once, after all of its optimizers have stepped")
    rewrite = Rewrite(DefUse(context), step)
    rewrite.restate(statement, f"{scaler}.step({receiver(step)})", f"{scaler}.update()")
    return Fix(id="scaler-step", title="Let the GradScaler take the step", safety="unsafe", edits=rewrite.edits())


RULE = Rule(
    name="step-before-unscale",
    summary="An optimizer steps on gradients that still carry the loss scale.",
    explanation="""\
Flags a loss scale that is not taken out of every gradient before the step:

- `optimizer.step()` after `scaler.scale(loss).backward()`, where the scaler never sees that optimizer;
- a scale that is written by hand, and divided out of only one item of a list of parameters or of parameter groups;
- a `loss_scale` under fp16 autocast that nothing divides out, before a step of SGD;
- `autograd.grad` of a scaled output for a gradient penalty, where nothing reads the scale.

SGD's steps are then too large by the scale. Adam hides a constant factor, but not a scale that changes, and one \
gradient that overflows ruins the weights where a GradScaler would have skipped the step.

Not flagged: a list that holds one flat tensor of all parameters, or whose length the code does not show.

The fixes step through the scaler, or unscale every gradient. They are unsafe because the learning rate may have been \
tuned to the large steps.""",
    bad="""\
import torch
from torch import nn

model = nn.Linear(4, 1)
parameters = list(model.parameters())
optimizer = torch.optim.SGD(parameters, lr=0.1)
scale = 1024.0
(model(torch.ones(1, 4)).mean() * scale).backward()
parameters[0].grad.div_(scale)
optimizer.step()
result = model.bias.grad  # 1024, not 1
""",
    good="""\
import torch
from torch import nn

model = nn.Linear(4, 1)
parameters = list(model.parameters())
optimizer = torch.optim.SGD(parameters, lr=0.1)
scale = 1024.0
(model(torch.ones(1, 4)).mean() * scale).backward()
for parameter in parameters:
    parameter.grad.div_(scale)
optimizer.step()
result = model.bias.grad
""",
    check=check,
    needles=(".backward(",),
)
