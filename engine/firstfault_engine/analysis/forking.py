"""Spreads the work of a long run over forked processes, which inherit all that has been parsed and followed."""

import gc
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, count
from typing import TYPE_CHECKING, Any, TypeVar

from firstfault_engine.analysis.inputs import note_all, recording_apart

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_PROCESSES = 4  # each keeps trees of its own, and a login node is shared
SECONDS_ALONE = 0.15  # of CPU time; work that takes less is not worth a fork


def usable_processes() -> int:
    """Returns how many processes a command may use. Only on Linux is a fork both offered and safe."""
    return min(len(os.sched_getaffinity(0)), MAX_PROCESSES) if sys.platform == "linux" else 1


def in_processes(
    work: Callable[[Item], Result], items: Iterable[Item], processes: int, start: float | None = None
) -> Iterator[Result]:
    """Yields `work(item)` for each item, in order. An item is taken only when a process is free for it.

    Items and results are pickled, and whatever else `work` changes may be lost, except the record of its inputs.
    What a process fails to do is done here. `start` is the CPU time at which the job began that this is a part of.
    """
    waiting, start = iter(items), time.process_time() if start is None else start
    for item in waiting:
        if processes > 1 and time.process_time() - start >= SECONDS_ALONE:
            workers: dict[Connection, int] = {}
            try:
                with suppress(OSError):  # a limit on processes or memory
                    for _ in range(processes):
                        _fork(work, workers)
                yield from _shared_out(work, chain([item], waiting), list(workers))
            finally:
                _end(workers)
        else:
            yield work(item)


def _shared_out(work: Callable[[Item], Result], items: Iterator[Item], idle: "list[Connection]") -> Iterator[Result]:
    from multiprocessing.connection import wait

    numbered = enumerate(items)
    busy: dict[Any, tuple[int, Item]] = {}
    done: dict[int, Result] = {}
    for turn in count():
        while turn not in done:
            while idle and (task := next(numbered, None)):
                busy[connection := idle.pop()] = task
                with suppress(OSError):  # it has ended, which shows below
                    connection.send(task[1])
            if not busy:
                yield from (work(item) for _, item in numbered)
                return
            ready: Any = wait(list(busy))[0]
            number, item = busy.pop(ready)
            try:
                done[number], inputs = ready.recv()
            except (EOFError, OSError):
                done[number] = work(item)
            else:
                note_all(inputs)
                idle.append(ready)
        yield done.pop(turn)


def _fork(work: Callable[[Any], object], workers: "dict[Connection, int]") -> None:
    """Adds a process that answers items until this one ends it or is gone. Ctrl-C never reaches it."""
    from multiprocessing.connection import Pipe

    ours, theirs = Pipe()
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        if pid := os.fork():
            workers[ours] = pid
            return
        try:
            for connection in (ours, *workers):
                connection.close()
            gc.freeze()  # a collection would copy each page that it looks at
            while True:
                with recording_apart() as inputs:
                    result = work(theirs.recv())
                theirs.send((result, inputs))
        finally:
            os._exit(0)
    finally:
        theirs.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)


def _end(workers: "dict[Connection, int]") -> None:
    for connection, pid in workers.items():
        with suppress(ProcessLookupError, ChildProcessError):  # where SIGCHLD is ignored, the system has reaped it
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        connection.close()
