"""The ways in which one writer's metrics go wrong and stay so."""

from itertools import takewhile
from statistics import median

from firstfault_engine.diagnosis.metrics.divergence import find_rise
from firstfault_engine.diagnosis.metrics.not_finite import LEARNING_RATIO, SETTLED_VALUES, find_nan_loss
from firstfault_engine.diagnosis.metrics.writer import MetricFault, WriterMetrics
from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.series import MetricSeries, Point, Streak

ZERO_VALUES = 5
VISIBLE_LOSS = 0.05  # a loss that was below this may have reached 0.0 by rounding
SKIPPED_STEPS = 8  # a loss scaler finds its level in fewer, once the run is under way
SKIPPED_FIRST_STEPS = 25  # at the start it may have to come down from 2**32
LOWEST_WORKING_SCALE = 4

_REINFORCEMENT_WORDS = ("reward", "kl'", 'kl"', "policy", "advantage", "clip_ratio", "episode")
_SKIPPED = lazy_pattern(r"(?i)skipping|skipped[a-z ]{0,20}: {1,8}[1-9]")
_PLACE_IN_EPOCH = lazy_pattern(r"\[ {0,8}\d{1,12}/ {0,8}\d")


def _nan_loss(writer: WriterMetrics) -> MetricFault | None:
    fault = find_nan_loss(writer)
    is_consequence = fault and "eval_only" in fault.facts and (_zero_loss(writer) or _nan_gradients(writer))
    return None if is_consequence else fault


def _zero_loss(writer: WriterMetrics) -> MetricFault | None:
    loss, gradients = writer.main("loss"), writer.main("grad_norm")
    if not loss or not (zeros := loss.zero):
        return None
    was_visible = bool(zeros.before) and min(abs(point.value) for point in zeros.before[-3:]) >= VISIBLE_LOSS
    if gradients and gradients.not_finite:
        is_all_there_is = not zeros.before and zeros.length == gradients.not_finite.length
        is_fault = was_visible or is_all_there_is or min(zeros.length, gradients.not_finite.length) >= 2
    elif is_reinforcement(writer, loss) or (gradients and gradients.last.value > 0):
        is_fault = False
    elif zeros.before:
        is_fault = was_visible and zeros.length >= SETTLED_VALUES
    else:
        is_fault = zeros.length >= 2 * ZERO_VALUES and loss.last.line.progress
    return writer.fault("loss-collapsed-to-zero", loss, zeros, zeros.length > 1) if is_fault else None


def _falling_scale(writer: WriterMetrics) -> MetricFault | None:
    scale, loss = writer.main("loss_scale"), writer.main("loss")
    if not scale or not scale.last.value <= LOWEST_WORKING_SCALE:
        return None
    if scale.last.value <= 0 and not _SKIPPED.search(scale.last.line.text):  # a run with no scaler may print 0
        return None
    # A scale may be printed only when it falls: steps that go by in silence mean that it has stopped falling.
    if loss and sum(point.line.position > scale.last.line.position for point in loss.points) > SETTLED_VALUES:
        return None
    start = len(scale.points) - 1
    while start and scale.points[start - 1].value >= scale.points[start].value:
        start -= 1
    fall = scale.points[start:]
    if fall[0].value <= 0 or fall[0].value < 64 * scale.last.value:
        return _stuck_at_lowest(scale)
    first = next(point.line for point in fall if point.value < fall[0].value)
    lowest = next(point for point in fall if point.value == scale.last.value)
    facts = {"metric": scale.name, "loss_scale_from": f"{fall[0].value:.0f}", "loss_scale_to": f"{lowest.value:g}"}
    evidence = tuple(dict.fromkeys((lowest.line, first)))
    return MetricFault("loss-scale-falling", lowest.line, first.step, evidence, facts, lowest.value <= 1)


def _stuck_at_lowest(scale: MetricSeries) -> MetricFault | None:
    """The fall is not in these logs, but every line still tells of a skipped step."""
    skips = list(takewhile(lambda point: point.value <= 1 and _SKIPPED.search(point.line.text), reversed(scale.points)))
    steps = {point.line.seconds if point.step is None else point.step for point in skips}
    # Only a fall leads below 1, where a scale of 1 may be a fixed one.
    if len(steps) < (SKIPPED_STEPS if scale.last.value >= 1 else 1):
        return None
    first = skips[-1].line
    return MetricFault("loss-scale-falling", first, first.step, (first, scale.last.line), {"metric": scale.name})


def _nan_gradients(writer: WriterMetrics) -> MetricFault | None:
    gradients = writer.main("grad_norm")
    if not gradients or not (streak := gradients.not_finite):
        return None
    if zero_loss := _zero_loss(writer):
        return writer.fault("gradients-not-finite", gradients, streak, zero_loss.settled)
    steps = (gradients.last.step or 0) - streak.first.step if streak.first.step is not None else 0
    is_under_way = streak.before or (streak.first.step or 0) > SKIPPED_FIRST_STEPS
    is_lasting = streak.length >= (SKIPPED_STEPS if is_under_way else SKIPPED_FIRST_STEPS)
    is_lasting = is_lasting or (streak.length >= ZERO_VALUES and steps >= 2 * SKIPPED_FIRST_STEPS)
    if is_lasting and not _trains_on(writer, streak.first):
        return writer.fault("gradients-not-finite", gradients, streak, True)
    return None


def _trains_on(writer: WriterMetrics, since: Point) -> bool:
    """One skipped step spoils a norm that is printed as a running mean, while the steps after it are taken."""
    scale, loss = writer.main("loss_scale"), writer.main("loss")
    if scale and len({point.value for point in scale.points}) > 1:
        scales = [point.value for point in scale.points if point.line.position >= since.line.position]
        # A scaler that adapts would halve its scale at each bad step.
        if len(scales) >= SKIPPED_STEPS and LOWEST_WORKING_SCALE < scales[-1] >= scales[-SKIPPED_STEPS] / 4:
            return True
    if not loss or loss.not_finite or loss.zero or is_reinforcement(writer, loss):
        return False
    values = [point.value for point in loss.points if point.line.position >= since.line.position]
    third = len(values) // 3
    return third > 1 and 0 < max(values[-third:]) < min(*values[:third], LEARNING_RATIO * median(values[:third]))


def _diverged_loss(writer: WriterMetrics) -> MetricFault | None:
    loss = writer.main("loss")
    # With no count of steps, each value may be of another layer, task or trial.
    if not loss or loss.not_finite or is_reinforcement(writer, loss) or not _is_counted(loss.last):
        return None
    rise = find_rise(list(filter(_is_counted, loss.points)))
    if rise is None:
        return None
    high = Streak(rise.high[0], rise.before)
    fault = writer.fault("loss-diverged", loss, high, rise.is_settled)
    return fault._replace(evidence=(*fault.evidence, loss.last.line))


def _is_counted(point: Point) -> bool:
    return (point.step, point.line.epoch) != (None, None) or _PLACE_IN_EPOCH.search(point.line.text) is not None


def is_reinforcement(writer: WriterMetrics, loss: MetricSeries) -> bool:
    """A policy's loss hovers around zero and says nothing of how the run is doing."""
    return bool(writer.of("reward")) or any(word in loss.last.line.text.lower() for word in _REINFORCEMENT_WORDS)


# The gravest first.
DETECTORS = (_nan_loss, _zero_loss, _falling_scale, _nan_gradients, _diverged_loss)
