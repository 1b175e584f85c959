"""Tells the status bar of the work that goes on in the background."""

import asyncio
import contextlib
from collections.abc import Iterator

from firstfault.lsp.client import Client

_SECONDS = 0.5  # between two looks; the catching up after an edit is shorter, and must not make the item flicker


class Task:
    def __init__(self, words: str) -> None:
        self.words = words


class Activity:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._tasks: list[Task] = []
        self._shown: str | None = None

    @contextlib.contextmanager
    def doing(self, words: str) -> Iterator[Task]:
        """Shows the words once the work has lasted a moment. They may be changed meanwhile."""
        task, loop = Task(words), asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            if task not in self._tasks:
                self._tasks.append(task)
            self._show()
            timer = loop.call_later(_SECONDS, look)

        timer = loop.call_later(_SECONDS, look)
        try:
            yield task
        finally:
            timer.cancel()
            self._tasks = [other for other in self._tasks if other is not task]
            self._show()

    def _show(self) -> None:
        words = self._tasks[-1].words if self._tasks else None
        if words != self._shown:
            self._shown = words
            self._client.tell_extension("activity", {"words": words})
