"""The metrics of one writer, and a fault in them."""

import math
from collections.abc import Mapping
from statistics import median
from typing import NamedTuple

from firstfault_engine.diagnosis.metrics.divergence import find_rise
from firstfault_engine.model.lines import Line
from firstfault_engine.model.series import RECENT, SPIKE_FACTORS, MetricSeries, Point, Role, Streak


class MetricFault(NamedTuple):
    """A metric that went wrong and stayed so."""

    signal: str  # what catalogue entries match
    line: Line  # where it first shows
    step: int | None  # as printed
    evidence: tuple[Line, ...]  # `line` first
    facts: Mapping[str, str]
    settled: bool = True  # False while the next few values of a running job could still undo it
    is_first: bool = False  # its writer showed it before the others that log the same metric
    is_certain: bool = True  # False for what may be meant, or does not yet spoil the run


class WriterMetrics(NamedTuple):
    series: list[MetricSeries]

    def of(self, *roles: Role) -> list[MetricSeries]:
        return [series for series in self.series if series.role in roles]

    def main(self, role: Role) -> MetricSeries | None:
        """Returns the series of this role that has the most values, and of equal ones that with the plainest name."""
        return max(self.of(role), key=lambda series: (series.count, -len(series.name)), default=None)

    def fault(self, signal: str, series: MetricSeries, streak: Streak, settled: bool, **facts: str) -> MetricFault:
        """Returns the fault that began with `streak`, with the last good value and what led up to it."""
        bad = streak.first
        evidence = [bad.line, *filter(None, [series.header])]
        facts |= {"metric": series.name} | ({"null": "true"} if streak.is_null else {})
        if good := next((point for point in reversed(streak.before) if math.isfinite(point.value)), None):
            evidence.append(good.line)
            facts |= {"last_good_value": f"{good.value:g}", **_last_good_step(good.line, bad.line)}
            if signal != "loss-diverged" and (rise := find_rise(finite_before(self.main("loss"), bad.line))):
                peak = max(point.value for point in rise.high)
                facts |= {"climbed_from": f"{rise.before[-1].value:g}", "climbed_to": f"{peak:g}"}
            for spiking in (self.main("loss"), self.main("grad_norm")):
                if spiking and (spike := _spike_before(spiking, bad)):
                    facts |= {"spike_metric": spiking.name, "spike_value": f"{spike.value:g}"}
                    facts |= {} if spike.line.step is None else {"spike_step": str(spike.line.step)}
                    evidence.append(spike.line)
                    break
        else:
            facts["first_step"] = "true"
        return MetricFault(signal, bad.line, bad.line.step, tuple(dict.fromkeys(evidence)), facts, settled)


def _last_good_step(good: Line, bad: Line) -> dict[str, str]:
    """Returns the fact, with the epoch where the step alone would not come before that of `bad`."""
    if good.step is None:
        return {}
    needs_epoch = good.epoch not in (None, bad.epoch) and good.step >= (bad.step or 0)
    return {"last_good_step": f"{good.step} of epoch {good.epoch}" if needs_epoch else str(good.step)}


def finite_before(series: MetricSeries | None, bad: Line | None) -> list[Point]:
    """Returns its finite points before that line, or all of them."""
    points, end = series.all_points() if series else [], bad.position if bad else math.inf
    return [point for point in points if point.line.position < end and math.isfinite(point.value)]


def _spike_before(series: MetricSeries, bad: Point) -> Point | None:
    points = finite_before(series, bad.line)[-RECENT:]
    if len(points) < 4:
        return None
    # The first values of a run are its highest, and no spike.
    peak = max(range(max(len(points) - 10, 3), len(points)), key=lambda index: points[index].value)
    earlier = [point.value for point in points[:peak]]
    usual = median(earlier)
    is_spike = usual > 0 and points[peak].value >= max(usual * SPIKE_FACTORS[series.role], *earlier[-10:])
    return points[peak] if is_spike else None
