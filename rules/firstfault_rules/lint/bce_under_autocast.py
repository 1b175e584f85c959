"""bce-under-autocast: a loss that CUDA's autocast refuses."""

from firstfault_engine.analysis.precision import precision_by
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.model.findings import Severity

_MESSAGE = (
    "On CUDA this raises under autocast, even for fp32 inputs. Pass the logits to `binary_cross_entropy_with_logits`, "
    "or compute it in fp32 with autocast off."
)


def check(context: Context) -> None:
    ways = context.operations("binary_cross_entropy")
    refused = [(way.node, way.refused_by) for way in ways if way.refused_by]
    for node, origin in sorted(refused, key=lambda each: each[1].kind == "assumed"):
        # A loss that is only supposed to run under autocast may well be computed after the block.
        severity: Severity | None = "hint" if origin.kind == "assumed" else None
        context.report(node, _MESSAGE, precision_by("bf16" if origin.is_bf16 else "fp16", origin), severity=severity)
    if "autocast" not in context.module.text and "force_fp32" not in context.module.text and not context.is_test:
        for way in ways:
            if way.operands[0].dtype == "unknown" and context.module.class_of(way.node):
                context.report(way.node, _MESSAGE, way.operands[0])


RULE = Rule(
    name="bce-under-autocast",
    summary="`binary_cross_entropy` or `BCELoss` runs under CUDA's autocast, which refuses it.",
    explanation="""\
Flags `F.binary_cross_entropy` and `nn.BCELoss` where fp16 or bf16 autocast can be on.

The loss's gradient can exceed the range of fp16, so CUDA's autocast raises "unsafe to autocast" at the first call, \
whatever the dtype of the inputs.

In a class whose precision is unknown it gets a hint. Not flagged: the CPU's autocast, which runs it in fp32; a \
block that switches autocast off.

Drop the last sigmoid and use `binary_cross_entropy_with_logits` or `BCEWithLogitsLoss`. There is no fix, since other \
code may read the probabilities.""",
    bad="""\
import torch
import torch.nn.functional as F

logits, targets = torch.zeros(4, device="cuda"), torch.ones(4, device="cuda")
with torch.autocast("cuda"):
    result = F.binary_cross_entropy(logits.sigmoid(), targets)  # raises
""",
    good="""\
import torch
import torch.nn.functional as F

logits, targets = torch.zeros(4, device="cuda"), torch.ones(4, device="cuda")
with torch.autocast("cuda"):
    result = F.binary_cross_entropy_with_logits(logits, targets)
""",
    check=check,
    needs_16_bits=True,
    needles=("binary_cross_entropy(", "BCELoss"),
    bf16_harms=True,
)
