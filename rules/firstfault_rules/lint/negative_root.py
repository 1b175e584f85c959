"""negative-root: the root of a difference that rounding takes below zero."""

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_rules.lint._stability.squares import is_cancelling
from firstfault_rules.lint._stability.steps import roots

_MESSAGE = (
    "This root can be NaN: where the terms under it nearly cancel, as for two equal points or a constant row, "
    "rounding can take their difference below 0. Clamp it at a small eps, or use `torch.cdist` or `std`."
)


def check(context: Context) -> None:
    for root in roots(DefUse(context)):
        if is_cancelling(root, root.args[0]) and not context.is_test and root.evaluations():
            context.report(root.node, _MESSAGE)


RULE = Rule(
    name="negative-root",
    summary="The root of an expanded squared distance or variance is NaN where rounding makes that negative.",
    explanation="""\
Flags the square root of `a² + b² - 2ab`, of `2 - 2cos` and of `E[x²] - E[x]²`, in any dtype, with or without \
gradients.

All are 0 on paper for equal points or constant data. Their terms are rounded one by one, so the difference comes \
out on either side of 0. The distances of a batch to itself meet this on the diagonal.

Not flagged: a clamp, `relu`, `abs` or an added eps before the root.

There is no fix, since the right floor depends on the data: 0 cures the value, but leaves an infinite gradient.""",
    bad="""\
import torch

torch.manual_seed(0)
points = torch.randn(64, 16)
lengths = points.pow(2).sum(dim=1)
result = (lengths[:, None] + lengths[None] - 2 * points @ points.T).sqrt()  # NaN on the diagonal
""",
    good="""\
import torch

torch.manual_seed(0)
points = torch.randn(64, 16)
result = torch.cdist(points, points)
""",
    check=check,
    needles=("sqrt", ".5"),
)
