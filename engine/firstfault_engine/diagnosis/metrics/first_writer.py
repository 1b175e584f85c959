"""Which of several writers showed a fault first."""

from firstfault_engine.diagnosis.metrics.writer import MetricFault, WriterMetrics
from firstfault_engine.model.lines import Line


def first_of(alike: list[MetricFault], writers: list[WriterMetrics]) -> tuple[MetricFault, bool]:
    """Returns the earliest fault, and whether it plainly came before those of the other writers."""
    times = _times([(fault.line, fault.step) for fault in alike])
    earliest = min(times)
    tied = [fault for fault, time in zip(alike, times, strict=True) if time == earliest]
    if len(tied) == 1:
        return tied[0], _were_others_sound(tied[0], writers)
    forerunner = _after_bad_gradients(tied, writers)
    return forerunner or tied[0], forerunner is not None


def _times(moments: list[tuple[Line, int | None]]) -> list[list[int]]:
    """Returns epoch and step, as far as every one of the moments shows those."""
    epochs, steps = [line.epoch for line, _ in moments], [step for _, step in moments]
    counts = [each for each in (epochs, steps) if None not in each]
    return [[count[index] or 0 for count in counts] for index in range(len(moments))]


def _were_others_sound(first: MetricFault, writers: list[WriterMetrics]) -> bool:
    """A writer that logs more often than the others is the first to show a NaN that they all have."""
    streaks = [each.not_finite for writer in writers for each in writer.series if each.name == first.facts["metric"]]
    sound = [each.before[-1].line for each in streaks if each and each.before and each.first.line is not first.line]
    own, *others = _times([(first.line, first.step), *((line, line.step) for line in sound)])
    return first.signal != "loss-not-finite" or not others or max(others) >= own


def _after_bad_gradients(tied: list[MetricFault], writers: list[WriterMetrics]) -> MetricFault | None:
    """Returns, of faults at the same step, that of the one writer whose gradient norm had gone bad first."""
    norms = [series for writer in writers if (series := writer.main("grad_norm"))]
    starts = [each.not_finite.first for each in norms if each.not_finite and each.not_finite.first.step is not None]
    starts.sort(key=lambda point: point.step or 0)
    if len(starts) < max(len(norms), 2) or starts[0].step == starts[1].step:
        return None
    bad = starts[0].line
    fault = next((each for each in tied if each.line.stream == bad.stream), None)
    if fault is None or not 0 <= (fault.step or 0) - (bad.step or 0) <= 1:
        return None
    return fault._replace(evidence=(fault.line, bad, *fault.evidence[1:]))
