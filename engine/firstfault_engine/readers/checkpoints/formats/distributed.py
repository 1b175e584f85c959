"""torch's distributed checkpoint: `.distcp` files of `torch.save`'s archives in a row, and `.metadata`, their index."""

import io
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

from firstfault_engine.readers.checkpoints.formats.inert_pickle import StandIn, load_inert
from firstfault_engine.readers.checkpoints.formats.layout import CutShort, Layout, NotReadable, sizes_of
from firstfault_engine.readers.checkpoints.formats.torch_files import zip_layouts

_BAD_INDEX = "has a .metadata beside it that is damaged, or of an unknown version"


class _Part(NamedTuple):
    name: str
    offset: int
    length: int


def distributed_layouts(path: Path, file: BinaryIO, size: int) -> list[Layout]:
    """Returns the shards of tensors of floats that one `.distcp` file holds."""
    index = path.with_name(".metadata")
    if not index.is_file():
        raise CutShort("is cut short: the .metadata that is written last is missing")
    layouts = []
    parts = _parts(index, index.stat().st_mtime_ns).get(path.name, ())
    if any(part.offset + part.length > size for part in parts):
        raise CutShort("is cut short")
    if sum(part.length for part in parts) > size:
        raise NotReadable(_BAD_INDEX)
    for name, offset, length in parts:
        for layout in zip_layouts(cast(BinaryIO, _Window(file, offset, length)), length):
            layouts.append(layout._replace(name=f"{name}.{layout.name}".rstrip("."), start=offset + layout.start))
    return layouts


@lru_cache(maxsize=1)
def _parts(index: Path, modified: int) -> dict[str, list[_Part]]:
    """Returns the parts of each file. `modified` only keeps the cache fresh."""
    parts: dict[str, list[_Part]] = {}
    with index.open("rb") as file:
        metadata = load_inert(file)
    try:
        stored = _fields(metadata)["storage_data"].items
        for key, place in zip(map(_fields, stored[::2]), map(_fields, stored[1::2]), strict=True):
            part = _Part(key["fqn"][-300:].strip(), *sizes_of([place["offset"], place["length"]]))
            parts.setdefault(place["relative_path"][:300].strip(), []).append(part)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise NotReadable(_BAD_INDEX) from None
    if not all(index.with_name(name).exists() for name in parts if name.endswith(".distcp") and "/" not in name):
        raise CutShort("is of a checkpoint that is cut short: another rank's file is missing")
    return parts


def _fields(instance: object) -> dict[str, Any]:
    items = cast(StandIn, instance).arguments[-1].items[:64]
    return {key: value for key, value in zip(items[::2], items[1::2], strict=True) if isinstance(key, str)}


class _Window(io.RawIOBase):
    """A stretch of a file, as a file of its own."""

    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self._file, self._start, self._end = file, start, start + length
        file.seek(start)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        base = (self._start, self._file.tell(), self._end)[whence]
        return self._file.seek(max(base + offset, self._start)) - self._start

    def read(self, size: int = -1) -> bytes:
        left = max(self._end - self._file.tell(), 0)
        return self._file.read(left if size < 0 else min(size, left))
