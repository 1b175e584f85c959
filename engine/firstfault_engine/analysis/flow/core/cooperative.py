"""Makes deeply recursive work interruptible.

A generator cannot yield from the depth of the interpreter, so the work gets a stack of its own: a thread that takes
turns with its caller. Only one of the two runs at any time, so nothing that they share needs a lock.
"""

import threading
from collections.abc import Callable, Generator
from queue import SimpleQueue

from firstfault_engine.analysis.pausing import current_pause

Pause = Callable[[], None]


class _Abandoned(BaseException):
    """Unwinds work that nobody waits for. It is no Exception, so that the work does not catch it."""


def in_turns(work: Callable[[Pause], object]) -> Generator[None, None, None]:
    """Yields whenever `work` calls the function that it is given, and raises what it raises. Closing this ends it."""
    may_go_on: SimpleQueue[bool] = SimpleQueue()
    stops: SimpleQueue[BaseException | bool] = SimpleQueue()  # whether the work is done, or how it failed

    def pause() -> None:
        stops.put(False)
        if not may_go_on.get():
            raise _Abandoned

    def run() -> None:
        current_pause.set(pause)
        try:
            work(pause)
            stops.put(True)
        except _Abandoned:
            pass
        except BaseException as error:
            stops.put(error)

    threading.Thread(target=run, name="firstfault-flow", daemon=True).start()
    try:
        while (stop := stops.get()) is False:
            yield
            may_go_on.put(True)
    finally:
        may_go_on.put(False)
    if isinstance(stop, BaseException):
        raise stop


def never_pause() -> None:
    pass
