"""What the analysis knows of a value, in the terms that rules use."""

import ast
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from firstfault_engine.analysis.axes import ANY_AXES, Axes, Terms
from firstfault_engine.analysis.module import Span
from firstfault_engine.analysis.ranges import ANY, INF, Range, Zero, hull

# "other" is whatever is no floating-point tensor of torch (an index, a mask, a number, a numpy or JAX array), and code
# that the project's own constants keep from running. Only autocast tells "fp64" from "fp32": rules see both as "fp32".
DTypeName = Literal["fp16", "unknown", "bf16", "fp32", "fp64", "other"]
RISK: dict[DTypeName, int] = {"other": 0, "fp64": 1, "fp32": 2, "bf16": 3, "unknown": 4, "fp16": 5}
WIDE = ("fp32", "fp64")
NARROW: tuple[DTypeName, ...] = ("fp16", "bf16")
FP16_MAX = 65504.0
SMALL = 16  # products of values within this can be summed over 255 features in fp16
ROUNDS_TO_ZERO = 2.0**-25  # half of fp16's smallest step

# "dtype" names fp16; "tensor" and "module" apply it; a "setting" leaves that, and the loss scale, to a framework.
OriginKind = Literal["dtype", "tensor", "module", "default", "autocast", "setting", "assumed"]


class Place(NamedTuple):
    path: Path
    span: Span


class Origin(NamedTuple):
    """One step on the way by which fp16 or bf16 arrives."""

    kind: OriginKind
    place: Place
    message: str
    chosen: "Origin | None" = None  # where the dtype that this step applies is named, if that is another expression
    calls: tuple[Place, ...] = ()  # the calls that lead to it from the entry point
    is_bf16: bool = False
    or_bf16: "Origin | None" = None  # of fp16: how bf16 arrives instead, where the code chooses between the two


def bf16_origin(dtype: DTypeName | None, origin: Origin | None) -> Origin | None:
    """Returns how bf16 arrives in a value with this riskiest dtype and origin. None if it does not."""
    if origin is None or dtype not in ("fp16", "bf16", "unknown"):
        return None
    if origin.is_bf16 or origin.or_bf16:
        return origin.or_bf16 or origin
    chosen = bf16_origin(dtype, origin.chosen)
    return chosen and origin._replace(message=origin.message.replace("fp16", "bf16"), chosen=chosen, is_bf16=True)


def either_origin(dtype: DTypeName | None, origin: Origin | None, bf16: Origin | None) -> Origin | None:
    """Returns the origin of a value that has this dtype and origin, or else is bf16 by way of `bf16`."""
    if bf16 is None or bf16_origin(dtype, origin):
        return origin
    return bf16 if dtype != "fp16" else origin and origin._replace(or_bf16=bf16)


# What a value counts. "pixels" are coordinates or sides of boxes, and "areas" their products. "frequencies" are
# powers of a count, and "angles" their products with positions.
Meaning = Literal["positions", "frequencies", "angles", "timesteps", "pixels", "areas", "log-probabilities"]
# The steps of an L2 normalisation: x / sqrt(sum(...)) or x * rsqrt(sum(...)) is a unit vector.
NormStep = Literal["", "sum", "length", "inverse length", "unit"]


class Rounding(NamedTuple):
    """The cast, factory, operation or cast of a module by which a value first came into 16 bits, or may have."""

    place: Place
    dtype: DTypeName  # "fp16", "bf16" or "unknown"
    origin: Origin | None
    size: float = INF  # the largest magnitude then; of angles, that of their positions

    @property
    def precision(self) -> "Precision":
        return precision_by(self.dtype, self.origin)


class Guard(NamedTuple):
    """A constant that is added to a value or is its lower clamp, and is too small for fp16."""

    eps: float
    place: Place  # of the addition or the clamp
    zero: Zero  # of the value that it guards
    dtype: DTypeName = "fp32"  # "fp16" once the guarded value has been in fp16, and "unknown" if it may have been
    origin: Origin | None = None

    @property
    def precision(self) -> "Precision":
        """The precision in which the guard is lost. It is not at risk if the guard survives."""
        return precision_by(self.dtype, self.origin)


class Limit(NamedTuple):
    """A number from `finfo`."""

    name: str  # "max", "min", "eps", "tiny" or "smallest_normal"
    dtype: DTypeName
    place: Place  # of the call of `finfo`


class Facts(NamedTuple):
    """What is known of a value's elements. Views and casts keep it all."""

    range: Range = ANY
    axes: Axes = ANY_AXES
    made_by: str = ""  # the operation; "mask" for a comparison, or for what is named a mask
    made_at: Place | None = None
    terms: Terms | None = None  # if a reduction, a softmax or a product made it
    meaning: Meaning | None = None
    is_scaled: bool = False  # what it counts was multiplied by another tensor, as positions are by frequencies
    rounded: Rounding | None = None  # arithmetic passes it on only with a meaning
    guard: Guard | None = None  # passed on by what keeps a zero: roots, powers, products, sums and numerators
    step: NormStep = ""
    exceeds: str = ""  # the variable that it is the magnitude, peak or norm of
    limit: Limit | None = None  # it is this number, or a tensor that is filled with it
    gain: float = 1  # the constants that it has been multiplied by since an operation of another kind


