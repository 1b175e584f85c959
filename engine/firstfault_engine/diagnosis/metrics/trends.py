"""How long a stretch of a metric lasts, and which way it goes."""

import math
from statistics import fmean, pstdev

from firstfault_engine.model.series import Point


def windows(points: list[Point], count: int) -> list[list[float]]:
    """Returns the finite values of `count` stretches, equally long in the log where none of them is then empty."""
    points = [point for point in points if math.isfinite(point.value)]
    if len(points) < count:
        return []
    start, length = points[0].line.position, points[-1].line.position - points[0].line.position + 1
    stretches: list[list[float]] = [[] for _ in range(count)]
    for point in points:
        stretches[min(max((point.line.position - start) * count // max(length, 1), 0), count - 1)].append(point.value)
    if all(stretches):
        return stretches
    values = [point.value for point in points]
    return [values[len(values) * index // count : len(values) * (index + 1) // count] for index in range(count)]


def lasts(points: list[Point], *, steps: int, epochs: int) -> bool:
    """Whether the points span so many steps, or so many epochs."""
    return _span([point.step for point in points]) >= steps or _span([point.line.epoch for point in points]) >= epochs


def since(points: list[Point], first: Point) -> list[Point]:
    return [point for point in points if point.line.position >= first.line.position]


def has_fallen(points: list[Point]) -> bool:
    """Whether a loss ends lower than it began, by more than its noise explains."""
    if not (thirds := windows(points, 3)):
        return False
    early, late = thirds[0], thirds[-1]
    level, noise = fmean(late), pstdev(late)
    error = math.sqrt(pstdev(early) ** 2 / len(early) + noise**2 / len(late))
    has_dropped_at_once = early[0] - level > max(5 * noise, 0.2 * abs(level))
    return has_dropped_at_once or fmean(early) - level > max(3 * error, 0.01 * abs(level))


def _span(counts: list[int | None]) -> int:
    known = [count for count in counts if count is not None]
    return max(known) - min(known) if known else 0
