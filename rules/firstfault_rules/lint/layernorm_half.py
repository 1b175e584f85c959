"""layernorm-half: a value that was cast to fp16 reaches a LayerNorm."""

import ast
import re
from collections.abc import Iterator

from firstfault_engine.analysis.precision import LayerUse, Place, Precision
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.model.findings import Offer, Severity
from firstfault_rules.lint._casts.autocast import autocast_fix
from firstfault_rules.lint._casts.bf16 import bf16_fix

_NORMS = ("torch.nn.LayerNorm", "torch.nn.functional.layer_norm")
_SIGNALS = re.compile(r"(?i)(?<![a-z])(?:images?|imgs?|pixels?|patches|videos?|audio|wav|waveforms?|mels?)(?![a-z])")
_LOADS = re.compile(
    r"(?i)\b(?!\w*(?:tokenizer|processor|config|optim|sched|scaler))\w+\)?\.(?:load_state_dict|from_pretrained)\("
    r"|load_checkpoint\("
)
_AFTER_CAST = "The cast to fp16 can overflow: a value beyond 65,504 becomes Inf, which this LayerNorm turns into NaN."
_AFTER_LAYER = "In fp16 the layer before this LayerNorm can overflow past 65,504, and the norm turns an Inf into NaN."


def check(context: Context) -> None:
    made = context.module.calls("LayerNorm", "layer_norm") if "LayerNorm" in context.module.text else []
    uses = [use for use in context.uses(made[:1]) if use.name in _NORMS]
    direct = [use for use in uses if use.input.cast and use.input.cast.kind != "assumed"]
    for use in direct:
        if node := _node(context, use):
            precision = use.input._replace(dtype="fp16", origin=use.input.cast)
            fixes = _fixes(context, precision, autocast_cures=True)
            is_small = _takes_a_signal(node) or _casts_an_activation(context, precision)
            context.report(node, _AFTER_CAST, precision, fixes, severity="hint" if is_small else None)

    warned = {_place(use) for use in direct}
    by_model: dict[Place, list[LayerUse]] = {}
    for use in uses:
        if use.model and _is_in_halved_model(use) and _place(use) not in warned:
            by_model.setdefault(use.model, []).append(use)
    for model, (first, *rest) in by_model.items():
        if node := _node(context, first):
            others = len({_place(use) for use in rest} - {_place(first)})
            message = _AFTER_LAYER + (f" So it is with {others} more in this model." if others else "")
            is_hint = first.input.is_assumed or _runs_a_checkpoint(context, first.input)
            severity: Severity | None = "hint" if is_hint else None
            # Autocast still casts what goes into a layer, so a cast input must meet a norm first.
            is_normed = any(use.model == model for use in direct) or not _has_cast_input(context, first.input)
            fixes = _fixes(context, first.input, autocast_cures=is_normed)
            context.report(node, message, first.input, fixes, severity=severity)


def _takes_a_signal(norm: ast.expr) -> bool:
    """Whether its input is named as pixels or sound, which come in small units."""
    return isinstance(norm, ast.Call) and any(_SIGNALS.search(ast.unparse(arg)) for arg in norm.args[:1])


def _runs_a_checkpoint(context: Context, precision: Precision) -> bool:
    """Whether trained weights are loaded and are not trained on in fp16. They decide how large the values get."""
    if not context.runs_hold(_LOADS, "load_state_dict(", "from_pretrained(", "load_checkpoint("):
        return False
    return precision.origin is None or not context.is_trained_in(precision.origin)


def _casts_an_activation(context: Context, precision: Precision) -> bool:
    """Whether a trained model makes the cast in its own forward pass, where a script would cast data."""
    place = precision.origin and precision.origin.place
    module = context.module_at(place.path) if place and place.path.suffix == ".py" else None
    cast = module.expression_at(place.span) if module and place else None
    function = module.function_of(cast) if module and cast else None
    return function is not None and "forward" in function.name and _runs_a_checkpoint(context, precision)


def _has_cast_input(context: Context, precision: Precision) -> bool:
    extent = context.extent(precision.origin) if precision.origin and not precision.is_assumed else None
    return extent is not None and any(source.kind == "tensor" for source in extent.sources)


def _is_in_halved_model(use: LayerUse) -> bool:
    origin = use.input.origin
    is_halved = origin is not None and (
        origin.kind != "tensor" or (use.weights.learned and use.weights.dtype == "fp16")
    )
    return is_halved and use.input.autocast is None


def _place(use: LayerUse) -> Place:
    return use.called_at or use.made_at


def _node(context: Context, use: LayerUse) -> ast.expr | None:
    place = _place(use)
    return context.module.expression_at(place.span) if place.path == context.module.path else None


def _fixes(context: Context, precision: Precision, autocast_cures: bool) -> Iterator[Offer]:
    if autocast_cures and not precision.product:  # autocast would still run that layer in fp16
        yield autocast_fix(context, precision)
    yield bf16_fix(context, precision)


RULE = Rule(
    name="layernorm-half",
    summary="A value that was cast to fp16 reaches a LayerNorm.",
    explanation="""\
Flags each LayerNorm that a value cast to fp16 reaches with no layer between; pixels and sound, which are \
small, get a hint. The other LayerNorms of a halved model \
share one warning, at the first of them; that is a hint under `--assume-fp16`, and where trained weights are \
loaded only for inference, since they decide how large the values get. So is a cast between the layers of such a model.

The norm is where the NaN appears, not where the fault is. It accumulates in fp32 and is right for any finite input. \
But the cast, or the layer before it, makes Inf of a value beyond 65,504, and one Inf makes NaN of the whole row. \
Upcasting just before the norm does not help: the value is already lost.

The fix keeps the model and its inputs in fp32 and runs under `torch.autocast`, so that the norm gets its input \
unharmed. Where a linear layer feeds the norm or takes the cast input, autocast would run that layer in fp16 too, \
and only bf16 is offered.

Both fixes change dtypes, so each use of the values is checked first. Where a buffer, a comparison or a saved file \
needs the old dtype, the fix adds a cast. Where no cast will do, as with an assertion on the dtype, it is withheld.""",
    bad="""\
import torch
from torch import nn

norm = nn.LayerNorm(4).half()
x = torch.tensor([[1.0, 2.0, 3.0, 70000.0]]).half()
result = norm(x)  # NaN
""",
    good="""\
import torch
from torch import nn

norm = nn.LayerNorm(4)
x = torch.tensor([[1.0, 2.0, 3.0, 70000.0]])
with torch.autocast(x.device.type, dtype=torch.float16):
    result = norm(x)
""",
    check=check,
    needs_16_bits=True,
)
