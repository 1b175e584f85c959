"""unclamped-temperature: similarities times the exponential of a parameter that nothing bounds."""

import ast

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import modules_on_the_way
from firstfault_engine.analysis.def_use.kinds import kind_of
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.def_use.products import product_at
from firstfault_engine.analysis.module import Module
from firstfault_engine.analysis.operator_table import CASTS, VIEWS
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.fixes.rewriting.rewrite import Rewrite
from firstfault_engine.fixes.rewriting.unavailable import offered_as
from firstfault_engine.model.findings import Fix, Severity

_LOG_OF_100 = 4.6052  # the ceiling that CLIP trains with
_CLAMPS = ("clamp", "clamp_", "clamp_max", "clamp_max_", "clip", "clip_")


def check(context: Context) -> None:
    def_use = DefUse(context)
    for call in context.module.calls("exp"):
        operation = def_use.operation(call)
        parameter = operation.subject if operation and operation.name == "exp" else None
        if not isinstance(parameter, ast.Attribute) or not _is_learned_scale(def_use, parameter):
            continue
        logits = _scaled_similarities(def_use, call)
        if logits is None:
            continue
        precision = context.precision(logits)
        modules = modules_on_the_way(context, precision)  # training loops often clamp it after each step
        if not any(_clamps(module, parameter.attr) for module in modules):
            message = (
                f"Nothing bounds the learned `{parameter.attr}`. Once it passes 11.09, its exponential is Inf in fp16."
            )
            # It grows only in training.
            is_trained = any(module.calls("backward") or "def training_step" in module.text for module in modules)
            severity: Severity | None = None if is_trained else "hint"
            context.report(call, message, precision, [_clamp_fix(def_use, parameter)], severity=severity)


def _is_learned_scale(def_use: DefUse, attribute: ast.Attribute) -> bool:
    built = def_use.sources(attribute)
    is_learned = all(
        found.name == "Parameter" and literal(found.argument(1, "requires_grad")) is not False for found in built
    )
    return bool(built) and is_learned and kind_of(def_use, attribute) == "uniform"


def _scaled_similarities(def_use: DefUse, scale: ast.expr) -> ast.expr | None:
    """The matrix product that this scale multiplies, before or after it is taken."""
    for use, scaling in def_use.consumers(scale):
        if scaling and scaling.name == "mul":
            others = (
                source for arg in scaling.args if arg is not use for source in def_use.sources(arg, VIEWS | CASTS)
            )
            followers = (found for _, found in def_use.consumers(scaling.node) if found)
            if any(product_at(def_use, found.node) for found in (*others, *followers)):
                return scaling.node if isinstance(scaling.node, ast.expr) else scaling.node.target
    return None


def _clamps(module: Module, name: str) -> bool:
    return any(f".{name}" in module.source(call) for call in module.calls(*_CLAMPS))


@offered_as("Clamp the scale")
def _clamp_fix(def_use: DefUse, parameter: ast.expr) -> Fix:
    rewrite = Rewrite(def_use, parameter)
    rewrite.append(parameter, f".clamp(max={_LOG_OF_100})")
    title = "Clamp the scale at 100 (this changes a model that has learned a larger one)"
    return Fix(id="clamp-temperature", title=title, safety="unsafe", edits=rewrite.edits())


RULE = Rule(
    name="unclamped-temperature",
    summary="A learned temperature scales similarities in fp16, and nothing bounds it.",
    explanation="""\
Flags `self.logit_scale.exp()`, for any parameter of that kind, where it multiplies a matrix product in fp16 and no \
clamp of that parameter is found in the file or in those that call it.

A contrastive loss keeps rewarding a sharper softmax, so the parameter keeps growing. Past 11.09 its exponential is \
beyond 65,504, and the loss is NaN even though the features are normalised. Where no training loop is in sight this \
is a hint.

The fix clamps the scale at 100. It is unsafe: a model that has learned a larger scale changes.""",
    bad="""\
import torch
import torch.nn.functional as F


class Matcher(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.logit_scale = torch.nn.Parameter(torch.tensor(11.5))  # as after long training

    def forward(self, features):
        features = F.normalize(features, dim=-1)
        logits = self.logit_scale.exp() * (features @ features.T)
        return F.cross_entropy(logits, torch.arange(len(logits)))


result = Matcher().half()(torch.tensor([[1.0, 2.0], [2.0, -0.5]]).half())  # NaN
result.backward()
""",
    good="""\
import torch
import torch.nn.functional as F


class Matcher(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.logit_scale = torch.nn.Parameter(torch.tensor(11.5))  # as after long training

    def forward(self, features):
        features = F.normalize(features, dim=-1)
        logits = self.logit_scale.clamp(max=4.6052).exp() * (features @ features.T)
        return F.cross_entropy(logits, torch.arange(len(logits)))


result = Matcher().half()(torch.tensor([[1.0, 2.0], [2.0, -0.5]]).half())
result.backward()
""",
    check=check,
    needs_16_bits=True,
    needles=("exp(",),
)
