"""Finds each exception at the moment that its traceback is shown, when its frames are still there.

Whoever catches an error to pass it on as text formats it with `traceback`: a DataLoader's worker, `mp.spawn`,
`multiprocessing` and `logging` all do. So no framework is named here, and a job that raises nothing pays nothing.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from firstfault_probe.channel import Channel
from firstfault_probe.files import PROBE_FOLDER
from firstfault_probe.patching import Undo

if TYPE_CHECKING:
    from firstfault_probe.crash.frames import Data
    from firstfault_probe.crash.recorder import Recorder


class Catcher:
    def __init__(self, channel: Channel, count_passes: Callable[[], int | None]) -> None:
        self._channel, self._count_passes = channel, count_passes
        self._recorder: Recorder | None = None
        self._has_seen_end = False

    def record(self, error: object, is_uncaught: bool) -> list[Data]:
        """Never raises: a fault of ours must not hide the job's."""
        with contextlib.suppress(Exception):
            if isinstance(error, Exception):  # and so no interrupt or exit
                from firstfault_probe.crash.recorder import Recorder

                self._recorder = self._recorder or Recorder(self._channel, self._count_passes)
                return self._recorder.record(error, is_uncaught)
        return []

    def forget(self) -> None:
        """Let the errors that were recorded be recorded again."""
        self._recorder = None

    def watch_formatting(self, traceback: ModuleType) -> Undo:
        original = traceback.TracebackException.__init__

        @functools.wraps(original)
        def __init__(summary: Any, exc_type: Any, exc_value: Any, *args: Any, **kwargs: Any) -> None:
            _cut_own_frames(exc_value)
            original(summary, exc_type, exc_value, *args, **kwargs)
            if kwargs.get("_seen") is None:  # else it is a link of a chain, which is recorded as a whole
                self.record(exc_value, is_uncaught=False)

        traceback.TracebackException.__init__ = __init__
        return lambda: setattr(traceback.TracebackException, "__init__", original)

    def watch_threads(self, threading: ModuleType) -> Undo:
        original = threading.excepthook

        def excepthook(arguments: Any) -> None:
            original(arguments)
            self.record(arguments.exc_value, is_uncaught=False)

        threading.excepthook = excepthook  # type: ignore[attr-defined]
        return lambda: setattr(threading, "excepthook", original)

    def watch_uncaught(self) -> None:
        original = sys.excepthook

        def excepthook(kind: Any, error: Any, traceback: Any) -> None:
            _cut_own_frames(error)
            original(kind, error, traceback)
            self._has_seen_end = True
            self.record(error, is_uncaught=True)

        def at_exit() -> None:
            if not self._has_seen_end:  # The job may have put its own hook in place of ours.
                self.record(getattr(sys, "last_value", None), is_uncaught=True)
            if self._recorder:
                self._recorder.note_end()

        # Libraries install their hooks only while these two are the same.
        if sys.__excepthook__ is original:
            sys.__excepthook__ = excepthook
        sys.excepthook = excepthook
        atexit.register(at_exit)


def _cut_own_frames(error: Any) -> None:
    """Take out of a traceback the wrappers that an error passed on its way up, as that of a failing `import torch`."""
    with contextlib.suppress(Exception):
        kept = entry = error.__traceback__
        while entry is not None:
            path = entry.tb_frame.f_code.co_filename
            if path.startswith(PROBE_FOLDER) and entry.tb_next is not None:
                kept.tb_next = entry.tb_next
            elif not path.startswith("<frozen importlib"):  # which Python cuts itself, where no wrapper follows
                kept = entry
            entry = entry.tb_next
