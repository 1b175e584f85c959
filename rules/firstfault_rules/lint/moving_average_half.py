"""moving-average-half: a moving average is kept in 16 bits, where its small updates round away."""

import ast
import re
from collections.abc import Iterator

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.module import last_name, span_of
from firstfault_engine.analysis.precision import Place, Precision
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_rules.lint._rounding.averages import Update, library_averages, rate_of, updates
from firstfault_rules.lint._rounding.formats import coarsest, format_of
from firstfault_rules.lint._rounding.spelling import scope_name

_ROUNDING = {"fp16": 2**-11, "bf16": 2**-8}  # a change below this share of a value can be lost
_HARMFUL_GAP = 0.1  # between the average and the value that it follows, as a share of that
_OF_WEIGHTS = re.compile(r"param|state_dict|weight|\.data\b|lerp|_\(")
_AVERAGE = re.compile(
    r"(?i:(?<![a-z])ema|shadow|teacher|momentum_(?:update|enc)|moving_av|polyak|target_(?:net|param)|swa_)|E(?:MA|ma)"
)


def check(context: Context) -> None:
    for update, message, precision in _stalls(context):
        if not (cast := _own_cast(context, update, precision)):
            context.report(update.node, message, precision)
        elif not _call_that_chooses(context, precision):
            line = context.module.position(context.module.start(update.node)).line
            context.report(cast, f"{message} It is updated on line {line}.", precision)
    names = {last_name(call) for call in context.module.nodes(ast.Call) if _makes_average_in_dtype(call)}
    for there in filter(None, map(context.at, context.files_on_runs if names else ())):
        for update, message, precision in (
            _stalls(there) if any(f"class {n}" in there.module.text for n in names) else ()
        ):
            place = _call_that_chooses(there, precision) if _own_cast(there, update, precision) else None
            if place and (call := context.node_at(place)):
                related = [context.related(Place(there.module.path, span_of(update.node)), "it is updated here")]
                context.report(call, message, precision, related=related)


def _stalls(context: Context) -> Iterator[tuple[Update, str, Precision]]:
    """Yields the updates that can round away, each with its message and the precision of its average."""
    def_use = DefUse(context)
    for update in (*updates(def_use), *library_averages(def_use)):
        rate = rate_of(def_use, update.weight) if update.weight else 0
        precision = None if rate is None else coarsest(context.precision(update.average))
        if rate is None or precision is None:
            continue
        name = format_of(precision)
        is_named = _AVERAGE.search(f"{scope_name(context.module, update.node)} {context.module.source(update.node)}")
        is_library = isinstance(update.node, ast.Call) and update.weight is None
        if is_library and precision.dtype == "unknown":
            continue
        is_local = isinstance(update.node, ast.Assign) and isinstance(update.node.targets[0], ast.Name)
        is_local |= isinstance(context.module.parent(update.node), ast.Lambda)
        is_evident = rate and precision.dtype != "unknown" and not is_local
        if rate * _HARMFUL_GAP > _ROUNDING[name] or not (is_named or is_evident or is_library):
            continue
        around = context.module.function_of(update.node) or update.node
        if precision.dtype == "unknown" and not _OF_WEIGHTS.search(context.module.source(around)):
            continue  # it may as well be a number, such as a smoothed loss
        shown = rate or 0.001
        gap = _ROUNDING[name] / shown
        message = (
            f"This moving average {'may be' if precision.dtype == 'unknown' else 'is'} kept in {name}, where small "
            f"updates round away: at a decay of {1 - shown:g} it can stop "
            + (f"{gap:.0%} short of what it follows." if gap < 1 else "moving altogether.")
        )
        yield update, message, precision


def _makes_average_in_dtype(call: ast.Call) -> bool:
    name = last_name(call) if any(keyword.arg == "dtype" for keyword in call.keywords) else ""
    return name[:1].isupper() and _AVERAGE.search(name) is not None


def _call_that_chooses(context: Context, precision: Precision) -> Place | None:
    """Returns the call that gives an average's class the dtype to cast to, which is then the line to change."""
    place = precision.origin.calls[-1] if precision.origin and precision.origin.calls else None
    module = context.module_at(place.path) if place else None
    call = module.expression_at(place.span) if module and place else None
    return place if isinstance(call, ast.Call) and _makes_average_in_dtype(call) else None


def _own_cast(context: Context, update: Update, precision: Precision) -> ast.expr | None:
    """Returns the cast of a model that the class of the update makes itself, which is then the line to change."""
    origin, module = precision.origin, context.module
    cast = context.node_at(origin.place) if origin and origin.kind in ("module", "tensor") else None
    owner = module.class_of(update.node)
    is_elsewhere = cast is not None and module.function_of(cast) is not module.function_of(update.node)
    return cast if cast and owner and is_elsewhere and module.class_of(cast) is owner else None


RULE = Rule(
    name="moving-average-half",
    summary="A moving average is kept in fp16 or bf16, where its small updates round away.",
    explanation="""\
Flags an average of weights or statistics that is held in 16 bits and moves by a small share at a time: `a = d * a \
+ (1 - d) * x`, `a.mul_(d).add_(x, alpha=1 - d)`, `a -= r * (a - x)`, `lerp_` and their `_foreach` forms. \
So is the average of torch, diffusers, timm, ema-pytorch or torch-ema, if it copies a 16-bit model or is cast.

An update is lost when it is below 1/256 of the average in bf16, or 1/2,048 in fp16. With a decay of 0.999 a bf16 \
average hardly moves, so the averaged model stays the one that training began with.

Not flagged: a decay below 0.96 in bf16 or 0.995 in fp16. A decay that is not known counts only where the code \
names the average as one, such as `ema` or `teacher`.

Keep the average in fp32, and cast a copy where it is run. There is no fix, since that changes what is saved and \
run.""",
    bad="""\
import torch

weights = torch.full((4,), 2.0)
result = torch.ones(4, dtype=torch.bfloat16)
for _ in range(1000):
    result.lerp_(weights.to(result.dtype), 0.001)  # stays 1
""",
    good="""\
import torch

weights = torch.full((4,), 2.0)
result = torch.ones(4)
for _ in range(1000):
    result.lerp_(weights.to(result.dtype), 0.001)
""",
    check=check,
    needs_16_bits=True,
    needles=(
        "lerp",
        "mul_(",
        "ema",
        "EMA",
        "decay",
        "momentum",
        "average",
        "avg",
        "tau",
        "0.99",
        "running_",
        "Average",
        "Ema",
    ),
    bf16_harms=True,
)
