"""Feeds growing files and pipes to a Watch."""

import io
import os
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from firstfault.api.follow.watch import Watch
from firstfault_engine.errors import InputError
from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.readers.files.encodings import is_binary
from firstfault_engine.readers.files.folders import find_inputs, name_of, reason_of
from firstfault_engine.readers.files.kinds import Kind, can_grow

READ_BYTES = 1024**2
RESCAN_SECONDS = 1.0

_HEAD_BYTES = 256
_ROTATED = lazy_pattern(r"[.-][\d_-]+$")


@dataclass(slots=True)
class _Position:
    inode: int = 0
    offset: int = 0
    head: bytes = b""  # shows that a file was rewritten, even if it has grown past the offset since
    is_binary: bool = False


class GrowingFiles:
    """Reads what is added to files. Each is opened anew: a job may have more than a process may hold open."""

    def __init__(self, paths: Sequence[Path], watch: Watch) -> None:
        self.is_behind = True
        self._watch = watch
        found = find_inputs([Path(path) for path in paths])
        self._folders = [Path(path) for path in paths if Path(path).is_dir()]
        self._named = found.named
        for path in found.named:
            if not path.is_file() or not can_grow(path.name) or found.files[path] is Kind.CHECKPOINT:
                raise InputError(f"{name_of(path)} cannot be followed: only plain text files can, or one pipe")
        logs = found.of_kind(Kind.LOG, Kind.CONFIG)
        self._positions = {path: _Position() for path in logs if can_grow(path.name)}
        self._next_scan = time.monotonic() + RESCAN_SECONDS

    def read(self, wait: float) -> bool:
        if not self.is_behind:
            time.sleep(wait)
        if time.monotonic() >= self._next_scan:
            self._find_new_files()
        self.is_behind = False
        for path, position in self._positions.items():
            # A file that is gone may be back after its rotation.
            with suppress(OSError):
                self._read_file(path, position)
        return True

    def _find_new_files(self) -> None:
        started = time.monotonic()
        with suppress(InputError):
            for path in find_inputs([folder for folder in self._folders if folder.is_dir()]).of_kind(Kind.LOG):
                is_rotated_copy = path.with_name(_ROTATED.sub("", path.name) or path.name) in self._positions
                if can_grow(path.name) and not is_rotated_copy:
                    self._positions[path] = _Position()
        self._next_scan = started + max(RESCAN_SECONDS, 20 * (time.monotonic() - started))

    def _read_file(self, path: Path, position: _Position) -> None:
        status = path.stat()
        if position.is_binary or (status.st_ino, status.st_size) == (position.inode, position.offset):
            return
        name = name_of(path)
        with path.open("rb") as file:
            is_replaced = status.st_ino != position.inode
            if position.offset and (
                is_replaced or status.st_size < position.offset or file.read(len(position.head)) != position.head
            ):
                if is_replaced:
                    self._read_rest_of_rotated(path, position)
                self._watch.restart(name)
                position.offset = 0
            file.seek(position.offset)
            data = file.read(READ_BYTES)
        if not position.offset:
            position.inode, position.head = status.st_ino, data[:_HEAD_BYTES]
            position.is_binary = len(data) > 3 and is_binary(data)
            if position.is_binary and self._named == set(self._positions) and len(self._named) == 1:
                raise InputError(f"{name} is a binary file, not a log")
        if not position.is_binary:
            position.offset += len(data)
            self._watch.feed(name, data, len(self._positions))
            self.is_behind |= len(data) == READ_BYTES

    def _read_rest_of_rotated(self, path: Path, position: _Position) -> None:
        for sibling in path.parent.iterdir():
            with suppress(OSError):
                if sibling.stat().st_ino == position.inode and sibling.is_file():
                    with sibling.open("rb") as file:
                        file.seek(position.offset)
                        while data := file.read(READ_BYTES):
                            self._watch.feed(name_of(path), data)
                    return


class Pipe:
    """Reads a pipe. A thread does the waiting, since not every system can poll a pipe."""

    def __init__(self, stream: BinaryIO, name: str, watch: Watch) -> None:
        self.is_behind = False
        self._name, self._watch = name, watch
        self._is_empty = True
        self._chunks: queue.Queue[bytes | OSError] = queue.Queue(maxsize=16)
        threading.Thread(target=self._pump, args=(stream,), daemon=True).start()

    def read(self, wait: float) -> bool:
        """Feeds the next chunk to the watch. Returns False once the writer has closed its end."""
        try:
            chunk = self._chunks.get(timeout=wait)
        except queue.Empty:
            return True
        if isinstance(chunk, OSError):
            raise InputError(f"{self._name}: {reason_of(chunk)}") from chunk
        if self._is_empty and not chunk:
            raise InputError(f"{self._name} is empty")
        if self._is_empty and len(chunk) > 3 and is_binary(chunk):
            raise InputError(f"{self._name} is binary, not a log")
        self._is_empty = False
        self._watch.feed(self._name, chunk)
        return bool(chunk)

    def _pump(self, stream: BinaryIO) -> None:
        try:
            while chunk := _read_some(stream):
                self._chunks.put(chunk)
            self._chunks.put(b"")
        except OSError as error:
            self._chunks.put(error)


def _read_some(stream: BinaryIO) -> bytes:
    try:
        # Not through the stream's buffer: a thread that waits there holds a lock that the interpreter needs to exit.
        return os.read(stream.fileno(), READ_BYTES)
    except (io.UnsupportedOperation, ValueError):
        return b"" if stream.closed else stream.read(READ_BYTES)
