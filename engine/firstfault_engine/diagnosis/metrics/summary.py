"""What a job's losses, gradient norms and loss scales say."""

from typing import NamedTuple

from firstfault_engine.diagnosis.metrics.circumstances import circumstances
from firstfault_engine.diagnosis.metrics.faults import DETECTORS
from firstfault_engine.diagnosis.metrics.first_writer import first_of
from firstfault_engine.diagnosis.metrics.leaks import climbing_memory
from firstfault_engine.diagnosis.metrics.plots import plots_of
from firstfault_engine.diagnosis.metrics.range_test import is_in_range_test
from firstfault_engine.diagnosis.metrics.stagnation import climbing_gradients, flat_loss, zero_gradients, zero_rate
from firstfault_engine.diagnosis.metrics.writer import MetricFault, WriterMetrics
from firstfault_engine.model.job_log import JobLog
from firstfault_engine.model.lines import Line, Stream
from firstfault_engine.model.report import Series
from firstfault_engine.model.series import MetricSeries

_ONLY_A_RANGE_TEST = "The loss blew up in a learning-rate range test, as it is meant to."


class Metrics(NamedTuple):
    faults: tuple[MetricFault, ...]  # the one to report first
    series: tuple[Series, ...]
    last_step: int | None
    notes: tuple[str, ...]
    facts: dict[str, str]  # how the run went bad
    silent_faults: tuple[MetricFault, ...]  # which spoil a run whose numbers stay finite


def judge_metrics(job: JobLog) -> Metrics:
    """Returns the job's metric faults, its plots, and notes on what looks like a fault and is none."""
    writers = _by_writer(job.series)
    found = _first_faults(writers)
    faults = _outside_range_tests(found, writers, job.lines)
    notes = [] if faults else [_ONLY_A_RANGE_TEST] if found else _notes(writers)
    facts = circumstances(writers, min(faults, key=lambda fault: fault.line.position, default=None))
    # A NaN or a falling loss scale also holds the rate and the gradients at 0, and says more.
    silent = () if found else tuple(_stagnation(writers))
    if leak := next(filter(None, map(climbing_memory, writers)), None):
        facts |= {name: value for name, value in leak.facts.items() if name.startswith("leak.")}
        silent += (leak,) if leak.settled else ()
    return Metrics(tuple(faults), tuple(plots_of(writers, faults)), _last_step(job), tuple(notes), facts, silent)


def find_faults(series: list[MetricSeries]) -> list[MetricFault]:
    """Returns one fault of each kind, from the writer that showed it first."""
    writers = _by_writer(series)
    found = _first_faults(writers)
    certain = (fault for fault in _stagnation(writers) if fault.is_certain and not found)
    return [*_outside_range_tests(found, writers, []), *certain]


def _stagnation(writers: list[WriterMetrics]) -> list[MetricFault]:
    """Returns the most telling sign that all the writers of its metric show, if there is one."""
    for detect in (zero_rate, zero_gradients, climbing_gradients, flat_loss):
        if fault := next(filter(None, map(detect, writers)), None):
            name = fault.facts["metric"]
            peers = (each for each in writers if any(one.name == name and one.count > 1 for one in each.series))
            if all(map(detect, peers)):
                return [fault]
    return []


def _first_faults(writers: list[WriterMetrics]) -> list[MetricFault]:
    faults = []
    for detect in DETECTORS:
        alike = [fault for writer in writers if (fault := detect(writer))]
        if not alike:
            continue
        first, is_alone = first_of(alike, writers)
        peers = sum(any(series.name == first.facts["metric"] for series in writer.series) for writer in writers)
        # One rank's loss is noisier than the job's, and all stages of a pipeline but the last may print zero.
        if first.signal in ("loss-collapsed-to-zero", "loss-diverged") and len(alike) < peers:
            continue
        is_first = is_alone and peers > 1
        marks = [mark for mark in (first.line.rank, first.line.local_rank, first.line.task) if mark is not None]
        facts = {**first.facts, "first_rank": str(marks[0])} if is_first and marks else first.facts
        faults.append(first._replace(facts=facts, is_first=is_first, settled=any(fault.settled for fault in alike)))
    return faults


def _outside_range_tests(
    faults: list[MetricFault], writers: list[WriterMetrics], lines: list[Line]
) -> list[MetricFault]:
    def is_meant(fault: MetricFault) -> bool:
        own = (writer for writer in writers if writer.series[0].last.line.stream == fault.line.stream)
        return any(is_in_range_test(writer, fault.line, lines) for writer in own)

    return [fault for fault in faults if not is_meant(fault)]


def _by_writer(every: list[MetricSeries]) -> list[WriterMetrics]:
    """Of an elastic job, only the last attempt counts."""
    attempt = max((series.last.line.attempt or 0 for series in every), default=0)
    writers: dict[Stream, list[MetricSeries]] = {}
    for series in every:
        if series.last.line.attempt in (None, attempt):
            writers.setdefault(series.last.line.stream, []).append(series)
    return list(map(WriterMetrics, writers.values()))


def _last_step(job: JobLog) -> int | None:
    attempt = max((line.attempt or 0 for line in job.lines), default=0)
    lines = (line for line in job.lines if line.progress and line.attempt in (None, attempt))
    last = {line.stream: line.step for line in lines if line.step is not None}
    return max(last.values(), default=None)


def _notes(writers: list[WriterMetrics]) -> list[str]:
    """Returns what was not finite without being a failure."""
    notes: dict[str, str] = {}
    for series in (series for writer in writers for series in writer.series):
        if series.not_finite and not series.not_finite.is_null:
            line = series.not_finite.first.line
            notes[series.name] = (
                f"`{series.name}` is not finite from line {line.cited_number} of {line.source} on. "
                "That alone does not show a failure: watch whether the training loss follows."
            )
        elif series.lapses and series.role in ("loss", "eval"):
            notes.setdefault(series.name, f"`{series.name}` was not finite for a while, and recovered.")
    return list(notes.values())[:3]
