"""Gathers the sources of one job into a JobLog."""

from collections.abc import Collection

from firstfault_engine.model.job_log import JobLog, Unread
from firstfault_engine.model.series import MetricSeries
from firstfault_engine.privacy.secrets import Secrets
from firstfault_engine.readers.text.budget import MAX_KEPT_BYTES, Allowance, Budget
from firstfault_engine.readers.text.line_classifier import LineClassifier
from firstfault_engine.readers.text.source import SourceReader

_NAMES_SHOWN = 3


class JobReader:
    """Reads the sources of one job, within one memory budget."""

    def __init__(self, keep: Collection[str], memory: int = MAX_KEPT_BYTES) -> None:
        # Once glibc has freed a buffer this large, it reuses memory for smaller ones. Otherwise each block of a log
        # gets new pages from the system, which adds a quarter to the time.
        bytes(16 * 1024**2)
        self.sources: list[SourceReader] = []
        self._kinds = LineClassifier(keep)
        self._budget = Budget(memory)
        self.secrets = Secrets()  # masked before a line is cut or taken apart, and so loses what shows them

    def open(self, name: str, among: int = 1) -> SourceReader:
        """Returns the reader of a new source. The first gets a full allowance, as its metrics are the ones plotted."""
        allowance = Allowance.among(among if self.sources else 1)
        source = SourceReader(name, self._kinds, self._budget, allowance, self.secrets)
        self.sources.append(source)
        return source

    @property
    def series(self) -> list[MetricSeries]:
        return [series for source in self.sources for series in source.series]

    def job(self) -> JobLog:
        job = JobLog(series=self.series)
        noted: dict[str, list[str]] = {}
        for source in self.sources:
            job.sources.append(source.name)
            job.lines += source.lines()
            for note in source.notes():
                noted.setdefault(note, []).append(source.name)
        job.notes += [f"{note}: {list_names(names)}." for note, names in noted.items()]
        if self._budget.is_crowded:
            kept = "nothing but the end of each log" if self._budget.is_full else "only known messages and log endings"
            job.notes.append(
                f"The logs hold more messages than fit in {self._budget.limit // 10**6} MB. Past that point {kept} "
                "could be read, so the verdict may miss something: diagnose fewer files, or a part of one."
            )
        if cut := next((source.name for source in self.sources if source.has_lost_alarms), None):
            job.unread.append(Unread(cut, f"holds more messages than fit in {self._budget.limit // 10**6} MB"))
        lost = (source.name for source in self.sources if source.has_lost_ending)
        job.unread += [Unread(name, "ends with a message that is not UTF-8") for name in lost]
        return job


def list_names(names: list[str]) -> str:
    """Returns the first few names, and how many more there are."""
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
