"""mask-overflow: a fill value that fp16 cannot hold."""

import ast
from collections.abc import Iterator

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.operator_table import CASTS
from firstfault_engine.analysis.precision import Precision
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.model.findings import Offer, Severity
from firstfault_rules.lint.mask_overflow.dtypes import may_be_integer_mask
from firstfault_rules.lint.mask_overflow.fills import FILLS, Fill, find_fills
from firstfault_rules.lint.mask_overflow.fix import finfo_fix
from firstfault_rules.lint.mask_overflow.limits import check_foreign_limits, check_narrowed_limits, check_summed_limits
from firstfault_rules.lint.mask_overflow.passed import find_passed_fills, is_chosen_in_another_file
from firstfault_rules.lint.mask_overflow.values import is_too_large, numbers_of

_BEYOND_BF16 = 3.39e38  # only the limits of fp32 and float64 are


def check(context: Context) -> None:
    def_use = DefUse(context)
    for fill in find_fills(def_use):
        numbers = numbers_of(def_use, fill.stored or fill.value)
        number = next(filter(is_too_large, numbers), None)
        if number is not None and not is_chosen_in_another_file(def_use, fill):
            node = _node_of(fill)
            place = fill.value if fill.value.lineno == node.lineno else node
            _report(context, place, def_use, fill, number, _precision_of(def_use, fill, node))
    for passed in find_passed_fills(def_use):
        precision = context.precision(passed.tensor)
        _report(context, passed.value, passed.helper, passed.fill, passed.number, precision)
    check_foreign_limits(def_use)
    check_summed_limits(def_use)
    check_narrowed_limits(def_use)


def _node_of(fill: Fill) -> ast.expr:
    node = fill.operation.node
    return node.target if isinstance(node, ast.AugAssign) else node


def _report(context: Context, place: ast.expr, owner: DefUse, fill: Fill, number: float, precision: Precision) -> None:
    """Reports a fill of the file of `owner` at a place in this one."""
    if fill.is_on_scores and precision.dtype != "fp16":
        return
    raises = fill.operation.name in FILLS and not fill.stored
    outcome = "this raises" if raises else "it becomes infinite: a row of it softmaxes to NaN"
    bf16_harms = raises and abs(number) > _BEYOND_BF16
    message = f"{'fp16 and bf16' if bf16_harms else 'fp16'} cannot hold {number:.3g}, so {outcome}."
    severity: Severity | None = "hint" if may_be_integer_mask(owner, fill) else None
    context.report(place, message, precision, _fixes(owner, fill, number), severity=severity, bf16_harms=bf16_harms)


def _precision_of(def_use: DefUse, fill: Fill, node: ast.expr) -> Precision:
    """Returns the precision that has to hold the value: the fill's own, or the fp16 that it is cast or added into."""
    context = def_use.context
    own = context.precision(fill.tensor if fill.tensor and fill.operation.in_place else node)
    if own.dtype == "fp16" or fill.operation.name != "mul":
        return own
    for value, use in def_use.consumers(node):
        if use and use.subject and (use.in_place or (use.name in CASTS and value is use.subject)):
            later = context.precision(use.node if isinstance(use.node, ast.Call) else use.subject)
            if later.dtype == "fp16":
                return later
    return own


def _fixes(def_use: DefUse, fill: Fill, number: float) -> Iterator[Offer]:
    yield finfo_fix(def_use, fill, number)


RULE = Rule(
    name="mask-overflow",
    summary="A tensor in fp16 is filled with a value beyond 65,504, such as -1e9.",
    explanation="""\
Flags a constant beyond 65,504 that is written into an fp16 tensor, also when it is named elsewhere, is kept in \
a buffer or is `finfo(torch.float32).min`.

`masked_fill`, `fill_` and `full` raise "value cannot be converted to type c10::Half without overflow". `where`, an \
indexed assignment and `mask * -1e9` make it `-inf`, so a row with every position masked softmaxes to NaN where fp32 \
gave equal weights.

Also flags `finfo(x.dtype).min` where x is wider than the tensor that is filled, as when autocast has lowered a \
product since; bf16 cannot hold fp32's limit either. And the sum of two masks of `finfo.min`, which is `-inf`, \
as is a padding mask of fp32's limit once it is cast to 16 bits.

Not flagged: `-inf` itself, which fp16 has; a tensor that was upcast first.

The fix is `torch.finfo(x.dtype).min`. Where the value could be seen, and not only softmaxed, it is \
`max(-1e9, torch.finfo(x.dtype).min)`, which leaves fp32 as it was.""",
    bad="""\
import torch

logits = torch.tensor([[1.0, 2.0, 3.0]]).half()
illegal = torch.tensor([[False, True, False]])
result = logits.masked_fill(illegal, -1e9).softmax(dim=-1)  # raises
""",
    good="""\
import torch

logits = torch.tensor([[1.0, 2.0, 3.0]]).half()
illegal = torch.tensor([[False, True, False]])
result = logits.masked_fill(illegal, torch.finfo(logits.dtype).min).softmax(dim=-1)
""",
    check=check,
    needs_16_bits=True,
)
