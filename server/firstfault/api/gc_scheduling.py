"""Schedules garbage collection on an event loop, so that it does not fall between a keystroke and its warnings."""

import asyncio
import gc
import time

from firstfault_engine.analysis.gc_tuning import collect_rarely, collect_what_is_new

_IDLE_SECONDS = 10  # before a full collection, which can take half a second in a large project
_PAUSE_SECONDS = 0.5  # will do instead, once one is due
_SHARE_WHILE_BUSY = 0.02  # of the time, for full collections while edits keep coming
_MAX_INTERVALS = 2  # between two of them, if the typing never pauses


class Collector:
    def __init__(self) -> None:
        self._when_idle: asyncio.TimerHandle | None = None
        self._collected_at, self._interval = time.monotonic(), float(_IDLE_SECONDS)
        collect_rarely()

    def work_begins(self) -> None:
        if self._when_idle:
            self._when_idle.cancel()

    def work_goes_on(self) -> None:
        """Collects between the slices of work that parses many files, whose trees would make one long stop."""
        collect_what_is_new()

    def work_ends(self) -> None:
        intervals = (time.monotonic() - self._collected_at) / self._interval
        if intervals > _MAX_INTERVALS:
            self._collect_all()
        else:
            collect_what_is_new()
            wait = _PAUSE_SECONDS if intervals > 1 else _IDLE_SECONDS
            self._when_idle = asyncio.get_running_loop().call_later(wait, self._collect_all)

    def _collect_all(self) -> None:
        start = time.thread_time()
        gc.collect()
        self._collected_at = time.monotonic()
        self._interval = max(time.thread_time() - start, 0.001) / _SHARE_WHILE_BUSY
