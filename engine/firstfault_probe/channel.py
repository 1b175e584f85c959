"""The private file to which a watched process sends its records, a line of JSON each. docs/run.md has the format."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from firstfault_probe.record import MARK, VERSION, current_rank

CHANNEL_VARIABLE = "FIRSTFAULT_RUN"  # holds the file's path
IGNORE_VARIABLE = "FIRSTFAULT_IGNORE"  # the checks that are silenced, with commas between, or "all"
DEEP_VARIABLE = "FIRSTFAULT_DEEP"
MAX_FILE_BYTES = 32 * 1024**2


class Channel:
    def __init__(self, path: str, is_followed: bool = True) -> None:
        self.path = path
        self.is_followed = is_followed  # its reader tells of each finding as it comes
        self._offset = 0  # up to which it has been read

    @property
    def is_open(self) -> bool:
        """Whether anyone will read a record. The launcher may be on another machine, or have ended."""
        size = self.size
        return size is not None and size < MAX_FILE_BYTES

    @property
    def size(self) -> int | None:
        try:
            return os.path.getsize(self.path)
        except OSError:
            return None

    def send(self, level: str, kind: str, **data: Any) -> None:
        self.append({MARK: VERSION, "level": level, "kind": kind, "rank": current_rank(), **data})

    def append(self, record: dict[str, Any]) -> None:
        """Send a record's data, such as `Record.data()`. One write keeps those of several processes apart."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(descriptor, json.dumps(record, separators=(",", ":")).encode() + b"\n")
            finally:
                os.close(descriptor)

    def read_new(self, containing: bytes = b"") -> Iterator[dict[str, Any]]:
        """Yield the whole records that have come since the last call, of those whose line has these bytes."""
        with contextlib.suppress(OSError), open(self.path, "rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n") or self._offset > 2 * MAX_FILE_BYTES:
                    return
                self._offset += len(line)
                with contextlib.suppress(ValueError, RecursionError):  # cut short by a kill or a full disk
                    if containing in line and isinstance(record := json.loads(line), dict):
                        yield record
