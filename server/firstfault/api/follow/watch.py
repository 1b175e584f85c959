"""Takes a running job's output as it comes, and says when there is something to report."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from firstfault.api.follow.stall import as_stalled
from firstfault.api.follow.stall_timeout import MIN_TIMEOUT, StallTimeout
from firstfault.api.reports import report_on
from firstfault_engine.catalogue.entries import Catalogue
from firstfault_engine.diagnosis.compare_runs import compared
from firstfault_engine.diagnosis.metrics.summary import find_faults
from firstfault_engine.model.report import Report
from firstfault_engine.model.run import Setup
from firstfault_engine.readers.files.encodings import Transcoder
from firstfault_engine.readers.text.job import JobReader
from firstfault_engine.readers.text.source import SourceReader

MAX_WATCH_BYTES = 30_000_000  # of kept lines
SETTLE_SECONDS = 1.0  # for the other ranks and the launcher to have their say
LONGEST_WAIT = 30.0  # to see whether the job survives an error
ENDING_SECONDS = 3.0  # of silence, before a log that reads as ended is believed


class Watch:
    def __init__(
        self,
        catalogue: Catalogue,
        clock: Callable[[], float] = time.monotonic,
        stall_after: float = MIN_TIMEOUT,
        setup: Setup | None = None,
        is_live: bool = False,
    ) -> None:
        self._catalogue, self._clock, self._setup = catalogue, clock, setup
        self._reader = JobReader(catalogue.needles, MAX_WATCH_BYTES)
        self._sources: dict[str, tuple[SourceReader, Transcoder]] = {}
        self._timeout = StallTimeout(stall_after)
        self._last_output: float | None = None
        self._started = clock()
        self._is_live = is_live  # or else what comes before the first check may have been written long ago
        self._is_alarmed = False  # by something that has not been diagnosed yet
        self._has_new_metrics = False
        self._compared: Report | None = None
        self._failing_since: float | None = None
        self._report: Report | None = None  # of all output so far

    @property
    def steps(self) -> int:
        """How many lines of progress have been read."""
        return sum(reader.steps for reader, _ in self._sources.values())

    @property
    def silence(self) -> float:
        """The seconds since the last output, or else since the start."""
        return self._clock() - (self._started if self._last_output is None else self._last_output)

    def feed(self, source: str, data: bytes, among: int = 1) -> None:
        """Reads more of a source's output. `among` is the number of the job's sources, where that is known."""
        if source not in self._sources:
            self._sources[source] = (self._reader.open(source, among), Transcoder())
        if not data:
            return
        reader, transcoder = self._sources[source]
        alarms, steps, last_step = reader.alarms, reader.steps, reader.last_step
        text = transcoder.to_utf8(data)
        reader.feed(text)
        now, waited = self._clock(), self.silence
        self._last_output, self._report = now, None
        self._is_alarmed |= reader.alarms > alarms
        self._timeout.note_output(text, reader.steps > steps and (last_step is None or reader.last_step != last_step))
        if reader.steps > steps:
            self._has_new_metrics = True
            if self._is_live:
                self._timeout.note_steps(now, waited, reader.last_step, reader.steps - steps)
            if not self._timeout.is_measured:
                self._learn_pace_from_timestamps(reader)

    def restart(self, source: str) -> None:
        """Counts the source's lines from 1 again, since its file was rotated or truncated."""
        if source in self._sources:
            reader = self._sources[source][0]
            reader.restart()
            self._sources[source] = (reader, Transcoder())

    def check(self) -> Report | None:
        """Returns the report once the cause is known or the job has stalled. Cheap while all looks well."""
        self._is_live = True
        if self._last_output is None:
            return None
        now = self._clock()
        if self._has_new_metrics:
            self._has_new_metrics = False
            if self._has_lasting_fault() and (report := self._diagnose()).verdict == "failure":
                return report
        if (self._is_alarmed or self._failing_since is not None) and (failure := self._check_failure(now)):
            return failure
        return self.check_stalled()

    def check_stalled(self, command: str | None = None) -> Report | None:
        """Returns the report once the job has been silent for longer than its pace explains."""
        self._is_live = True
        if self._last_output is None or self.silence < self._timeout.seconds(self._timeout.is_slow_phase):
            return None
        report = self.finish()
        is_over = report.state == "finished" or (report.state == "failed" and report.cause is not None)
        return None if is_over else self.stalled(command)

    def stalled(self, command: str | None = None) -> Report:
        """Returns the report on a job that is taken to have stalled."""
        return as_stalled(self.finish(None, command), self._reader.job(), self.silence, self._timeout.usual_gap)

    def check_ended(self, earlier: Report | None = None) -> Report | None:
        """Returns the report once the log shows that the job is over, for better or worse."""
        if self._last_output is None or self.silence < max(ENDING_SECONDS, self._survival_time()):
            return None
        report = self._diagnose()
        is_silent = self.silence >= self._timeout.seconds(is_slow_phase=False)
        if earlier and not is_silent and compared(report, earlier).comparison == "not-there-yet":
            return None  # what failed may come after the words that read as an ending
        return report if report.state in ("finished", "failed") else None

    def check_past(self, earlier: Report) -> Report | None:
        """Returns the report once the job has got past the failure of an earlier run."""
        if self._last_output is None or (report := self._diagnose()) is self._compared:
            return None
        self._compared = report
        return report if compared(report, earlier).comparison == "passed" else None

    def finish(self, exit_code: int | None = None, command: str | None = None, has_stderr: bool = False) -> Report:
        """Returns the report on all output so far, unfinished lines included."""
        for reader, _ in self._sources.values():
            if reader.flush():
                self._report = None
        if exit_code is None and command is None:
            return self._diagnose()
        job = replace(self._reader.job(), streams="together" if has_stderr else None)
        return report_on(job, self._catalogue, exit_code, command, self._setup)

    def _check_failure(self, now: float) -> Report | None:
        if self._failing_since is not None and now - self._failing_since < SETTLE_SECONDS:
            return None
        self._is_alarmed = False
        report = self._diagnose()
        if report.cause is None or self._rests_on_passing_value(report):
            self._failing_since = None
            return None
        if self._failing_since is None:
            self._failing_since = now
        # An error that others have died of is final. One on its own may be handled, as the next step would show.
        wait = SETTLE_SECONDS if report.collateral else max(SETTLE_SECONDS, self._survival_time())
        return report if now - self._failing_since >= wait else None

    def _survival_time(self) -> float:
        return min(3 * (self._timeout.usual_gap or 0), LONGEST_WAIT)

    def _has_lasting_fault(self) -> bool:
        return any(fault.settled for fault in find_faults(self._reader.series))

    def _rests_on_passing_value(self, report: Report) -> bool:
        deciding = {(each.source, each.line) for each in report.cause.evidence[:1]} if report.cause else set()
        faults = find_faults(self._reader.series)
        return any(not fault.settled and (fault.line.source, fault.line.number) in deciding for fault in faults)

    def _diagnose(self) -> Report:
        self._report = self._report or report_on(
            replace(self._reader.job(), is_growing=self._is_live), self._catalogue, setup=self._setup
        )
        return self._report

    def _learn_pace_from_timestamps(self, reader: SourceReader) -> None:
        """Takes the gaps from the lines' own times: what was written before the watch began came in all at once."""
        series = max(reader.series, key=lambda series: series.count, default=None)
        times = [point.line.seconds for point in series.points[-9:] if point.line.seconds is not None] if series else []
        if len(times) > 3:
            for earlier, later in pairwise(times):
                self._timeout.note_gap(later - earlier)
