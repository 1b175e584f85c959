"""Sends a record of each exception that the job shows."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from firstfault_probe.channel import Channel
from firstfault_probe.crash.frames import Data, Entry, calls_of, chain_of, place
from firstfault_probe.crash.observations import observations
from firstfault_probe.crash.state import crash_state, has_device_failed, message_of
from firstfault_probe.crash.statements import has_reached_loop, is_scripts_end
from firstfault_probe.files import is_users

MAX_REPEATS = 3  # different messages of a caught error that are recorded from one place
MAX_MESSAGE_CHARACTERS = 200
MAX_TRACEBACK_CHARACTERS = 50_000


class Recorder:
    def __init__(self, channel: Channel, count_passes: Callable[[], int | None]) -> None:
        self._channel = channel
        self._count_passes = count_passes
        self._messages: dict[int, set[str]] = {}  # by the error's key
        self._last_shown: dict[int, int] = {}  # likewise, the count of training at that time
        self._busy = threading.local()

    def record(self, error: BaseException, is_uncaught: bool) -> list[Data]:
        """Send the records of an error and of those that led to it, and return them."""
        if getattr(self._busy, "is_set", False) or not self._channel.is_open:
            return []
        self._busy.is_set = True
        try:
            chain = list(chain_of(error))
            self._last_shown[_key(*chain[0])] = self._count_training()
            due = [
                (each, entries) for each, entries in chain if entries and (is_uncaught or self._is_new(each, entries))
            ]
            is_device_lost = bool(due) and has_device_failed([message_of(each) for each, _ in chain])
            records = [_record(each, entries, is_uncaught, is_device_lost) for each, entries in due]
            if is_uncaught and records and all(_has_plain_message(each) for each, _ in chain):
                text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
                records[0].update(traceback=text[-MAX_TRACEBACK_CHARACTERS:], time=time.time())
        finally:
            self._busy.is_set = False
        for record in records:
            self._channel.send("state", "exception", **record)
        return records

    def note_end(self) -> None:
        """Say after which errors the process trained on. Buffered steps seem to come after them all."""
        keys = [key for key, count in list(self._last_shown.items()) if count < self._count_training()]
        if self._count_training() and self._channel.is_open:
            self._channel.send("state", "trained", pid=os.getpid(), after=keys)

    def _count_training(self) -> int:
        """Without the loop's count, an evaluation that lacks `no_grad` passes for training."""
        return _count_nodes() if (passes := self._count_passes()) is None else passes

    def _is_new(self, error: BaseException, entries: list[Entry]) -> bool:
        """A job may log the same error at every step, for days."""
        messages, message = self._messages.setdefault(_key(error, entries), set()), _headline(error)
        if message in messages or len(messages) >= MAX_REPEATS:
            return False
        messages.add(message)
        return True


def _key(error: BaseException, entries: list[Entry]) -> int:
    """What the repeats of an error share."""
    return hash((type(error).__name__, *((frame.f_code.co_filename, line) for frame, line in entries)))


def _record(error: BaseException, entries: list[Entry], is_uncaught: bool, is_device_lost: bool) -> Data:
    record: Data = {
        "type": type(error).__name__,
        "message": _headline(error),
        "lines": [place(frame.f_code, line) for frame, line in entries],
        "catch": "uncaught" if is_uncaught else _catch(entries),
        "pid": os.getpid(),
        "key": _key(error, entries),
        "worker": _loader_worker(),
        "python": sys.executable,
        "state": crash_state(error, calls_of(entries), is_device_lost),
    }
    with contextlib.suppress(Exception):
        record["observations"] = observations(record["state"])
    return record


def _catch(entries: list[Entry]) -> str:
    """How it was caught. docs/run.md explains the values."""
    code, line = entries[0][0].f_code, entries[0][1]
    if not is_users(code.co_filename):
        return "caught"
    has_left_loop = any(_has_looped(*each) for each in entries)
    # A `try` around all of a script's work only hides the crash.
    if code.co_name != "<module>" or is_scripts_end(code.co_filename, line):
        return "left-loop" if has_left_loop else "caught"
    if _count_nodes():
        return "handled"
    if not has_left_loop:
        return "handled-in-set-up"
    return "handled-in-order" if _is_unbuffered(sys.stdout) else "handled"


def _has_looped(frame: FrameType, line: int) -> bool:
    return is_users(frame.f_code.co_filename) and has_reached_loop(frame.f_code, line)


def _is_unbuffered(stream: object) -> bool:
    return type(stream) is io.TextIOWrapper and (stream.line_buffering or stream.write_through)


def _count_nodes() -> int:
    """How many operations autograd has recorded in this thread."""
    count = getattr(sys.modules.get("torch._C._autograd"), "_get_sequence_nr", None)
    return int(count()) if count else 0


def _has_plain_message(error: BaseException) -> bool:
    """Whether it can be printed without running the job's code."""
    code = getattr(type(error).__str__, "__code__", None)
    return all(type(each) in (str, int) for each in error.args) and not (code and is_users(code.co_filename))


def _headline(error: BaseException) -> str:
    return message_of(error).strip().partition("\n")[0][:MAX_MESSAGE_CHARACTERS]


def _loader_worker() -> int | None:
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    worker = get_worker_info and get_worker_info()
    return int(worker.id) if worker else None
