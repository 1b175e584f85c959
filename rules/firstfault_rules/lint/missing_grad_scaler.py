"""missing-grad-scaler: a loss computed under fp16 autocast is backpropagated without a loss scale."""

import ast
import re
from collections.abc import Iterator

from firstfault_engine.analysis.module import argument
from firstfault_engine.analysis.operator_table import SAVERS
from firstfault_engine.analysis.precision import Origin, Precision
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.fixes.rewriting.unavailable import offered_as
from firstfault_engine.model.findings import Fix, Offer
from firstfault_rules.lint._casts.bf16 import bf16_fix
from firstfault_rules.lint._casts.changes import Changes, Spot
from firstfault_rules.lint._casts.checking import checked
from firstfault_rules.lint._casts.scaler import add_scaler

_MESSAGE = "This loss comes from fp16 autocast and is not scaled, so small gradients round to zero without an error."
_SCALES_THE_LOSS = re.compile(r"(?i)scaler|loss_scale|scale_loss|scaled_loss")
_CLOCKS = ("time", "perf_counter", "monotonic", "default_timer", "timeit", "Timer", "elapsed_time", "profile")
_MADE_UP = ("randn", "rand", "randint", "ones", "zeros", "empty")


def check(context: Context) -> None:
    module = context.module
    if not module.calls("step"):  # gradients for something else than training
        return
    for call in module.calls("backward"):
        if not isinstance(call.func, ast.Attribute) or call.args:
            continue
        # Where a scaler is at hand, this is the branch for when it is not needed.
        function = module.function_of(call)
        names = (getattr(node, "id", "") or getattr(node, "attr", "") for node in ast.walk(function or module.tree))
        uses_scaler = any(map(_SCALES_THE_LOSS.search, names)) and _may_use_it(context, call)
        if not uses_scaler and (autocast := context.precision(call.func.value).unscaled):
            precision = Precision("fp16", autocast, autocast)
            fixes = _fixes(context, call, autocast, precision)
            context.report(call, _MESSAGE, precision, fixes, severity="hint" if _is_only_timed(context, call) else None)


def _is_only_timed(context: Context, backward: ast.Call) -> bool:
    """Whether this is a benchmark: the file reads a clock, makes up its data, and keeps neither loss nor weights."""
    module = context.module
    if module.path.stem.startswith("bench") and not module.calls(*SAVERS):
        return True
    if not module.calls(*_CLOCKS) or not module.calls(*_MADE_UP) or module.calls(*SAVERS, "state_dict", "eval"):
        return False
    loss = backward.func.value if isinstance(backward.func, ast.Attribute) else None
    names = (node for node in ast.walk(module.function_of(backward) or module.tree) if isinstance(node, ast.Name))
    reads = [name for name in names if isinstance(name.ctx, ast.Load) and name.id == getattr(loss, "id", None)]
    return len(reads) <= 1


def _may_use_it(context: Context, call: ast.Call) -> bool:
    """Whether the scaler may be in use.

    A scaler that is made here and never asked to scale anything has been forgotten.
    """
    module = context.module
    scope = module.function_of(call) or module.tree
    is_made_here = any((module.function_of(made) or module.tree) is scope for made in module.calls("GradScaler"))
    return not is_made_here or any(call.args for call in module.calls("scale"))


def _fixes(context: Context, call: ast.Call, autocast: Origin, precision: Precision) -> Iterator[Offer]:
    yield _scaler_fix(context, call, autocast)
    yield bf16_fix(context, precision)


@offered_as("Scale the loss with a GradScaler")
def _scaler_fix(context: Context, backward: ast.Call, autocast: Origin) -> Fix:
    changes = Changes(context)
    where, node = changes.spot(autocast.place)
    flag, devices = None, {"cuda"}
    if isinstance(node, ast.Call):
        flag = argument(node, None, "enabled")
        if ".cuda." not in (where.module.qualified(node.func) or ""):
            given = argument(node, 0, "device_type")
            devices = {str(given.value)} if isinstance(given, ast.Constant) else set()
    add_scaler(changes, Spot(context, backward), Spot(where, flag) if flag else None, next(iter(devices), None))
    edits, remark = checked(context, changes.edits())
    return Fix(id="grad-scaler", title=f"Scale the loss with a GradScaler{remark}", safety="unsafe", edits=edits)


RULE = Rule(
    name="missing-grad-scaler",
    summary="Training under fp16 autocast has no GradScaler.",
    explanation="""\
Flags `loss.backward()` where the loss was computed under fp16 autocast and nothing scales it.

The backward pass runs in the dtypes of the forward pass, and fp16 holds nothing below 6e-8. Smaller gradients become \
zero, so layers learn slowly or not at all, with no error. A GradScaler multiplies the loss by a large factor and \
divides the gradients by it again before the step.

Not flagged: bf16; Trainer, accelerate, Lightning and DeepSpeed, which scale the loss themselves; the unscaled branch \
of a loop that has a scaler; a loss that is scaled by hand. A loop that is only timed, on made-up data, gets a hint.

The fix makes a GradScaler beside the optimizer, and unscales before any clipping. Before torch 2.3 it \
writes `torch.cuda.amp.GradScaler`. It is withheld where the parameters are in 16 bits, which a GradScaler refuses, \
and adds `.float()` to a model that would take the dtype of its checkpoint.""",
    bad="""\
import torch
from torch import nn

model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
with torch.autocast("cpu", dtype=torch.float16):
    loss = model(torch.ones(1, 4)).float().mean() / 1e8
loss.backward()
optimizer.step()
result = model.weight.grad  # zeros
""",
    good="""\
import torch
from torch import nn

model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
scaler = torch.amp.GradScaler("cpu")
with torch.autocast("cpu", dtype=torch.float16):
    loss = model(torch.ones(1, 4)).float().mean() / 1e8
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()
result = model.weight.grad
""",
    check=check,
    needs_16_bits=True,
    needles=(".backward(",),
)
