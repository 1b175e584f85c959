"""Reads the tensors of one file, a piece at a time."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from firstfault_engine.model.checkpoint import BadValues, StoredTensor
from firstfault_engine.readers.checkpoints.formats.distributed import distributed_layouts
from firstfault_engine.readers.checkpoints.formats.floats import FORMATS, count_bad
from firstfault_engine.readers.checkpoints.formats.layout import CutShort, Layout, NotReadable
from firstfault_engine.readers.checkpoints.formats.safetensors import safetensors_layouts
from firstfault_engine.readers.checkpoints.formats.torch_files import legacy_layouts, zip_layouts
from firstfault_engine.readers.files.folders import name_of
from firstfault_engine.readers.files.kinds import LEGACY_TORCH, SAFETENSORS

PIECE_BYTES = 256 * 1024  # stays in the processor's cache
MAX_REREADS = 64  # times the file's size, for views that overlap


def scan_file(path: Path, advance: Callable[[int], None]) -> Iterator[StoredTensor]:
    """Yields each tensor of floats, and tells `advance` of the bytes read. Raises NotReadable or OSError."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        layouts = distributed_layouts(path, file, size) if path.suffix == ".distcp" else _layouts(file, size)
        distinct = {layout._replace(name=""): layout for layout in reversed(layouts)}  # tied weights come once
        if sum(each.extent * FORMATS[each.dtype].width for each in distinct) > MAX_REREADS * max(size, 2**24):
            raise NotReadable("has too many tensors that overlap to be read")
        for number, layout in enumerate(layouts, 1):
            if distinct[layout._replace(name="")] is layout:
                bad = _count(file, layout, [(0, layout.extent)], advance)
                if any(bad) and layout.size < layout.extent:  # they may lie in its gaps
                    bad = _count(file, layout, layout.runs(), lambda _: None)
                name = "".join(filter(str.isprintable, layout.name[-300:]))
                yield StoredTensor(name_of(path), number, name or "(unnamed)", layout.dtype, layout.size, bad)


def _layouts(file: BinaryIO, size: int) -> list[Layout]:
    head = file.read(64)
    file.seek(0)
    if SAFETENSORS.match(head):
        return safetensors_layouts(file, size)
    if len(head) < 64 and not (head.strip() and head.isascii() and head.decode().strip().isprintable()):
        raise CutShort(f"is cut short: it has {size} bytes" if size else "is empty")
    if head.startswith(b"PK\x03\x04"):
        return zip_layouts(file, size)
    if LEGACY_TORCH.match(head):
        return legacy_layouts(file, size)
    if head.startswith(b"version https://git-lfs"):
        raise NotReadable("is a Git LFS pointer, and not the checkpoint: run `git lfs pull`")
    if not head.strip(b"\0"):
        raise CutShort("starts with zeros: it was never written in full")
    raise NotReadable("is neither a safetensors file nor one of `torch.save`")


def _count(
    file: BinaryIO, layout: Layout, runs: Iterable[tuple[int, int]], advance: Callable[[int], None]
) -> BadValues:
    form, total = FORMATS[layout.dtype], BadValues()
    for offset, length in runs:
        file.seek(layout.start + offset * form.width)
        for left in range(length * form.width, 0, -PIECE_BYTES):
            data = file.read(min(left, PIECE_BYTES))
            if len(data) < min(left, PIECE_BYTES):
                raise CutShort("is cut short")
            if any(bad := count_bad(data, form)):
                total = BadValues(*map(sum, zip(total, bad, strict=True)))
            advance(len(data))
    return total
