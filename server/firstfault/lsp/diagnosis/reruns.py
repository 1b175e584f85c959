"""Compares each run of a job with its earlier failures, and notes on both what came of it."""

from firstfault.api.history.reruns import Rerun, outcome_of, replaces
from firstfault.api.history.store import History, Outcome, Record
from firstfault.lsp.client import Client
from firstfault.render.reruns import notice_of
from firstfault.render.words import plain_headline


class Reruns:
    def __init__(self, client: Client, history: History) -> None:
        self._client = client
        self._history = history

    def has_open_failure(self, record: Record) -> bool:
        return any(not _is_fixed(earlier) for earlier in self._history.earlier_failures(record))

    def has_news(self, rerun: Rerun) -> bool:
        return any(replaces(outcome, earlier.outcome) for earlier, outcome in self._outcomes(rerun))

    def settle(self, rerun: Rerun) -> None:
        """Notes the outcomes, and announces one that the run's own failure will not. Its record is in the history."""
        record = rerun.record
        found = [pair for pair in self._outcomes(rerun) if not _is_fixed(pair[0]) or pair[1].kind == "same"]
        news = [pair for pair in found if replaces(pair[1], pair[0].outcome)]
        for earlier, outcome in news:
            earlier.outcome = outcome
            self._save(earlier)
        for earlier, outcome in (found if record.is_bad else news)[:1]:
            record.as_rerun = outcome.model_copy(update={"failure": plain_headline(earlier.report)})
            self._save(record)
            if (earlier, outcome) in news and (message := notice_of(record, record.as_rerun)):
                self._client.notice(message, False, earlier.id)

    def _outcomes(self, rerun: Rerun) -> list[tuple[Record, Outcome]]:
        """A run that had started before a failure is no answer to it."""
        before = (earlier for earlier in self._history.earlier_failures(rerun.record) if earlier.time <= rerun.started)
        return [(earlier, outcome) for earlier in before if (outcome := outcome_of(rerun, earlier))]

    def _save(self, record: Record) -> None:
        self._history.put(record)
        self._client.history_changed(record.id)


def _is_fixed(record: Record) -> bool:
    return record.outcome is not None and record.outcome.kind == "fixed"
