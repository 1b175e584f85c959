"""A cache of a folder of TOML files as JSON lines: parsing and checking them takes many times as long as reading it."""

import json
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from firstfault_engine.catalogue.entries import Listing
from firstfault_engine.model.base import Model
from firstfault_engine.model.entry import Entry

_Record = TypeVar("_Record", bound=Model)
_Loaded = TypeVar("_Loaded")


def read_cached(
    folder: Path, cache_folder: Path | None, model: type[_Record], read: Callable[[list[Path]], list[_Record]]
) -> list[_Record]:
    """Returns `read([folder])`."""

    def dump() -> list[str]:
        # Empty lists are stored too: pydantic would deep-copy the default of each.
        return [record.model_dump_json(exclude_none=True) for record in read([folder])]

    return _cached(folder, cache_folder, dump, lambda lines: list(map(model.model_validate_json, lines)))


def list_cached(folder: Path, cache_folder: Path | None, read: Callable[[list[Path]], list[Entry]]) -> list[Listing]:
    """Returns the listings of `read([folder])`. Only the first line is parsed here, which has their keys."""

    def dump() -> list[str]:
        entries = read([folder])
        keys = [(each.id, each.literals, each.signals) for each in map(Listing.of, entries)]
        # With only what its file states, a line stays valid as long as the file does.
        return [json.dumps(keys), *(entry.model_dump_json(exclude_unset=True) for entry in entries)]

    def load(lines: list[bytes]) -> list[Listing]:
        return [
            Listing(entry_id, literals, signals, partial(Entry.model_validate_json, line))
            for (entry_id, literals, signals), line in zip(json.loads(lines[0]), lines[1:], strict=True)
        ]

    return _cached(folder, cache_folder, dump, load)


def _cached(
    folder: Path, cache_folder: Path | None, dump: Callable[[], list[str]], load: Callable[[list[bytes]], _Loaded]
) -> _Loaded:
    """Returns `load` of the lines that `dump` makes of the folder, now or in an earlier run.

    The cache starts with a checksum of itself and of the files' content, as installers do not keep their times.
    """
    if cache_folder is None:
        return load([line.encode() for line in dump()])
    cache = cache_folder / f"{folder.name}-{zlib.crc32(os.fsencode(folder)):08x}.jsonl"
    digest = _digest(folder)
    with suppress(OSError, ValueError), cache.open("rb") as file:  # a missing or damaged cache is only slow
        checksum, *lines = file
        if checksum == _checksum(lines, digest):
            return load(lines)
    lines = [f"{line}\n".encode() for line in dump()]
    if _digest(folder) == digest:
        _store(cache, b"".join([_checksum(lines, digest), *lines]))
    return load(lines)


def toml_files(path: Path) -> list[Path]:
    """The file itself, or the TOML files under a folder."""
    return [Path(name) for name in _toml_names(path) if os.path.isfile(name)] if path.is_dir() else [path]


def _toml_names(folder: Path) -> list[str]:
    return sorted(
        f"{parent}{os.sep}{name}"
        for parent, _, names in os.walk(folder)
        for name in names
        if name.endswith(".toml") and not name.startswith(".")
    )


def _digest(folder: Path) -> int:
    digest = 0
    for name in _toml_names(folder):
        digest = zlib.crc32(b"\0", digest)
        with suppress(OSError):  # read_entries names an unreadable file
            file = os.open(name, os.O_RDONLY)  # making a file object takes as long as reading one of these
            try:
                while chunk := os.read(file, 65536):
                    digest = zlib.crc32(chunk, digest)
            finally:
                os.close(file)
    return digest


def _checksum(lines: list[bytes], digest: int) -> bytes:
    for line in lines:
        digest = zlib.crc32(line, digest)
    return b"%d\n" % digest


def _store(cache: Path, content: bytes) -> None:
    unfinished = cache.with_suffix(f".{os.getpid()}.tmp")
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(content)
        unfinished.replace(cache)
    except OSError:  # a read-only or full home folder is common on clusters
        with suppress(OSError):
            unfinished.unlink()