NO_FACTS = Facts()


def join_facts(one: Facts, other: Facts) -> Facts:
    """Returns the facts of a value that can be either. A hazard of one side counts; a safeguard needs both."""
    if one is other or one == other:
        return one
    is_made_alike = one.made_by == other.made_by
    counting = one if one.meaning or not other.meaning else other
    return Facts(
        hull(one.range, other.range),
        one.axes if one.axes == other.axes else ANY_AXES,
        one.made_by if is_made_alike else "",
        one.made_at if is_made_alike else None,
        one.terms if one.terms == other.terms else None,
        counting.meaning,
        counting.is_scaled,
        _riskier(one.rounded, other.rounded) if one.meaning == other.meaning else counting.rounded,
        _riskier(one.guard, other.guard),
        one.step if one.step == other.step else "",
        one.exceeds if one.exceeds == other.exceeds else "",
        _riskier(one.limit, other.limit),
        max(one.gain, other.gain),
    )


_Typed = TypeVar("_Typed", Rounding, Guard, Limit)


def _riskier(one: _Typed | None, other: _Typed | None) -> _Typed | None:
    return other if one is None or (other and RISK[other.dtype] > RISK[one.dtype]) else one


class Precision(NamedTuple):
    """The worst that an expression can be, over every way in which the project reaches it.

    For a module this is the precision of its weights, and for a dtype that dtype.
    """

    dtype: DTypeName
    autocast: Origin | None = None  # the fp16 autocast that can be on while it is computed
    origin: Origin | None = None  # what makes it fp16
    calls: tuple[Place, ...] = ()  # the calls that lead here from the entry point, outermost first
    learned: bool = False  # it is always a parameter, or computed from parameters and numbers alone
    cast: Origin | None = None  # the cast to fp16 that it comes from with no layer between, even if upcast since
    is_tensor: bool = False  # it is certainly one tensor, and no container of them
    product: bool = False  # it is the output of a matrix product or of a layer that autocast runs in 16 bits
    unscaled: Origin | None = None  # the fp16 autocast that it was computed under, until a loss scale is applied
    bf16: Origin | None = None  # what makes it bf16, if it can be, also where it can be fp16 as well
    varies: bool = False  # it can have another floating dtype than `dtype`
    facts: Facts = NO_FACTS

    @property
    def range(self) -> Range:
        return self.facts.range

    @property
    def number(self) -> float | None:
        """The one number that it is, or has by default."""
        bounds = self.facts.range
        return bounds.low if bounds.low == bounds.high and not self.facts.axes else None

    @property
    def is_unit(self) -> bool:
        """Whether it is always normalised to length 1, apart from a learned or constant scale."""
        return self.facts.step == "unit"

    @property
    def can_be_bf16(self) -> bool:
        return self.dtype == "bf16" or self.bf16 is not None

    @property
    def is_at_risk(self) -> bool:
        return self.dtype in ("fp16", "unknown")

    @property
    def is_assumed(self) -> bool:
        """Whether it is fp16 only because of `--assume-fp16`, or by supposition."""
        return self.origin is not None and self.origin.kind == "assumed"

    @property
    def is_supposed(self) -> bool:
        """Whether it is in code that a model out of view is supposed to run in the project's 16 bits."""
        return self.is_assumed and self.origin is not None and self.origin.chosen is not None


def precision_by(dtype: DTypeName, origin: Origin | None) -> Precision:
    """Returns a precision that says only this dtype and how it arrives."""
    fp16 = origin if dtype == "fp16" else None
    return Precision(dtype, origin=fp16, calls=origin.calls if origin else (), bf16=bf16_origin(dtype, origin))


class Evaluation(NamedTuple):
    """One way in which an operation is evaluated."""

    name: str  # torch's name for it, however it is spelled; "cast" for every cast
    node: ast.expr  # the call or the operator; of `x += y`, the target
    # The values that it computes with: both sides of an operator or a product, the parts of a `cat`, the two choices of
    # `where`, (input, min, max) of `clamp`, (input, value) of a fill, and else the input alone.
    operands: tuple[Precision, ...]
    result: Precision
    is_in_place: bool
    records_gradients: bool  # it is outside `no_grad` and `inference_mode`
    refused_by: Origin | None = None  # the autocast under which it raises

    @property
    def terms(self) -> Terms:
        return self.result.facts.terms or Terms()

    @property
    def is_of_activations(self) -> bool:
        """Whether no operand is a parameter, an integer tensor or a number."""
        return all(not each.learned and each.dtype != "other" for each in self.operands)


class LayerUse(NamedTuple):
    """A library's layer, model, optimizer or functional norm at work in fp16."""

    name: str  # as in "torch.nn.LayerNorm"
    made_at: Place
    called_at: Place | None  # None inside a Sequential, and where the project shows no call
    input: Precision
    weights: Precision
    model: Place | None  # where the outermost module around it was made


# An outermost expression that computes on cast values, after the calls that lead to it. Empty if it is out of view.
CallSite = tuple[Place, ...]


class CastExtent(NamedTuple):
    """All that has to change together to take one computation out of fp16."""

    sources: frozenset[Origin]
    sites: frozenset[CallSite]
    backward_calls: frozenset[Place]
    refusals: frozenset[CallSite]  # the ways to operators that autocast refuses
