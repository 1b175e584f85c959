"""Passes a job's output on unchanged, and hands a copy to a listener.

Only the output is rerouted. The job keeps our standard input, terminal and process group, so keys, prompts and job
control reach it without us.
"""

import contextlib
import errno
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

STDOUT, STDERR = 1, 2
CHUNK_BYTES = 64 * 1024
LINGER_SECONDS = 0.25  # for the job's helpers, such as a `tee`, to finish
MAX_PIPE_BYTES = 1024**2  # the most that the job can have left unread

Listener = Callable[[int, bytes], None]  # gets the destination and the bytes


class _Route:
    """A pipe to one destination, or a pseudo-terminal where that is a terminal."""

    def __init__(self, destination: int) -> None:
        self.destination = destination
        self.is_open = True
        self.is_waiting = False  # for the job to write
        self.passed = 0  # bytes
        self.file = open(destination, "wb", buffering=0, closefd=False)  # noqa: SIM115 - a Windows console needs this
        self.is_terminal = sys.platform != "win32" and os.isatty(destination)
        self.reading, self.writing = _terminal_like(destination) if self.is_terminal else os.pipe()
        self.copy_size()

    def fileno(self) -> int:
        return self.reading

    def copy_size(self) -> None:
        if sys.platform != "win32" and self.is_terminal and self.is_open:
            import fcntl
            import termios

            with contextlib.suppress(OSError):
                size = fcntl.ioctl(self.destination, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(self.reading, termios.TIOCSWINSZ, size)

    def close(self) -> None:
        self.is_open = False
        os.close(self.reading)


class Relay:
    def __init__(self, listener: Listener) -> None:
        self.write_error: OSError | None = None  # the first that lost some output, such as a full disk
        self.has_lost_reader = False  # as in `| head`
        self._listener = listener
        # One route for both keeps their order, which two could not.
        self.is_shared = _is_on_console() if sys.platform == "win32" else os.path.sameopenfile(STDOUT, STDERR)
        self._routes = [_Route(STDOUT)] if self.is_shared else [_Route(STDOUT), _Route(STDERR)]
        self.stdout, self.stderr = self._routes[0].writing, self._routes[-1].writing  # for the job
        self._threads: list[threading.Thread] = []
        self._ended, self._end = os.pipe()

    @property
    def environment(self) -> dict[str, str]:
        """What makes Python write to a pipe as it would to the Windows console that the pipe stands for."""
        is_console = sys.platform == "win32" and (os.isatty(STDOUT) or os.isatty(STDERR))
        return {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"} if is_console else {}

    def start(self) -> None:
        """Call it once the job has its ends."""
        for route in self._routes:
            os.close(route.writing)
        if sys.platform == "win32":  # where pipes cannot be selected
            self._threads = [
                threading.Thread(target=self._pass_all, args=(each,), daemon=True) for each in self._routes
            ]
        else:
            self._threads = [threading.Thread(target=self._pass_in_order, daemon=True)]
        for thread in self._threads:
            thread.start()

    def copy_size(self) -> None:
        for route in self._routes:
            route.copy_size()

    def finish(self) -> None:
        """Returns once all that the ended job wrote has been passed on."""
        os.close(self._end)
        if sys.platform == "win32":
            for route, thread in zip(self._routes, self._threads, strict=True):
                _await_last_output(route, thread)
        else:
            self._threads[0].join()
        os.close(self._ended)

    def _pass_all(self, route: _Route) -> None:
        while route.is_open:
            self._pass(route)

    def _pass_in_order(self) -> None:
        """Standard output first, which Python flushes just before it prints a traceback."""
        while self._ended not in (ready := self._wait([self._ended], None)):
            for route in ready:
                self._pass(route)
        deadline, late = time.monotonic() + LINGER_SECONDS, 0
        while self._open_routes and (late < 2 * MAX_PIPE_BYTES or time.monotonic() < deadline):
            if not (ready := self._wait([], max(deadline - time.monotonic(), 0))):
                break
            late += sum(map(self._pass, ready))
        for route in self._open_routes:
            _leave_to_cat(route)

    @property
    def _open_routes(self) -> list[_Route]:
        return [route for route in self._routes if route.is_open]

    def _wait(self, others: list[int], seconds: float | None) -> list[Any]:
        watched: list[Any] = [*self._open_routes, *others]
        return select.select(watched, [], [], seconds)[0]

    def _pass(self, route: _Route) -> int:
        route.is_waiting = True
        try:
            data = os.read(route.reading, CHUNK_BYTES)
        except OSError:  # how Linux ends a pseudo-terminal
            data = b""
        route.is_waiting, route.passed = False, route.passed + len(data)
        if not data:
            route.close()
            return 0
        try:
            _write_all(route, data)
        except OSError as error:
            # The reader or the terminal is gone, and the job's next write must find that out. Windows says EINVAL.
            if error.errno in (errno.EPIPE, errno.EINVAL, errno.ECONNRESET) or route.is_terminal:
                self.has_lost_reader = True
                route.close()
            else:
                self.write_error = self.write_error or error
        self._listener(route.destination, data)
        return len(data)


def _terminal_like(destination: int) -> tuple[int, int]:
    assert sys.platform != "win32"
    import termios

    reading, writing = os.openpty()
    modes = termios.tcgetattr(destination)
    modes[1] &= ~termios.OPOST  # the real terminal turns \n into \r\n
    termios.tcsetattr(writing, termios.TCSANOW, modes)
    return reading, writing


def _is_on_console() -> bool:
    return os.isatty(STDOUT) and os.isatty(STDERR)


def _write_all(route: _Route, data: bytes) -> None:
    while data:
        written: int | None = route.file.write(data)
        if written is None:  # another program has made it non-blocking
            select.select([], [route.destination], [])
        data = data[written or 0 :]


def _await_last_output(route: _Route, thread: threading.Thread) -> None:
    """A process that the job left running holds the pipe open, so a silence must do for its end."""
    limit, passed = route.passed + MAX_PIPE_BYTES, -1
    while thread.is_alive() and route.passed < limit and (route.passed != passed or not route.is_waiting):
        passed = route.passed
        thread.join(LINGER_SECONDS)


def _leave_to_cat(route: _Route) -> None:
    """What the job left running, such as a TensorBoard, must neither hold up the shell nor lose its output."""
    with contextlib.suppress(OSError):
        # In our session a hang-up would end it, and so break the pipe of a process that was started to outlive one.
        subprocess.Popen(
            ["cat"], stdin=route.reading, stdout=route.destination, stderr=subprocess.DEVNULL, start_new_session=True
        )
    route.close()
