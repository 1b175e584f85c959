"""What the metrics show of how a run went bad: the facts that tell one mechanism of a NaN from another."""

import math
from statistics import fmean, median

from firstfault_engine.diagnosis.metrics.trends import windows
from firstfault_engine.diagnosis.metrics.writer import MetricFault, WriterMetrics, finite_before
from firstfault_engine.model.series import RECENT, MetricSeries

FIRST_STEPS = 2  # by which only one update has been made
EARLY_STEPS = 100  # programs log this seldom, so a first value up to here may be the run's first
STEADY_VALUES = 3
GROWTH = 10  # times its lowest value, for a loss or a gradient norm that is on its way up
HUGE_LOSS = 10_000


def circumstances(writers: list[WriterMetrics], fault: MetricFault | None) -> dict[str, str]:
    """Returns the `nan.*` facts, and fp16 as the `dtype` of a run that scales its loss.

    With no `fault`, an error has ended the run, and the metrics show only what led up to that.
    """
    own = [each for each in writers if fault and each.series[0].last.line.stream == fault.line.stream]
    if not (writer := max(own or writers, key=lambda each: sum(one.count for one in each.series), default=None)):
        return {}
    loss, norm, scale = writer.main("loss") or writer.main("part"), writer.main("grad_norm"), writer.main("loss_scale")
    facts = {
        "nan.onset": _onset(loss, norm, fault),
        "nan.gradients": _gradients(loss, norm),
        "nan.gradient_fault": _gradient_fault(norm),
        "nan.gradients_rose": "true" if norm and fault and _has_risen_steadily(norm, fault) else None,
        "nan.term": (term := _lone_term(writer)),
        "nan.others_sound": "true" if term and len(writer.of("part")) > 1 else None,
        "dtype": "fp16" if scale and any(point.value > 1 for point in scale.points) else None,
    }
    return {name: value for name, value in facts.items() if value}


def _onset(loss: MetricSeries | None, norm: MetricSeries | None, fault: MetricFault | None) -> str | None:
    """Returns `climb`, `at-once`, `first-update` or `sudden`; None where too few values are in the log."""
    bad = fault.line if fault else None
    losses, norms = ([point.value for point in finite_before(each, bad)[-RECENT:]] for each in (loss, norm))
    has_risen = fault is not None and bool({"climbed_to", "spike_metric"} & fault.facts.keys())
    if has_risen or _grows(losses) or _grows(norms) or (losses and max(losses) == losses[-1] > HUGE_LOSS):
        return "climb"
    if fault and (fault.line.epoch or 0) <= 1:
        step = fault.step
        if "first_step" in fault.facts:
            is_counted = step is not None or fault.line.epoch is not None
            return "at-once" if is_counted and (step or 0) <= EARLY_STEPS else None
        if len(losses) == 1 and step is not None and step <= FIRST_STEPS:
            return "first-update"
    return "sudden" if len(losses) >= STEADY_VALUES else None


def _grows(values: list[float]) -> bool:
    """Whether the last value is the highest, and far above the usual one."""
    return len(values) > 1 and max(values) == values[-1] > GROWTH * median(values[: len(values) // 2]) > 0


def _gradients(loss: MetricSeries | None, norm: MetricSeries | None) -> str | None:
    """Returns how the gradient norm behaved beside the loss.

    `first`: it went bad and the loss followed. `alone`: the loss stayed sound. `steady`: both went bad with no
    warning from it; `nan`: with too few values to tell. `finite` or `zero`: it is still so beside a bad loss.
    """
    if not (loss and norm):
        return None
    bad_loss = loss.not_finite or loss.zero  # some trainers print a NaN loss as 0
    if norm.not_finite:
        if bad_loss is None:
            return "alone"
        own, other = norm.not_finite.first, bad_loss.first
        if own.line.position < other.line.position and (other.step is None or own.step != other.step):
            return "first"
        return "steady" if len(norm.not_finite.before) >= STEADY_VALUES else "nan"
    if bad_loss and norm.last.line.position >= bad_loss.first.line.position:
        return "finite" if norm.last.value else "zero"
    return None


def _has_risen_steadily(norm: MetricSeries, fault: MetricFault) -> bool:
    """Whether the norm grew all through the run, as a sum of all earlier gradients does, and not in one spike."""
    levels = [fmean(stretch) for stretch in windows(norm.points, 4)]
    if not levels:
        return False
    before = [point for point in norm.points if point.line.position < fault.line.position]
    early = [fmean(stretch) for stretch in windows(before, 3)]
    has_risen = levels == sorted(levels) and levels[2] > 1.5 * levels[0] and levels[1] > 1.2 * levels[0]
    has_led = bool(early) and early[2] > 1.2 * early[1] > 1.44 * early[0]
    return has_risen or has_led


def _gradient_fault(norm: MetricSeries | None) -> str | None:
    if not (norm and norm.not_finite):
        return None
    return f"the gradients became {'NaN' if math.isnan(norm.not_finite.first.value) else 'Inf'}"


def _lone_term(writer: WriterMetrics) -> str | None:
    """Returns the term of the loss that went bad while the others were sound, or the only one that the log shows."""
    terms = [each for each in writer.of("part") if "ppl" not in each.name and "perplexity" not in each.name]
    starts = {each.name: each.not_finite.first.line.position for each in terms if each.not_finite}
    if not starts or (len(terms) == 1 and writer.of("loss")):
        return None
    start, name = min((position, name) for name, position in starts.items())
    has_sound = any(starts.get(each.name, math.inf) > start <= each.last.line.position for each in terms)
    return name if len(terms) == 1 or has_sound else None
