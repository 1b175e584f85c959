"""eps-underflow: a guard against 0 or 1 that rounding takes away."""

import ast
from collections.abc import Callable, Iterator

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.kinds import is_double
from firstfault_engine.analysis.def_use.operations import literal, spread_out
from firstfault_engine.analysis.module import argument, span_of
from firstfault_engine.analysis.operator_table import JOINS
from firstfault_engine.analysis.precision import Place
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.model.findings import Offer, Severity
from firstfault_rules.lint._norms.statistics import find_norms, squares_under
from firstfault_rules.lint._stability.steps import Step, step_of
from firstfault_rules.lint.eps_underflow.ceilings import LOST_UP_TO, Ceiling, find_ceilings
from firstfault_rules.lint.eps_underflow.fixes import ceiling_fix, default_eps_fix, floor_fix
from firstfault_rules.lint.eps_underflow.floors import Floor, Reliance, find_floors, reliances, tiny_number

_DEFAULTS = {"normalize": 1e-12, "cosine_similarity": 1e-8}
_OUTCOMES = {
    "division": "a zero gives Inf or NaN",
    "logarithm": "the logarithm of a zero is -inf",
    "root": "the root of a zero has NaN gradients",
}
_ZEROING = (
    "sub",
    "relu",
    "mul",
    "masked_fill",
    "where",
    "pad",
    "setitem",
    "tensor",
    "zeros",
    "zeros_like",
    "new_zeros",
    "cross",
)
_SCATTERS = ("index_add", "scatter_add")  # a row that no index names stays as it was
_SIZES = ("sum", "mean", "amax", "max")


def check(context: Context) -> None:
    def_use = DefUse(context)
    if context.judges_16_bits:
        for floor in find_floors(def_use):
            _check_floor(context, floor)
        for step in _normalisations(def_use):
            _check_normalisation(context, step)
    for ceiling in find_ceilings(def_use):
        _check_ceiling(context, ceiling)


def _check_floor(context: Context, floor: Floor) -> None:
    if _is_in_hand_written_norm(floor):
        return
    peaks = (maker.operation for maker in floor.step.before(floor.tensor) if maker.name in ("amax", "max"))
    is_row_scale = any(peak.argument(1, "dim", "axis") for peak in peaks)  # a pruned row of weights is all zero
    relied = (each for each in reliances(floor) if is_row_scale or not each.operand.learned)
    harmed = [each for each in relied if _is_zero_likely(floor, each)]
    if reliance := max(harmed, key=lambda each: each.guard.dtype == "fp16", default=None):
        message = f"{floor.number:g} rounds to 0 in fp16, so it guards nothing: {_OUTCOMES[reliance.harm]}."
        own = floor.step.precision
        precision = own if own.dtype == reliance.guard.dtype else reliance.guard.precision
        context.report(floor.eps, message, precision, _lazily(lambda: floor_fix(floor)))


def _is_in_hand_written_norm(floor: Floor) -> bool:
    """Whether it is variance-overflow's to report, whose fix moves the eps to fp32 too."""
    def_use = floor.step.def_use
    statistics = [floor.tensor, *(step.args[0] for step in floor.step.before(floor.tensor) if step.name == "sqrt")]
    squares = {square.node for statistic in statistics for square in squares_under(def_use, statistic)}
    return bool(squares) and any(square.node in squares for norm in find_norms(def_use) for square in norm.squares)


def _is_zero_likely(floor: Floor, reliance: Reliance) -> bool:
    """Whether the guard is needed. Where the dtype is unknown too, only evidence of a zero is worth a hint."""
    zero, makers = reliance.guard.zero, floor.step.before(floor.tensor)
    if zero == "never":
        return False
    sums = [maker for maker in makers if maker.name == "sum"]
    if sums and (zero == "underflow" or any(map(_sums_largest, sums))):
        return False  # all the weights would have to underflow at once
    is_evident = zero != "unknown" or reliance.harm == "logarithm" or any(maker.name in _SIZES for maker in makers)
    return is_evident or reliance.guard.dtype == "fp16"


