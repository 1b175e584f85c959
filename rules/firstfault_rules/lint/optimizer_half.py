"""optimizer-half: an optimizer updates fp16 parameters."""

import ast
import re
from collections.abc import Iterator

from firstfault_engine.analysis.module import Module, argument
from firstfault_engine.analysis.precision import ROUNDS_TO_ZERO, Precision
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.model.findings import Offer
from firstfault_rules.lint._casts.autocast import autocast_fix
from firstfault_rules.lint._casts.bf16 import bf16_fix
from firstfault_rules.lint._casts.fp32 import fp32_weights_fix

_LOST_UPDATES = "an update smaller than 1/2048 of its weight is lost"
_ZERO_EPS = "its eps rounds to 0, so a small gradient makes a weight NaN or Inf"
_ZERO_STATE = "the square of a small gradient rounds to 0 in its state, so later steps come out far too large"
_TRAINER_DEFAULT = (
    "the default AdamW rounds the square of a small gradient to 0, so its steps come out far too large, or as NaN "
    "where it is not fused"
)
_DIVIDE_BY_EPS = ("Adam", "AdamW", "NAdam", "RAdam", "Adamax", "RMSprop", "Adagrad")
_TRAINER_HARMS = {
    **dict.fromkeys(("adamw_torch", "rmsprop", "adagrad"), _ZERO_EPS),
    "adamw_torch_fused": _ZERO_STATE,
}
_STEP_BY_THE_RATE = ("Adam", "AdamW", "NAdam", "RAdam", "Adamax")
_HALF_A_BF16_STEP = 2.0**-14  # at 0.02, the usual spread of a transformer's weights
_MOVES_FEW_WEIGHTS = 1e-5  # one in six of them
_MAY_KEEP_COPIES = re.compile(r"(?i)accelerat|deepspeed|fsdp|fully_shard|kahan|stochastic")


def check(context: Context) -> None:
    for use in context.uses([]):
        is_optimizer = use.name.startswith("torch.optim.") or use.name == "transformers.Trainer"
        if not is_optimizer or use.made_at.path != context.module.path or use.weights.is_assumed:
            continue
        if (node := context.module.expression_at(use.made_at.span)) and not _is_ruled_out(context, node, use.weights):
            name = use.name.rpartition(".")[2]
            if use.weights.dtype == "bf16":
                _check_bf16(context, name, node, use.weights)
                continue
            harm = _harm_of_trainer(context) if name == "Trainer" else _harm(context, name, node)
            subject = "This Trainer's optimizer" if name == "Trainer" else name
            message = f"{subject} updates fp16 parameters: {harm}."
            context.report(node, message, use.weights, _fixes(context, use.weights, name == "Trainer"))


def _is_ruled_out(context: Context, optimizer: ast.expr, weights: Precision) -> bool:
    """Whether the cast and the optimizer are under different values of one setting, such as `opt.optim`."""
    place = weights.origin.place if weights.origin and weights.origin.place.path.suffix == ".py" else None
    there = context.module_at(place.path) if place else None
    cast = there.expression_at(place.span) if there and place else None
    needed = _settings_over(there, cast) if there and cast else {}
    return any(needed.get(name, value) != value for name, value in _settings_over(context.module, optimizer).items())


def _settings_over(module: Module, node: ast.expr) -> dict[str, str]:
    """Returns the texts that the branches around a node demand of settings, by their last names."""
    around = set(module.ancestors(node))
    found = {}
    for branch in (outer for outer in around if isinstance(outer, ast.If) and not around.isdisjoint(outer.body)):
        test = branch.test
        for part in test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]:
            match part:
                case ast.Compare(ast.Attribute(attr=name), [ast.Eq()], [ast.Constant(value=str(value))]):
                    found[name] = value
    return found


def _check_bf16(context: Context, name: str, call: ast.expr, weights: Precision) -> None:
    """Adam's step is about its learning rate, whatever the gradient, so the rate alone tells which weights it moves."""
    rate = argument(call, 1, "lr") if isinstance(call, ast.Call) and name in _STEP_BY_THE_RATE else None
    rates = [value for value in (context.constants(rate) if rate else ()) if isinstance(value, float)]
    if not rates or not 0 < max(rates) < _HALF_A_BF16_STEP or not weights.bf16 or weights.bf16.kind == "setting":
        return
    is_sure = max(rates) <= _MOVES_FEW_WEIGHTS and not _MAY_KEEP_COPIES.search(context.module.text)
    message = (
        f"{name} updates bf16 parameters, where a step of {max(rates):g} can be rounded away in any weight above "
        f"{512 * max(rates):.1g}. Keep the parameters in fp32, under bf16 autocast."
    )
    context.report(call, message, weights, severity="warning" if is_sure else "hint", bf16_harms=True)


