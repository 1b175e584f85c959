"""Runs the searches for suspects in the background. In a large project they take long, so no page waits."""

import asyncio
import logging

from firstfault.api.history.store import History, Record
from firstfault.api.history.suspect_search import SuspectSearch, relocate_suspects, suspected_files
from firstfault.lsp.background import in_thread
from firstfault.lsp.checking import Checker, in_slices
from firstfault.lsp.client import Client

logger = logging.getLogger(__name__)


class SuspectSearches:
    def __init__(self, client: Client, checker: Checker, history: History) -> None:
        self._client = client
        self._checker = checker
        self._history = history
        self._running: dict[str, asyncio.Task[None]] = {}

    def start(self, record: Record) -> None:
        """Starts the record's search, unless it is done or running."""
        if record.awaits_search and record.id not in self._running:
            self._running[record.id] = asyncio.create_task(self._search(record))

    def stop(self, record_id: str) -> None:
        if task := self._running.pop(record_id, None):
            task.cancel()

    async def finish(self, record_id: str) -> None:
        while task := self._running.get(record_id):
            await asyncio.wait([task])

    async def complete(self, record: Record) -> None:
        """Waits for the record's origin and suspects, also if an earlier server left their search half done."""
        self.start(record)
        await self.finish(record.id)

    async def relocate(self, record: Record) -> None:
        """Finds the record's suspects again, after a fix or an Undo has moved them."""
        self._checker.notice_changes(suspected_files(record))
        await in_slices(relocate_suspects(self._checker.synced(), record))

    async def _search(self, record: Record) -> None:
        try:
            search = SuspectSearch(self._checker.synced(), record)
            causes = await in_thread(search.with_mistakes)
            record.report.cause, record.report.warnings = record.report.cause and causes.pop(0), causes
            await in_thread(search.list_files)
            await in_slices(search.steps())
        except Exception:  # the cause is worth showing without them
            logger.exception("could not search the workspace for suspects")
            record.report.notes.append("The workspace's code could not be searched; the server's log says why.")
        del self._running[record.id]
        record.awaits_search = False
        if record.id in self._history:
            self._history.put(record)
            self._client.history_changed(record.id)
