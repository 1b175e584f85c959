"""variance-overflow: a hand-written norm squares its input in fp16."""

import ast
from collections.abc import Iterator

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.module import span_of
from firstfault_engine.analysis.operator_table import CASTS, VIEWS
from firstfault_engine.analysis.precision import SMALL
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.model.findings import Offer, Severity
from firstfault_rules.lint._casts.bf16 import bf16_fix
from firstfault_rules.lint._norms.calls import is_norm
from firstfault_rules.lint._norms.fp32 import fp32_variance_fix, late_cast_fix
from firstfault_rules.lint._norms.statistics import Norm, Square, downcasts_under, find_norms, second_moments

_RESPONSE_NORM = "torch.nn.functional.local_response_norm"


def check(context: Context) -> None:
    def_use = DefUse(context)
    norms = list(find_norms(def_use))
    for norm in norms:
        squares = [square for square in norm.squares if _can_overflow(def_use, square)]
        harm = "what is divided by its root silently becomes zero" if norm.is_divisor else "so is its root"
        if squares:
            cause = (
                "a standard deviation of 256 or more makes this variance Inf"
                if squares[0].operation.name.startswith("var")
                else "one value of 256 or more makes this square Inf"
            )
            precision = context.precision(squares[0].node)
            message, fixes = f"In fp16 this can overflow: {cause}, and {harm}.", _fixes(def_use, norm, squares)
            context.report(squares[0].node, message, precision, fixes, severity=_severity(def_use, squares))
        else:
            _check_casts(def_use, norm, harm)
    _check_moments(def_use, {square.node for norm in norms for square in norm.squares})
    _check_response_norms(context)


def _check_moments(def_use: DefUse, judged: set[ast.expr]) -> None:
    """Reports a second moment whose way to its root cannot be followed, as through a synchronised norm's all-reduce."""
    context = def_use.context
    for square in second_moments(def_use):
        if square.node not in judged and _can_overflow(def_use, square):
            precision = context.precision(square.node)
            message = "In fp16 this can overflow: one value of 256 or more makes this square Inf, and the variance too."
            context.report(square.node, message, precision, [bf16_fix(context, precision)])


def _check_response_norms(context: Context) -> None:
    """torch's own local response norm is written in Python, and squares in the dtype of its input."""
    module = context.module
    calls = [call for call in module.calls("local_response_norm") if context.callee(call) == _RESPONSE_NORM]
    found = [(call, context.precision(call)) for call in calls]
    layers = module.calls("LocalResponseNorm")
    for use in context.uses(layers) if layers else ():
        if use.name == "torch.nn.LocalResponseNorm" and use.made_at.path == module.path:
            found += [(call, use.input) for call in layers if span_of(call) == use.made_at.span]
    for call, precision in found:
        message = "In fp16 this norm squares its input, so one value of 256 or more silently makes its neighbours zero."
        context.report(call, message, precision, [bf16_fix(context, precision)])


def _check_casts(def_use: DefUse, norm: Norm, harm: str) -> None:
    context = def_use.context
    for cast in downcasts_under(def_use, norm.root):
        assert isinstance(cast.node, ast.expr)
        if context.precision(cast.node).dtype == "fp16" and any(_is_unbounded(def_use, each) for each in norm.squares):
            message = f"Cast back to fp16 before its root, a statistic beyond 65,504 is Inf, and {harm}."
            context.report(cast.node, message, context.precision(cast.node), [late_cast_fix(def_use, norm, cast)])


def _severity(def_use: DefUse, squares: list[Square]) -> Severity | None:
    """A hint where the input comes straight from another norm."""
    origins = (origin for square in squares for origin in def_use.origins(square.operand, VIEWS | CASTS))
    return "hint" if all(is_norm(def_use, origin) for origin in origins) else None


def _can_overflow(def_use: DefUse, square: Square) -> bool:
    return _is_unbounded(def_use, square) and def_use.context.precision(square.node).is_at_risk


def _is_unbounded(def_use: DefUse, square: Square) -> bool:
    operand = def_use.context.precision(square.operand)
    return not (operand.learned or operand.is_unit or operand.range.is_within(SMALL))


def _fixes(def_use: DefUse, norm: Norm, squares: list[Square]) -> Iterator[Offer]:
    yield fp32_variance_fix(def_use, norm, squares)
    yield bf16_fix(def_use.context, def_use.context.precision(squares[0].node))


RULE = Rule(
    name="variance-overflow",
    summary="A hand-written RMSNorm, LayerNorm or L2 norm squares its input in fp16.",
    explanation="""\
Flags a square (`x * x`, `** 2`, `pow`, `square`, a dot product with itself) or a `var` in fp16 that is summed and \
goes under a root by which something is divided, or which an eps keeps from zero for that. So is the \
mean of squares that a batch norm takes beside the mean.

256 squared is beyond 65,504, so one such value makes the statistic Inf. Dividing by Inf gives zeros, not NaN: \
nothing raises, and the layer's output is gone. An upcast after the square is too late, and a cast back before \
the root too early. The built-in `layer_norm`, `rms_norm` and `norm` accumulate in fp32 and are not affected. \
`LocalResponseNorm` does not, and is flagged.

Not flagged: an input that the function or every caller upcasts, or that tanh, a clamp or the like keeps small; \
norms of weights; distances and error figures. The output of another norm gets a hint.

The fix upcasts before the square, and casts the normalised tensor back.""",
    bad="""\
import torch


def rms_norm(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


result = rms_norm(torch.tensor([[300.0, 100.0, -200.0]]).half())  # all zeros
""",
    good="""\
import torch


def rms_norm(x, eps=1e-6):
    acc_dtype = torch.promote_types(x.dtype, torch.float32)
    return (x * torch.rsqrt(x.to(acc_dtype).pow(2).mean(-1, keepdim=True) + eps)).type_as(x)


result = rms_norm(torch.tensor([[300.0, 100.0, -200.0]]).half())
""",
    check=check,
    needs_16_bits=True,
    needles=("sqrt", ".5", "pow(", "** (", "**(", "avg_pool", "AvgPool", "esponse"),
)
