"""Memory that grows with the steps, and does not level off."""

from itertools import pairwise
from statistics import linear_regression

from firstfault_engine.diagnosis.metrics.trends import lasts, since, windows
from firstfault_engine.diagnosis.metrics.writer import MetricFault, WriterMetrics
from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.series import MetricSeries, Point
from firstfault_engine.readers.metrics.memory import mebibytes_of, memory_in

WINDOWS = 6  # the first of which is left to the allocator and the optimizer's state
LEAK_VALUES, LEAK_STEPS, LEAK_EPOCHS = 12, 50, 8
FEWEST_VALUES = 8  # enough only to account for running out
GROWN_SHARE = 0.1
GROWN_MEBIBYTES = 100

_HOST = lazy_pattern(r"rss|(?<![a-z])ram|cpu|host")
_GPU = lazy_pattern(r"gpu|cuda|vram|alloc|reserved")


def climbing_memory(writer: WriterMetrics) -> MetricFault | None:
    """The `leak.*` facts are also for the advice on running out. A short climb is not `settled`."""
    for series in sorted(writer.of("memory"), key=lambda each: "reserved" in each.name):
        kind = "host" if _HOST.search(series.name) else "gpu" if _GPU.search(series.name) else "either"
        if kind != "gpu" and writer.of("reward"):  # a replay buffer is meant to fill
            continue
        points = _climb(series)
        # A figure on a line of its own is placed by the losses around it.
        is_placed = points and (points[-1].step, points[-1].line.epoch) != (None, None)
        clock = series if is_placed else writer.main("loss")
        if not points or not clock:
            continue
        end = points[-1].line.position
        ticks = [point for point in since(clock.points, points[0]) if point.line.position <= end]
        if len(points) >= FEWEST_VALUES and len(ticks) > 1:
            settled = len(points) >= LEAK_VALUES and lasts(ticks, steps=LEAK_STEPS, epochs=LEAK_EPOCHS)
            first, last = points[0].line, points[-1].line
            facts = {"metric": series.name, "leak.in": kind, **_figures(series, points, ticks)}
            return MetricFault("memory-climbs", last, None, (last, first), facts, settled, is_certain=False)
    return None


def _climb(series: MetricSeries) -> list[Point]:
    """Returns the points from which on the floor rises steadily: the whole run, or a later part that is steeper."""
    points = [point for point in series.points if 0 < point.value < 1e18]
    least, earlier = GROWN_MEBIBYTES / (mebibytes_of(series.name) or float("inf")), 0.0
    for part in (1, 2, 4) if points else ():
        end = points[-1].line.position
        late = [point for point in points if (end - point.line.position) * part <= end - points[0].line.position]
        if not (floors := [min(stretch) for stretch in windows(late, WINDOWS)[1:]]):
            break
        rises, growth = [higher - lower for lower, higher in pairwise(floors)], floors[-1] - floors[0]
        is_steady = min(rises) >= growth / len(rises) / 4 and sum(rises[2:]) >= 0.75 * sum(rises[:2])
        if is_steady and growth >= max(GROWN_SHARE * floors[0], least) and growth * part >= earlier:
            return late
        earlier = max(earlier, growth * part)
    return []


def _figures(series: MetricSeries, points: list[Point], ticks: list[Point]) -> dict[str, str]:
    later = points[len(points) // WINDOWS :]
    per_line = linear_regression([point.line.position for point in later], [point.value for point in later]).slope
    first, last, value = ticks[0], ticks[-1], points[-1].value
    lines = last.line.position - first.line.position
    steps = [point.step for point in ticks if point.step is not None]
    epochs = (last.line.epoch or 0) - (first.line.epoch or 0)
    unit, count = ("step", steps[-1] - steps[0]) if steps and steps == sorted(steps) else ("epoch", epochs)
    facts = {"leak.from": _amount(points[0].value, series.name), "leak.to": _amount(value, series.name)}
    if count <= 0 or per_line <= 0:
        return facts
    facts["leak.growth"] = f"{_amount(per_line * lines / count, series.name)} each {unit}"
    stated = (capacity for name, _, capacity in memory_in(points[-1].line.text.lower()) if name == series.name)
    if (capacity := 100 if _is_share(series.name) else next(stated, None)) and capacity > value:
        share = (capacity - value) / per_line / lines  # of the stretch so far
        seconds = last.line.seconds - first.line.seconds if last.line.seconds and first.line.seconds else 0
        left = f"{share * count:,.0f} {unit}s"
        minutes = share * seconds / 60
        time = f"{minutes:.0f} minutes" if minutes < 100 else f"{minutes / 60:,.1f} hours"
        facts |= {
            "leak.capacity": _amount(capacity, series.name),
            "leak.left": f"{left} ({time})" if minutes >= 2 else left,
        }
    return facts


def _is_share(name: str) -> bool:
    return "%" in name or "percent" in name


def _amount(value: float, name: str) -> str:
    if (scale := mebibytes_of(name)) is None:
        return f"{value:.4g}{'%' if _is_share(name) else ''}" if value < 1e4 else f"{value:,.0f}"
    mebibytes = value * scale
    if mebibytes >= 1000:
        return f"{mebibytes / 1024:.1f} GiB"
    return f"{mebibytes:.3g} MiB" if mebibytes >= 1 else f"{mebibytes * 1024:.3g} KiB"