def _harm(context: Context, name: str, call: ast.expr) -> str:
    """Returns the words for the harm. A fused kernel adds the eps in fp32, so only what it stores is rounded."""
    given = {keyword.arg: keyword.value for keyword in getattr(call, "keywords", ())}
    if name not in _DIVIDE_BY_EPS or not _is_eps_zero(context, given.get("eps")):
        return _LOST_UPDATES
    return _ZERO_STATE if "fused" in given and context.constants(given["fused"]) != (False,) else _ZERO_EPS


def _harm_of_trainer(context: Context) -> str:
    given = {keyword.arg: keyword.value for keyword in context.module.nodes(ast.keyword)}
    if "optimizers" in given or not _is_eps_zero(context, given.get("adam_epsilon")):
        return _LOST_UPDATES
    if "optim" not in given:
        return _TRAINER_DEFAULT
    harms = {_TRAINER_HARMS.get(str(name), _LOST_UPDATES) for name in context.constants(given["optim"])}
    return harms.pop() if len(harms) == 1 else _LOST_UPDATES


def _is_eps_zero(context: Context, eps: ast.expr | None) -> bool:
    values = context.constants(eps) if eps else (1e-8,)
    return bool(values) and all(isinstance(value, float) and value <= ROUNDS_TO_ZERO for value in values)


def _fixes(context: Context, precision: Precision, is_trainer: bool) -> Iterator[Offer]:
    yield fp32_weights_fix(context, precision) if is_trainer else autocast_fix(context, precision)
    yield bf16_fix(context, precision)


RULE = Rule(
    name="optimizer-half",
    summary="An optimizer updates fp16 parameters, or bf16 ones by steps that are too small.",
    explanation="""\
Flags an optimizer of `torch.optim`, or a Trainer of transformers, that steps on parameters that were cast to fp16 or \
loaded in it, as `clip.load` does. The project's own optimizer counts if its file never speaks of dtypes.

The optimizer keeps its state in the parameters' dtype. In fp16 the square of a small gradient and Adam's \
`eps=1e-8` both round to 0, so the first step divides by zero. A fused Adam, which a Trainer takes from torch 2.8 on, \
stays finite at first, but its steps come out far too large. With any optimizer, an update smaller than 1/2048 of \
its weight is rounded away. A GradScaler does not help: it refuses fp16 gradients.

In bf16 an update smaller than 1/512 of its weight is rounded away. Adam on bf16 parameters gets a warning if its \
learning rate is seen to be 1e-5 or less, which moves about one in six weights of the usual size (0.02), and a \
hint below 6e-5.

Not flagged: DeepSpeed, FSDP and apex, which keep fp32 copies; peft's adapters; a model that is only partly halved.

The fix keeps the parameters in fp32 and trains under `torch.autocast` with a GradScaler, which a Trainer \
does itself with `fp16=True`. bf16 ends the NaN, but rounds away more of the small updates.

A loaded model gets `.float()` or `torch.float32`, since transformers 5 otherwise keeps the dtype of the checkpoint. \
A `BCELoss`, which CUDA's autocast refuses, stays outside the block. A `state_dict` that was saved in fp16 still is.""",
    bad="""\
import torch
from torch import nn

model = nn.Linear(4, 1).half()
optimizer = torch.optim.Adam(model.parameters())
x = torch.tensor([[1.0, 0.0, 0.0, 0.0]]).half()
loss = model(x).mean()
loss.backward()
optimizer.step()
result = model.weight  # NaN
""",
    good="""\
import torch
from torch import nn

model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
scaler = torch.amp.GradScaler(next(model.parameters()).device.type)
x = torch.tensor([[1.0, 0.0, 0.0, 0.0]])
with torch.autocast(x.device.type, dtype=torch.float16):
    loss = model(x).mean()
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()
result = model.weight
""",
    check=check,
    needs_16_bits=True,
    flags_set_up=True,
)
