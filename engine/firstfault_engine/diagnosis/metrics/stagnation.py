"""The signs that a run is not learning, though all its numbers are finite."""

import math
from statistics import fmean, median, pstdev

from firstfault_engine.diagnosis.metrics.circumstances import GROWTH
from firstfault_engine.diagnosis.metrics.faults import SKIPPED_FIRST_STEPS, VISIBLE_LOSS, is_reinforcement
from firstfault_engine.diagnosis.metrics.trends import has_fallen, lasts, since, windows
from firstfault_engine.diagnosis.metrics.writer import MetricFault, WriterMetrics
from firstfault_engine.model.series import MetricSeries, Point, Role, Streak
from firstfault_engine.readers.metrics.parsing import rounding_of_rate

STUCK_VALUES = 5
STUCK_STEPS, STUCK_EPOCHS = 2 * SKIPPED_FIRST_STEPS, 3
SETTLED_STEPS = 200  # of a running job, whose loss may yet show that it learns
FLAT_VALUES, FLAT_STEPS, FLAT_EPOCHS = 15, 900, 14
WASTED_SHARE, SPOILT_SHARE = 0.1, 0.5  # of a run without a rate: for a warning, and for a failure
LOST_FACTOR = 2  # times its best level
ANY_CHANCE = math.log(100)  # above this, every loss is close to the logarithm of some number of classes


def zero_rate(writer: WriterMetrics) -> MetricFault | None:
    if not (stuck := _stuck_at_zero(writer, "lr")):
        return None
    rate, zeros = stuck
    last_rate = zeros.before[-1].value if zeros.before else 0
    if last_rate < 100 * rounding_of_rate(rate.last.line.text):  # it may only have become too small for its digits
        return None
    start, end = rate.points[0].line, rate.last.line
    share = (end.position - zeros.first.line.position) / max(end.position - start.position, 1)
    if share < WASTED_SHARE:
        return None
    # A warm-up that is stepped once an epoch spends its first at 0.
    may_warm_up = not zeros.before and end.epoch is not None and end.epoch == start.epoch
    facts = {"share": f"{share:.0%}"} if zeros.before else {}
    is_certain = share >= SPOILT_SHARE and not may_warm_up and not _may_learn(writer, zeros)
    return _fault("learning-rate-is-zero", rate, zeros, facts, is_certain)


def zero_gradients(writer: WriterMetrics) -> MetricFault | None:
    """A norm that is not measured, or is measured after `zero_grad`, is 0 too. Only the loss tells them apart."""
    loss = writer.main("loss")
    if not loss or is_reinforcement(writer, loss) or not (stuck := _stuck_at_zero(writer, "grad_norm")):
        return None
    norm, zeros = stuck
    losses = [abs(point.value) for point in since(loss.points, zeros.first)]
    if len(losses) < STUCK_VALUES or loss.not_finite or not median(losses) >= VISIBLE_LOSS:
        return None
    before = [point.value for point in zeros.before]
    is_abrupt = len(before) >= STUCK_VALUES and before[-1] >= max(median(before) / 2, VISIBLE_LOSS)
    if not is_abrupt and has_fallen(loss.points):  # it has converged
        return None
    is_certain = (bool(before) or _is_from_start(loss)) and not _may_learn(writer, zeros)
    return _fault("gradient-norm-is-zero", norm, zeros, {}, is_certain)


def climbing_gradients(writer: WriterMetrics) -> MetricFault | None:
    """A norm may grow in a sound run too, but the loss then does not lose what it had gained."""
    loss, norm = writer.main("loss"), writer.main("grad_norm")
    if not (loss and norm) or min(loss.count, norm.count) < 2 * FLAT_VALUES or is_reinforcement(writer, loss):
        return None
    norms, losses = [fmean(each) for each in windows(norm.points, 4)], windows(loss.points, 8)
    start = norm.points[0]
    if not (norms and losses) or norms != sorted(norms) or not norms[-1] > max(2 * norms[0], GROWTH * start.value) > 0:
        return None
    best = min(losses, key=fmean)
    if not min(map(fmean, losses[-2:])) > max(LOST_FACTOR * fmean(best), fmean(best) + 2 * pstdev(best)) > 0:
        return None
    facts = {"metric": norm.name, "climbed_from": f"{start.value:.3g}", "climbed_to": f"{norms[-1]:.3g}"}
    last = norm.last.line
    return MetricFault("gradient-norm-climbs", last, None, (last, start.line), facts, is_certain=False)