def _sums_largest(total: Step) -> bool:
    """Whether it sums the weights of `weights, experts = scores.topk(k)`."""
    def_use, terms = total.def_use, total.args[0]
    unpacked = (binding.unpacked for binding in def_use.bindings(terms)) if isinstance(terms, ast.Name) else ()
    return any(def_use.name_of(whole) == "topk" for whole in unpacked) or any(
        each.name == "topk" for each in total.before()
    )


def _normalisations(def_use: DefUse) -> Iterator[Step]:
    module = def_use.module
    for call in module.calls(*_DEFAULTS):
        if (module.qualified(call.func) or "").startswith("torch.") and (step := step_of(def_use, call)):
            yield step
    if module.calls("CosineSimilarity"):
        for call in module.nodes(ast.Call):
            step = step_of(def_use, call) if len(call.args) == 2 else None
            if step and [module.qualified(each.func) for each in step.operation.layers] == [
                "torch.nn.CosineSimilarity"
            ]:
                yield step._replace(name="cosine_similarity")


def _check_normalisation(context: Context, step: Step) -> None:
    operation = step.operation
    eps = argument(operation.layers[0], 1, "eps") if operation.layers else operation.argument(3, "eps")
    number = tiny_number(step.def_use, eps) if eps else _DEFAULTS[step.name]
    if not number or not (precision := step.precision).is_at_risk:
        return
    given = step.args[: 1 if step.name == "normalize" else 2]
    vectors = [context.precision(arg) for arg in given]
    if all(vector.learned or vector.range.zero == "never" for vector in vectors):
        return
    # The output of a layer is never all zeros, and it is what nearly all such calls are given.
    is_expected = eps is not None or any(_can_be_all_zero(step, vector) for vector in given)
    # A norm layer is also given padding, and the zeros that a causal model starts from.
    is_in_norm = getattr(context.module.class_of(step.node), "name", "").lower().endswith("norm")
    if not is_expected and ((precision.dtype != "fp16" and not is_in_norm) or all(each.product for each in vectors)):
        return
    severity: Severity | None = None if is_expected else "hint"
    outcome = "rounds to 0 in fp16, so it guards nothing: a vector of zeros gives NaN."
    if eps and not operation.layers:
        floor = Floor(step, step.args[0], eps, number)
        context.report(eps, f"{number:g} {outcome}", precision, _lazily(lambda: floor_fix(floor)))
    else:
        message = f"The eps of `{step.name}`, {number:g}, {outcome}"
        context.report(step.node, message, precision, _lazily(lambda: default_eps_fix(step, number)), severity=severity)


def _can_be_all_zero(step: Step, vector: ast.expr, dim: object = None) -> bool:
    """Whether it is zero in places, and comes straight from something that makes whole rows so."""
    facts = step.def_use.context.precision(vector).facts
    dim = _dim_of(step) if dim is None else dim
    makers = step._replace(looks_far=True).before(vector)
    if facts.range.zero != "exact":
        return bool(makers) and all(
            maker.name in _SCATTERS and _can_be_all_zero(maker, maker.args[0], dim) for maker in makers
        )
    return facts.made_by in ("mask", "embedding") or (bool(makers) and all(_zeroes_rows(each, dim) for each in makers))


def _dim_of(normalisation: Step) -> object:
    """Returns the axis along which vectors are normalised, where it is written out. It is 1 by default."""
    given = normalisation.operation.argument(2, "dim")
    return literal(given) if given else 1


