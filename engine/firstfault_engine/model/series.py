"""One metric of one writer, in bounded memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from firstfault_engine.model.lines import Line, Writer

RECENT = 32  # the newest points are never thinned
SPIKE_FACTORS = {"loss": 1.4, "grad_norm": 5.0}  # times the usual value; a reader that samples keeps all above

# "loss" is a run's own loss; a "part" is one term of it, or a number derived from it such as the perplexity.
Role = Literal["loss", "eval", "part", "grad_norm", "loss_scale", "lr", "reward", "memory"]


class Point(NamedTuple):
    value: float
    step: int | None  # counted over all epochs, where the line allows that
    line: Line


@dataclass(slots=True)
class Streak:
    """Values in a row that are all NaN or Inf, or all zero."""

    first: Point
    before: list[Point]  # the values that led up to it
    length: int = 1  # in steps
    after: Point | None = None  # the value that ended it
    is_null: bool = False  # its values were left out, which is how JSON and CSV writers may spell NaN


@dataclass(slots=True)
class MetricSeries:
    """The values of one metric of one writer, with its streaks of bad ones."""

    name: str
    role: Role
    writer: Writer
    capacity: int
    header: Line | None = None  # names the metric, where its own lines are a table's rows
    points: list[Point] = field(default_factory=list)  # thinned, but for the RECENT ones
    count: int = 0
    not_finite: Streak | None = None  # at the end
    zero: Streak | None = None  # at the end
    lapses: int = 0  # streaks of NaN or Inf that ended
    longest_lapse: Streak | None = None
    has_gaps: bool = False  # it has no value at some steps, so a null says nothing

    def add(self, value: float, line: Line) -> None:
        point = Point(value, line.global_step or line.step, line)
        if not math.isfinite(value):
            self.not_finite = self._extend(self.not_finite, point)
        elif self.not_finite and value == 0 and self.role == "loss":
            self._extend(self.not_finite, point)  # some trainers print a NaN loss as 0: that is no recovery
        else:
            if self.not_finite:
                self._end_lapse(self.not_finite, point)
            self.zero = self._extend(self.zero, point) if value == 0 else None
        self.count += 1
        self.points.append(point)
        if len(self.points) > self.capacity + RECENT:
            self.points[:-RECENT] = thin(self.points[:-RECENT], self.capacity // 2)

    def add_null(self, line: Line) -> None:
        """Adds a value that was left out: as NaN if every line before it had one, and else not at all."""
        self.has_gaps |= self.count < 2
        if not self.has_gaps:
            self.add(math.nan, line)
            if self.not_finite and self.not_finite.first.line is line:
                self.not_finite.is_null = True

    @property
    def last(self) -> Point:
        return self.points[-1]

    @property
    def streaks(self) -> list[Streak]:
        return [streak for streak in (self.longest_lapse, self.zero, self.not_finite) if streak]

    def all_points(self) -> list[Point]:
        """Returns `points` together with those around each streak, which thinning may have dropped."""
        around = (point for streak in self.streaks for point in (*streak.before, streak.first, streak.after) if point)
        by_line = {id(point.line): point for point in (*self.points, *around)}
        return sorted(by_line.values(), key=lambda point: point.line.position)

    def onset_lines(self) -> list[Line]:
        """Returns the lines at which a streak of bad values began, each with the line before it."""
        return [point.line for streak in self.streaks for point in (*streak.before[-1:], streak.first)]

    def with_points(self, points: Iterable[Point]) -> "MetricSeries":
        """Returns a series of the same metric that has only these points."""
        series = MetricSeries(self.name, self.role, self.writer, self.capacity, self.header)
        for point in points:
            series.add(point.value, point.line)
        if series.not_finite and self.not_finite:
            series.not_finite.is_null = self.not_finite.is_null
        return series

    def _extend(self, streak: Streak | None, point: Point) -> Streak:
        if streak is None:
            return Streak(point, self.points[-RECENT:])
        streak.length += self._is_new_step(point)
        return streak

    def _is_new_step(self, point: Point) -> bool:
        """A bar is drawn several times at one step, which makes a bad value no more lasting."""
        last = self.last
        if point.step is None or (point.step, point.line.epoch) != (last.step, last.line.epoch):
            return True
        # Each evaluation ends at the same count of batches.
        return self.role == "eval" and not point.line.is_bar and point.line.number > last.line.number + 1

    def _end_lapse(self, lapse: Streak, after: Point) -> None:
        self.not_finite, lapse.after = None, after
        if lapse.is_null:
            self.has_gaps = True
            self.points = [point for point in self.points if point.line.position < lapse.first.line.position]
            return
        self.lapses += 1
        if self.longest_lapse is None or lapse.length > self.longest_lapse.length:
            self.longest_lapse = lapse


def thin(points: list[Point], size: int) -> list[Point]:
    """Returns about `size` points: of each stretch its lowest, its highest and its first that is not finite."""
    if len(points) <= size:
        return points
    start = points[0].line.position
    width = (points[-1].line.position - start) // max(size // 3, 1) + 1
    stretches: dict[int, list[int]] = {}
    for index, point in enumerate(points):
        stretches.setdefault((point.line.position - start) // width, []).append(index)
    values = [point.value for point in points]
    chosen = {0, len(points) - 1}
    for stretch in stretches.values():
        finite = [index for index in stretch if math.isfinite(values[index])]
        if finite:
            chosen.update((min(finite, key=values.__getitem__), max(finite, key=values.__getitem__)))
        if len(finite) < len(stretch):
            chosen.add(next(index for index in stretch if not math.isfinite(values[index])))
    return [points[index] for index in sorted(chosen)]