def flat_loss(writer: WriterMetrics) -> MetricFault | None:
    """A level loss is also that of a model that has converged, so it must be the loss of a guess, from the start."""
    loss = writer.main("loss")
    if not loss or loss.count < FLAT_VALUES or not lasts(loss.points, steps=FLAT_STEPS, epochs=FLAT_EPOCHS):
        return None
    if loss.not_finite or is_reinforcement(writer, loss) or not _is_from_start(loss):
        return None
    if not (stretches := windows(loss.points, 5)) or any(has_fallen(each.points) for each in writer.of("eval")):
        return None
    values = [value for stretch in stretches[1:] for value in stretch]
    level, means = fmean(values), [fmean(stretch) for stretch in stretches[1:]]
    if not 0.5 < level < 20 or pstdev(values) > 0.1 * level or median(stretches[0][:3]) > 1.15 * level:
        return None
    if max(means) - min(means) > 0.02 * level or has_fallen(loss.points[len(loss.points) // 5 :]):
        return None
    classes = round(math.exp(level))
    gap = min(1 / classes, 0.1)  # to the loss of the next number of classes
    if level < ANY_CHANCE and not -0.1 * gap <= level - math.log(classes) <= 0.3 * gap:
        return None
    facts = {"metric": loss.name, "level": f"{level:.3g}", "classes": f"{classes:,}"}
    first = loss.points[0].line
    return MetricFault("loss-is-flat", first, None, (first, loss.last.line), facts, is_certain=False)


def _stuck_at_zero(writer: WriterMetrics, role: Role) -> tuple[MetricSeries, Streak] | None:
    """Returns the last of the role's series to reach 0, if all have long been there and no loss has fallen since."""
    streaks = [(series, series.zero) for series in writer.of(role) if series.zero and not series.not_finite]
    if not streaks or len(streaks) < len(writer.of(role)):
        return None
    series, zeros = max(streaks, key=lambda each: each[1].first.line.position)
    if zeros.length < STUCK_VALUES or not lasts(_of(series, zeros), steps=STUCK_STEPS, epochs=STUCK_EPOCHS):
        return None
    losses = writer.of("loss") or writer.of("part", "eval")
    return None if any(has_fallen(since(each.points, zeros.first)) for each in losses) else (series, zeros)


def _may_learn(writer: WriterMetrics, zeros: Streak) -> bool:
    """Noise may hide a fall that the evaluation shows. But BatchNorm's statistics can lower that by themselves."""
    losses = writer.of("loss", "part", "eval")
    return not losses or any(has_fallen(since(each.points, zeros.first)) for each in writer.of("eval"))


def _of(series: MetricSeries, streak: Streak) -> list[Point]:
    return [streak.first, *since(series.points, streak.first)]


def _is_from_start(series: MetricSeries) -> bool:
    first, last = series.points[0], series.last
    is_early = 10 * (first.step or 0) <= (last.step or 0) or first.line.epoch != last.line.epoch
    return is_early and (first.line.epoch or 0) <= 1


def _fault(signal: str, series: MetricSeries, zeros: Streak, facts: dict[str, str], is_certain: bool) -> MetricFault:
    first = zeros.first.line
    facts = {"metric": series.name, **facts, **({} if zeros.before else {"first_step": "true"})}
    evidence = (first, *(point.line for point in zeros.before[-1:]), series.last.line)
    settled = lasts(_of(series, zeros), steps=SETTLED_STEPS, epochs=STUCK_EPOCHS)
    return MetricFault(signal, first, first.step, evidence, facts, settled, is_certain=is_certain)