def _zeroes_rows(step: Step, dim: object) -> bool:
    if step.name in JOINS:  # along the vectors' own axis, each part is only a piece of them
        joins_pieces = literal(step.operation.argument(1, "dim", "axis")) in (dim, -1)
        parts = [_can_be_all_zero(step, part, dim) for part in spread_out(step.args[:1])]
        return all(parts) if joins_pieces else any(parts)
    if step.name in ("sum", "mean"):  # of an empty mask; a pooled ReLU always has some live unit
        masks = (arg for inner in step.before() if inner.name == "mul" for arg in inner.args)
        return any(step.def_use.context.precision(mask).facts.made_by == "mask" for mask in masks)
    return step.name in _ZEROING


def _check_ceiling(context: Context, ceiling: Ceiling) -> None:
    step, precision = ceiling.step, ceiling.step.precision
    if precision.dtype == "other" or precision.learned or any(is_double(step.def_use, arg) for arg in step.args[:2]):
        return
    lost_in = [dtype for dtype, margin in LOST_UP_TO.items() if ceiling.margin <= margin]
    if not lost_in or ("fp16" not in lost_in and not precision.can_be_bf16):
        return
    if "fp16" not in lost_in:
        precision = precision._replace(dtype="bf16")
    dtypes = {3: "even in fp32", 2: "in fp16 and bf16", 1: "in bf16"}[len(lost_in)]
    message = f"A margin of {ceiling.margin:.2g} beside 1 is rounded away {dtypes}, so what follows can be Inf or NaN."
    is_here = step.def_use.module is context.module
    related = (
        [] if is_here else [context.related(Place(step.def_use.module.path, span_of(ceiling.limit)), "the margin")]
    )
    context.report(
        ceiling.limit if is_here else ceiling.sink.node,
        message,
        None if "fp32" in lost_in else precision,
        _lazily(lambda: ceiling_fix(ceiling)),
        related,
        bf16_harms=True,
    )


def _lazily(offer: Callable[[], Offer]) -> Iterator[Offer]:
    yield offer()


RULE = Rule(
    name="eps-underflow",
    summary="An eps that guards a division, a logarithm or a root is rounded away.",
    explanation="""\
Flags a constant of 3e-8 or less that is added to an fp16 tensor, is its lower clamp or replaces its zeros, \
before a division, a logarithm, or a root on the way to a loss. The smallest fp16 value is 6e-8, so the usual \
`1e-8` is zero there. The \
first all-zero row, such as padding, gives 0/0 or log(0).

The eps of `F.normalize` and `cosine_similarity` counts too. Their defaults get a warning where a mask, padding, a \
difference or a ReLU can make the vector zero. CUDA's autocast runs both in fp32.

Also flags a margin beside 1, as in `clamp(max=1 - eps)`, `1 + eps - p` and `logit(p, eps)`, before something that is \
singular at 1. It is lost up to 2e-3 in bf16, 2.4e-4 in fp16, and 3e-8 even in fp32.

Not flagged: sums of softmax or routing weights; weights, but for the peak that scales a quantised row. \
The eps of a hand-written norm is \
`variance-overflow`'s to fix.

The fix is `max(eps, torch.finfo(x.dtype).tiny)`: the same eps in fp32 and bf16, and 6e-5 in fp16. A clamp is moved to \
the last number below 1 that the dtype has.""",
    bad="""\
import torch

rows = torch.tensor([[3.0, 4.0], [0.0, 0.0]]).half()
result = rows / (rows.norm(dim=-1, keepdim=True) + 1e-8)  # the second row is NaN
""",
    good="""\
import torch

rows = torch.tensor([[3.0, 4.0], [0.0, 0.0]]).half()
result = rows / (rows.norm(dim=-1, keepdim=True) + max(1e-8, torch.finfo(rows.dtype).tiny))
""",
    check=check,
    needles=(
        "e-",
        "E-",
        "eps",
        "EPS",
        "0.00000",
        "0.999",
        "normalize(",
        "osine_sim",
        "osineSim",
        "log(1",
        "spacing(",
        "** -",
        "**-",
    ),
)
