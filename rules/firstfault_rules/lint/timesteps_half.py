"""timesteps-half: a diffusion model's timesteps or noise schedule are rounded to 16 bits."""

import ast
import re
from functools import partial

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.flow.stubs.meanings import meaning_of
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.precision import NARROW, Evaluation
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_rules.lint._rounding.angles import rounded_angles
from firstfault_rules.lint._rounding.formats import LAST_EXACT, coarsest, format_of, held_in
from firstfault_rules.lint._rounding.spelling import names_given, names_of, near, steps_to

_TIMESTEP = re.compile(r"time_?step")
_SHORT_NAME = re.compile(r"\b(?:t|ts|t_\w+) = ")
_SCHEDULE = re.compile(r"alphas?_(?:cumprod|bar|prod)")
_EMBEDS = re.compile(r"(?i)emb|proj|mlp|encod")
_MAKERS = ("cast", "tensor", "as_tensor", "full", "arange", "linspace")
_STEPS = 1000


def check(context: Context) -> None:
    def_use = DefUse(context)
    is_named, is_short = near(context.module, _TIMESTEP), near(context.module, _SHORT_NAME)
    for each in context.operations(*_MAKERS, where=lambda node: is_named(node) or is_short(node)):
        precision = coarsest(each.result)
        if precision and precision.dtype != "fp16" and _rounds_timesteps(def_use, each):
            message = (
                f"These timesteps {held_in(precision)}, which rounds those past 256 to multiples of 2, and those past "
                "512 to multiples of 4: 937 becomes 936."
            )
            context.report(each.node, message, precision)
    for angles in rounded_angles(def_use, "timesteps"):
        off = 512 / LAST_EXACT[format_of(angles.precision)]
        message = (
            f"These timesteps or their angles {held_in(angles.precision)}, so near timestep {_STEPS:,} the embedding "
            f"can be off by {off:g} radians."
        )
        context.report(angles.node, message, angles.precision)
    for each in context.operations("sub", where=partial(_takes_schedule_from_one, def_use)):
        _check_schedule(def_use, each)


def _rounds_timesteps(def_use: DefUse, operation: Evaluation) -> bool:
    facts, node = operation.result.facts, operation.node
    if facts.rounded is None or def_use.context.node_at(facts.rounded.place) is not node:
        return False
    if facts.meaning not in (None, "timesteps", "positions") or (facts.meaning and facts.is_scaled):
        return False
    if operation.result.number is not None or (facts.range.is_sample and facts.range.size <= LAST_EXACT["bf16"]):
        return False
    steps = list(steps_to(def_use, node))
    if any(_EMBEDS.search(last_name(step)) for step in steps):
        return False
    if facts.made_by in ("mask", "zeros", "ones", "linear", "cat", "sin", "cos") and facts.meaning is None:
        return False
    names = [
        *names_of(def_use, node),
        *(name for use in (node, *def_use.uses(node)) for name in names_given(def_use, use)),
    ]
    return any(meaning_of(name) == "timesteps" for name in names)


def _takes_schedule_from_one(def_use: DefUse, node: ast.expr) -> bool:
    if not isinstance(node, ast.BinOp) or literal(node.left) != 1:
        return False
    return any(map(_SCHEDULE.search, names_of(def_use, node.right)))


def _check_schedule(def_use: DefUse, difference: Evaluation) -> None:
    """Reports `1 - a`, where `a` is a cumulative product of alphas that has been in bf16."""
    context, alphas = def_use.context, difference.operands[1]
    rounding = alphas.facts.rounded
    precision = coarsest(rounding.precision if rounding and alphas.dtype not in NARROW else alphas)
    if precision and precision.dtype == "bf16":
        cast = context.node_at(rounding.place) if rounding else None
        is_own = cast and context.module.function_of(cast) is context.module.function_of(difference.node)
        message = (
            "This noise schedule is in bf16, which rounds every value above 0.998 to 1, so the noise level that is "
            "taken from it is 0 at the first timesteps and far off at the next."
        )
        context.report(cast if cast and is_own else difference.node, message, precision)


RULE = Rule(
    name="timesteps-half",
    summary="A diffusion model's timesteps or noise schedule are rounded to 16 bits.",
    explanation="""\
Flags timesteps that are cast to bf16 or made in it, timesteps that meet the frequencies of their embedding in fp16 \
or bf16, and `1 - alphas_cumprod` of a schedule that has been in bf16. Timesteps and schedules are known by their \
names.

bf16 has 8 bits, so of 1,000 timesteps it tells only half apart, and the model is told another noise level than its \
input has. fp16 holds them all, but not their products with the frequencies. A schedule starts near 0.999, which \
bf16 rounds to 1.

Not flagged: a cast of the finished embedding, and timesteps that are only cast to fp16.

Keep the timesteps and the schedule in fp32, and cast the embedding or the noised sample. There is no fix, since \
the layers that follow may need the dtype that the cast gave. A model that was trained on rounded timesteps may do \
best with them: silence the finding there.""",
    bad="""\
import torch

sigmas = torch.tensor([0.936, 0.937])
timesteps = (sigmas * 1000).to(torch.bfloat16)
result = (timesteps.float()[:, None] * torch.tensor([1.0, 0.1])).sin()  # both rows are the same
""",
    good="""\
import torch

sigmas = torch.tensor([0.936, 0.937])
timesteps = sigmas * 1000
result = (timesteps[:, None] * torch.tensor([1.0, 0.1])).sin().to(torch.bfloat16)
""",
    check=check,
    needs_16_bits=True,
    needles=(
        "timestep",
        "Timestep",
        "time_step",
        "_cumprod",
        "alpha_bar",
        "alphas_bar",
        "alpha_prod",
        "time_emb",
        "SinusoidalPosEmb",
    ),
    bf16_harms=True,
)
