"""Interval arithmetic: the bounds of a tensor's elements, and whether one can be zero."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

INF = math.inf
# "exact": padding, an empty mask or a dead unit gives 0. "underflow": it is positive on paper, and rounds to 0.
Zero = Literal["never", "unknown", "underflow", "exact"]
_LIKELIHOOD: dict[Zero, int] = {"never": 0, "unknown": 1, "underflow": 2, "exact": 3}


class Range(NamedTuple):
    """The bounds of a value in exact arithmetic, so they may lie beyond what its dtype holds."""

    low: float = -INF
    high: float = INF
    zero: Zero = "unknown"
    is_sample: bool = False  # the bounds are those of made-up data, such as `torch.ones`, which real data may exceed

    @property
    def size(self) -> float:
        """The largest magnitude."""
        return max(-self.low, self.high)

    @property
    def is_zero_plausible(self) -> bool:
        return self.zero in ("exact", "underflow")

    def is_within(self, limit: float) -> bool:
        """Whether no element exceeds this magnitude, whatever the data."""
        return not self.is_sample and -limit <= self.low and self.high <= limit


Rule = Callable[..., Range]
ANY = Range()
MASK = Range(0, 1, "exact")
PROBABILITY = Range(0, 1, "underflow")
UNIT = Range(-1, 1)
SIZE = Range(0, INF, "exact")  # of a norm or a spread


def between(low: float, high: float, zero: Zero = "unknown") -> Range:
    low, high = -INF if math.isnan(low) else low, INF if math.isnan(high) else high
    return Range(low, high, "never" if low > 0 or high < 0 else zero)


def exactly(number: float) -> Range:
    return between(number, number, "exact")


def likelier(one: Zero, other: Zero) -> Zero:
    return one if _LIKELIHOOD[one] >= _LIKELIHOOD[other] else other


def hull(one: Range, other: Range) -> Range:
    """Returns the range of a value that is in either."""
    low, high = min(one.low, other.low), max(one.high, other.high)
    return Range(low, high, likelier(one.zero, other.zero), one.is_sample or other.is_sample)


def same(x: Range) -> Range:
    return x


def fixed(result: Range) -> Rule:
    return lambda _: result


def rising(function: Callable[[float], float], start: float = -INF, zero: Zero | None = None) -> Rule:
    """Returns the rule of a function that rises from `start` on. With no `zero`, it is zero where its operand is."""

    def at(x: float) -> float:
        try:
            return function(max(x, start))
        except OverflowError:
            return INF
        except ValueError:  # the logarithm of 0
            return -INF

    return lambda x: between(at(x.low), at(x.high), zero or x.zero)


def neg(x: Range) -> Range:
    return Range(-x.high, -x.low, x.zero)


def magnitude(x: Range) -> Range:
    return Range(max(x.low, -x.high, 0), x.size, x.zero)


def add(x: Range, y: Range) -> Range:
    zero: Zero = "unknown"
    if x.low == x.high == 0 or y.low == y.high == 0:
        zero = y.zero if x.low == x.high == 0 else x.zero
    elif x.low >= 0 and y.low >= 0:  # both have to be zero
        zero = min(x.zero, y.zero, key=_LIKELIHOOD.__getitem__)
    elif x.low + y.low == 0 or x.high + y.high == 0:  # as in `1 - p`, once p saturates
        zero = "exact" if "exact" in (x.zero, y.zero) else "underflow"
    return between(x.low + y.low, x.high + y.high, zero)


def sub(x: Range, y: Range) -> Range:
    result = add(x, neg(y))
    are_tensors = x.low != x.high and y.low != y.high
    return result._replace(zero="exact") if are_tensors and result.zero == "unknown" else result


def mul(x: Range, y: Range) -> Range:
    corners = [a * b if a and b else 0.0 for a in (x.low, x.high) for b in (y.low, y.high)]
    return between(min(corners), max(corners), likelier(x.zero, y.zero))


def reciprocal(x: Range) -> Range:
    if x.low >= 0 and x.high > 0:
        return between(1 / x.high, 1 / x.low if x.low else INF)
    return neg(reciprocal(neg(x))) if x.high <= 0 and x.low < 0 else ANY


def div(x: Range, y: Range) -> Range:
    return mul(x, reciprocal(y))


def power(x: Range, y: Range) -> Range:
    if y.low != y.high or not math.isfinite(y.low):
        return Range(0, INF) if x.low >= 0 else ANY
    if y.low <= 0:
        return reciprocal(power(x, neg(y))) if y.low else exactly(1)
    if y.low % 2 == 1:
        return rising(lambda a: math.copysign(abs(a) ** y.low, a))(x) if x.size < 2 ** (1000 / y.low) else _sign_of(x)
    return rising(lambda a: math.pow(a, y.low), 0)(magnitude(x) if y.low % 2 == 0 else x)


def _sign_of(x: Range) -> Range:
    return Range(0 if x.low >= 0 else -INF, 0 if x.high <= 0 else INF, x.zero)


def square(x: Range) -> Range:
    return power(x, Range(2, 2))


def rsqrt(x: Range) -> Range:
    return power(x, Range(-0.5, -0.5))


def maximum(x: Range, y: Range) -> Range:
    is_floored = (x.low == x.high == 0 and y.low < 0) or (y.low == y.high == 0 and x.low < 0)
    zeros = [side.zero for side in (x, y) if not side.low == side.high == 0] or [x.zero]
    zero = "exact" if is_floored else min(zeros, key=_LIKELIHOOD.__getitem__) if min(x.low, y.low) >= 0 else "unknown"
    return between(max(x.low, y.low), max(x.high, y.high), zero)


def minimum(x: Range, y: Range) -> Range:
    if x.low >= 0 and y.low >= 0:
        return between(min(x.low, y.low), min(x.high, y.high), likelier(x.zero, y.zero))
    return neg(maximum(neg(x), neg(y)))


def relu(x: Range) -> Range:
    return maximum(x, exactly(0))


def relu6(x: Range) -> Range:
    return minimum(relu(x), exactly(6))


def gated(lowest: float) -> Rule:
    """Returns the rule of an activation that lies between 0 and its operand, and never below `lowest`."""
    return lambda x: Range(max(min(x.low, 0), lowest), max(x.high, 0))


def mean(x: Range) -> Range:
    keeps_zero = x.low >= 0 or x.high <= 0 or x.is_zero_plausible
    return Range(x.low, x.high, x.zero if keeps_zero else "unknown")


def total(x: Range, count: int | None) -> Range:
    """Returns the range of a sum of `count` terms, or of one or more."""
    return mul(mean(x), exactly(count) if count else Range(1, INF, "never"))


def product(x: Range, count: int | None) -> Range:
    if count and x.low >= 0:
        return power(x, exactly(count))
    largest = power(magnitude(x), exactly(count)).high if count else 1 if x.size <= 1 else INF
    return Range(0 if x.low >= 0 else -largest, largest, likelier(x.zero, "unknown"))


def whole(x: Range) -> Range:
    """Returns the range after rounding to an integer, in any direction."""
    low, high = (
        end(bound) if math.isfinite(bound) else bound for end, bound in ((math.floor, x[0]), (math.ceil, x[1]))
    )
    return between(low, high, likelier(x.zero, "unknown"))


def logistic(x: float) -> float:
    return 1 / (1 + math.exp(-x)) if x > -700 else 0.0


def softplus(x: float) -> float:
    return x if x > 40 else math.log1p(math.exp(x))
