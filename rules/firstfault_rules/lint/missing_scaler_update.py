"""missing-scaler-update: a GradScaler steps again and again, and is never updated."""

import ast

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.module import Module, last_name
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.fixes.rewriting.rewrite import Rewrite
from firstfault_engine.fixes.rewriting.unavailable import FixUnavailable, offered_as
from firstfault_engine.model.findings import Fix
from firstfault_rules.lint._training.makers import assignments_to, modules_on_runs, reads_of
from firstfault_rules.lint._training.scaling import is_switched_off, receiver

_MESSAGE = "Nothing calls `{}.update()`, so an enabled GradScaler raises on its second step."


def check(context: Context) -> None:
    module = context.module
    for step in module.calls("step"):
        if not step.args or not isinstance(step.func, ast.Attribute):
            continue
        scaler = step.func.value
        loops = [outer for outer in module.ancestors(step) if isinstance(outer, ast.For | ast.While)]
        made = list(assignments_to(module, scaler)) if loops else []
        is_torch = all((module.qualified(getattr(each, "func", each)) or "").startswith("torch.") for each in made)
        if not made or not is_torch or any(last_name(each) != "GradScaler" for each in made):
            continue
        is_renewed = any(loops[0] in module.ancestors(each) for each in made)
        name = last_name(scaler)
        others = modules_on_runs(context, name)
        if not is_renewed and not any(_may_update(other, name) for other in others) and not is_switched_off(context):
            context.report(step, _MESSAGE.format(receiver(step)), fixes=[_update_fix(context, step)])


def _may_update(module: Module, name: str) -> bool:
    """Whether the scaler is updated in this file, or handed to other code."""
    uses = map(module.parent, reads_of(module, name))
    return any(not isinstance(use, ast.Attribute) or use.attr == "update" for use in uses)


@offered_as("Update the GradScaler after its step")
def _update_fix(context: Context, step: ast.Call) -> Fix:
    module = context.module
    statement = module.statement_of(step)
    if sum(receiver(call) == receiver(step) for call in module.calls("step")) > 1:
        raise FixUnavailable("the scaler has to be updated once, after all of its optimizers have stepped")
    outer = module.parent(statement)
    if not isinstance(statement, ast.Expr) or last_name(step.args[0]) == last_name(getattr(outer, "target", step)):
        raise FixUnavailable("the step is no statement of its own, or is taken for each of several optimizers")
    rewrite = Rewrite(DefUse(context), step)
    rewrite.follow(statement, f"{receiver(step)}.update()")
    return Fix(id="scaler-update", title="Update the GradScaler after its step", safety="unsafe", edits=rewrite.edits())


RULE = Rule(
    name="missing-scaler-update",
    summary="A GradScaler steps in a loop and is never updated.",
    explanation="""\
Flags `scaler.step(optimizer)` in a loop, where nothing calls `scaler.update()`.

`update` adapts the scale and readies the scaler for the next step. Without it the second step raises. A scaler that \
is switched off, as CUDA's is on a machine without a GPU, hides the mistake until the job runs on one.

Not flagged: a scaler that is handed to other code.""",
    bad="""\
import torch
from torch import nn

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu")
for _ in range(2):
    scaler.scale(model(torch.ones(1, 4)).mean()).backward()
    scaler.step(optimizer)
""",
    good="""\
import torch
from torch import nn

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu")
for _ in range(2):
    scaler.scale(model(torch.ones(1, 4)).mean()).backward()
    scaler.step(optimizer)
    scaler.update()
""",
    check=check,
    needles=("GradScaler",),
)
