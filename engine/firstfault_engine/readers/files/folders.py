"""Finds the inputs among the paths that the user named, and in the folders among them."""

import os
import re
import stat
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from firstfault_engine.errors import InputError
from firstfault_engine.readers.files import kinds
from firstfault_engine.readers.files.documents import TRAINER_STATE
from firstfault_engine.readers.files.kinds import CHECKPOINT_FOLDER, TOOL_FOLDERS, Kind, kind_of
from firstfault_engine.readers.files.problems import Unreadable
from firstfault_engine.readers.files.streams import Stream, decompressed
from firstfault_engine.readers.text.cleaning import decode, tidy

MAX_FILES = 50_000  # logs of one job
MAX_ENTRIES = 1_000_000  # files and folders looked at


class Found:
    def __init__(self) -> None:
        self.files: dict[Path, Kind] = {}  # in natural order; checkpoint folders too
        self.named: set[Path] = set()  # by the user, so that a problem with one is an error
        self.problems: dict[Path, OSError] = {}
        self._visited: set[tuple[int, int]] = set()

    def of_kind(self, *kinds: Kind) -> list[Path]:
        return [path for path, kind in self.files.items() if kind in kinds]

    def is_new(self, status: os.stat_result) -> bool:
        """False for what a link has led to before."""
        identity = (status.st_dev, status.st_ino)
        if status.st_ino and identity in self._visited:
            return False
        self._visited.add(identity)
        refuse_too_many(0, len(self._visited))
        return True


def find_inputs(paths: Sequence[Path]) -> Found:
    """Raises InputError for a named path that cannot be opened."""
    found = Found()
    for path in paths:
        try:
            status = path.stat()
            if stat.S_ISDIR(status.st_mode):
                os.scandir(path).close()
                _walk(path, found)
            elif found.is_new(status):
                # A pipe can be read only once.
                found.files[path] = _kind_of_file(path, True) if stat.S_ISREG(status.st_mode) else Kind.LOG
                found.named.add(path)
        except (OSError, ValueError) as error:
            raise InputError(f"{name_of(path)}: {reason_of(error)}") from error
    refuse_too_many(len(found.of_kind(Kind.LOG)))
    return found


def refuse_too_many(logs: int, entries: int = 0) -> None:
    if logs > MAX_FILES or entries > MAX_ENTRIES:
        raise InputError(f"more than {MAX_FILES:,} logs or {MAX_ENTRIES:,} files: name the folder of one job")


def name_of(path: Path | str) -> str:
    """A path as a report shows it."""
    try:  # Python keeps the bytes that its locale cannot decode
        return tidy(decode(str(path).encode(errors="surrogateescape")))
    except UnicodeEncodeError:
        return tidy(str(path))


def reason_of(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error)).lower()


def natural_order(path: Path | str) -> list[tuple[str, int]]:
    """A sort key that puts rank2 before rank10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]{0,18})", str(path))]


def _walk(root: Path, found: Found) -> None:
    pending = [root]
    links: deque[Path] = deque()  # followed last, so that a run keeps its own name and not that of `latest-run`
    while pending or links:
        path = pending.pop() if pending else links.popleft()
        try:
            status = path.stat()
            if not found.is_new(status):
                continue
            if stat.S_ISDIR(status.st_mode):
                children: list[Path] = []
                for child in sorted(_children(path, path is root, found), key=natural_order):
                    (links if os.path.islink(child) else children).append(child)
                pending += reversed(children)
            else:
                found.files[path] = _kind_of_file(path, False) if stat.S_ISREG(status.st_mode) else Kind.OTHER
        except OSError as error:
            found.problems[path] = error


def _children(folder: Path, is_root: bool, found: Found) -> list[Path]:
    if not is_root and folder.name in TOOL_FOLDERS:
        return []
    names = os.listdir(folder)
    if CHECKPOINT_FOLDER.fullmatch(folder.name):
        logs = [name for name in names if kinds.is_log_in_checkpoint(folder.name, name)]
        if not logs or any(map(kinds.is_weights, names)):
            found.files[folder] = Kind.CHECKPOINT
            names = [*logs, *{TRAINER_STATE}.intersection(names)]
    if not is_root and ("pyvenv.cfg" in names or "conda-meta" in names):
        return []
    return [folder / name for name in names if not name.startswith(".")]


def _kind_of_file(path: Path, is_named: bool) -> Kind:
    def read_head() -> bytes:
        with path.open("rb") as file:
            return decompressed(Stream.of(file)).head

    if is_named:
        with path.open("rb") as file:
            if kinds.is_named_checkpoint(path.name, file.read(300)):
                return Kind.CHECKPOINT
    try:
        return kind_of(str(path), is_named, read_head)
    except Unreadable:
        return Kind.LOG  # reading it says what is wrong with it
