"""Reads what a command adds to the file that its output was sent to."""

import glob
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from firstfault.api.terminal.redirections import Target
from firstfault_engine.readers.files.encodings import Transcoder, is_binary

READ_BYTES = 1024**2
LATE_SECONDS = 5.0  # by which we may hear of a command after it has started


class OutputFile:
    """To be made as the command starts, since only what comes after that is its own."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.path: Path | None = None  # once some of it has been read
        self.is_replaced = False  # by a later command's output
        self._started = time.time()
        self._before = self._files()
        self._offset = 0
        self._is_binary = False
        self._transcoder = Transcoder()
        self._open_line = b""

    def read(self, is_last: bool = False, may_be_missed: bool = False) -> Iterator[str]:
        """Yields the whole lines that are new, and at last the rest.

        With `may_be_missed`, a file that has not changed is read whole, if it was written just before we first looked.
        """
        self.path = self.path or self._find(is_last and not self.target.is_appended, may_be_missed)
        if self.path is None or self._is_binary:
            return
        with suppress(OSError), self.path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            self.is_replaced |= size < self._offset
            file.seek(self._offset)
            while self._offset < size and not self.is_replaced and (data := file.read(READ_BYTES)):
                if not self._offset and len(data) > 3 and is_binary(data):
                    self._is_binary = True
                    return
                self._offset += len(data)
                data = self._open_line + self._transcoder.to_utf8(data)
                end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 if len(data) < 2 * READ_BYTES else len(data)
                self._open_line = data[end:]
                yield data[:end].decode(errors="replace")
        if is_last and self._open_line:
            yield self._open_line.decode(errors="replace") + "\n"
            self._open_line = b""

    def _find(self, is_rewritten: bool, may_be_missed: bool) -> Path | None:
        files = self._files()
        # The shell makes or empties the file at once, and a job may print nothing for long, while another file grows.
        files = {name: state for name, state in files.items() if self._is_fresh(name, *state)} or files
        written = [name for name, state in files.items() if state != self._before.get(name) and state[0]]
        if len(written) == 1 and self.target.is_appended:
            self._offset = self._before.get(written[0], (0, 0))[0]
        elif not written and (is_rewritten or may_be_missed):
            written = [name for name, (_, changed) in files.items() if changed > self._started - LATE_SECONDS]
        return Path(written[0]) if len(written) == 1 else None

    def _is_fresh(self, name: str, size: int, changed: float) -> bool:
        """Whether it was made or emptied as the command started, or since."""
        size_before = self._before.get(name, (0, 0))[0]
        return changed > self._started - LATE_SECONDS and (not size_before or size < size_before)

    def _files(self) -> dict[str, tuple[int, float]]:
        """Returns the size and time of each file that the target may be. A named pipe would block, and is none."""
        files = {}
        with suppress(OSError, ValueError):
            for name in filter(os.path.isfile, glob.glob(self.target.pattern)):
                status = os.stat(name)
                files[name] = status.st_size, status.st_mtime
        return files
