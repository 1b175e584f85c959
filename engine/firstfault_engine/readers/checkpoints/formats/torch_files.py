"""What `torch.save` writes: a zip archive of a pickle and its storages, or before torch 1.6, the same in a row."""

import struct
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

from firstfault_engine.readers.checkpoints.formats.floats import COMPLEX, FORMATS
from firstfault_engine.readers.checkpoints.formats.inert_pickle import PERSISTENT, StandIn, load_inert
from firstfault_engine.readers.checkpoints.formats.layout import CutShort, Layout, NotReadable, sizes_of

MAX_DEPTH = 200
MAX_NAME_CHARS = 300

# The dtype and width of each class of storage. Those of the others are bytes.
_STORAGES = {
    "Double": ("float64", 8), "Float": ("float32", 4), "Half": ("float16", 2), "BFloat16": ("bfloat16", 2),
    "ComplexDouble": ("complex128", 16), "ComplexFloat": ("complex64", 8),
    "Long": ("int64", 8), "Int": ("int32", 4), "QInt32": ("int32", 4), "Short": ("int16", 2),
}  # fmt: skip
_MODULE_FIELDS = ("_modules", "_parameters", "_buffers")  # which a state dict leaves out of its keys
_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type"  # or of a subclass
_DAMAGED = "is damaged"


class _Tensor(NamedTuple):
    layout: Layout  # its `start` counts from that of its storage
    storage: str
    storage_bytes: int


def zip_layouts(file: BinaryIO, size: int) -> list[Layout]:
    """Returns its tensors of floats."""
    name_of_first = file.read(330)[30:]
    try:
        with zipfile.ZipFile(file) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            if "data.pkl" not in members:
                raise NotReadable("is a zip archive that torch did not write")
            stored = {name[5:]: member for name, member in members.items() if name.startswith("data/")}
            if any(member.compress_type for member in (members["data.pkl"], *stored.values())):
                raise NotReadable("was packed again with compression, and cannot be read in place")
            if "byteorder" in members and members["byteorder"].file_size == len("big"):
                raise NotReadable("is big-endian, which is not supported")
            with archive.open(members["data.pkl"]) as pickled:
                tensors = _tensors(load_inert(pickled))
        return _placed(tensors, {key: (_start(file, member), member.file_size) for key, member in stored.items()})
    except (zipfile.BadZipFile, struct.error, RuntimeError, EOFError, ValueError, OverflowError) as error:
        if type(error) is NotReadable:
            raise
        file.seek(max(size - 22, 0))  # torch writes no comment after the record that ends an archive
        if b"/data.pkl" in name_of_first and file.read(4) != b"PK\x05\x06":
            raise CutShort("is cut short: the directory at its end is missing") from None
        raise NotReadable(_DAMAGED) from None


def legacy_layouts(file: BinaryIO, size: int) -> list[Layout]:
    """Returns its tensors of floats. Five pickles come first, and then each storage after its length."""
    *_, saved, keys = (load_inert(file) for _ in range(5))
    tensors = _tensors(saved)
    lengths = {tensor.storage: tensor.storage_bytes for tensor in tensors}
    if not isinstance(keys, list) or not all(isinstance(key, str) and key in lengths for key in keys):
        raise NotReadable(_DAMAGED)
    places, end = {}, file.tell()
    for key in keys:
        places[key] = (end + 8, lengths[key])
        end += 8 + lengths[key]
    if end > size:
        raise CutShort(f"is cut short: it has {size:,} of {end:,} bytes")
    return _placed(tensors, places)


def _start(file: BinaryIO, member: zipfile.ZipInfo) -> int:
    """A member's own header has the lengths of its name and of the padding that aligns its data."""
    file.seek(member.header_offset + 26)
    return member.header_offset + 30 + int(sum(struct.unpack("<HH", file.read(4))))


def _placed(tensors: list[_Tensor], places: Mapping[str, tuple[int, int]]) -> list[Layout]:
    layouts = []
    for layout, storage, _ in tensors:
        if layout.dtype in FORMATS and layout.extent:
            start, length = places.get(storage, (0, 0))
            if layout.start + layout.extent * FORMATS[layout.dtype].width > length:
                raise NotReadable("is damaged: the data of a tensor is missing")
            layouts.append(layout._replace(start=start + layout.start))
    return layouts


def _tensors(saved: object) -> list[_Tensor]:
    """Returns the tensors at any depth, in their order, each named by the keys that lead to it."""
    tensors, seen = [], set()
    pending = [iter([("", saved)])]
    while pending:
        if len(pending) > MAX_DEPTH:
            raise NotReadable("is nested too deeply to be read")
        for name, value in pending[-1]:
            if isinstance(value, StandIn | list) and id(value) not in seen:
                seen.add(id(value))
                try:
                    tensor = _as_tensor(name, value) if isinstance(value, StandIn) else None
                except (ValueError, LookupError, TypeError, AttributeError):
                    raise NotReadable(_DAMAGED) from None
                if tensor is None:
                    pending.append(_parts(name, value))
                    break
                tensors.append(tensor)
                if isinstance(value, StandIn) and value.name.startswith(_WITH_ATTRIBUTES):  # which may be tensors
                    pending.append(_parts(name, StandIn("attributes", value.arguments[3:])))
                    break
        else:
            pending.pop()
    return tensors


def _parts(name: str, value: StandIn | list[Any]) -> Iterator[tuple[str, object]]:
    pairs: Iterator[tuple[object, object]]
    if isinstance(value, StandIn):
        yield from ((name, argument) for argument in value.arguments)
        pairs = zip(value.items[::2], value.items[1::2], strict=False)
        yield from ((name, key) for key in value.items[::2])
    else:
        pairs = enumerate(value)
    for key, part in pairs:
        is_shown = key not in _MODULE_FIELDS if isinstance(key, str) else isinstance(key, int) and key.bit_length() < 64
        yield f"{name}.{str(key)[:MAX_NAME_CHARS]}".lstrip(".")[-MAX_NAME_CHARS:] if is_shown else name, part


def _as_tensor(name: str, value: StandIn) -> _Tensor | None:
    function, arguments = value.name, value.arguments
    if function.startswith(_WITH_ATTRIBUTES) and arguments:
        function, arguments = arguments[0].name, arguments[2]
    is_view = function.startswith("torch._utils._rebuild_tensor") and bool(arguments)
    storage = arguments[0] if is_view else value
    if storage.name != PERSISTENT or storage.arguments[:1] != ["storage"]:
        return None
    _, kind, key, _, count, *_ = storage.arguments
    if not isinstance(key, str) or len(key) > MAX_NAME_CHARS:
        raise TypeError(key)
    dtype, width = _STORAGES.get(kind.name.rpartition(".")[2].removesuffix("Storage"), ("uint8", 1))
    offset, count = sizes_of([arguments[1] if is_view else 0, count])
    shape, strides = map(sizes_of, arguments[2:4] if is_view else ([count], [1]))
    if len(shape) != len(strides):
        raise ValueError(shape)
    if is_view and function.endswith("_v3"):  # a newer dtype, in a storage of bytes
        dtype = arguments[6].name.rpartition(".")[2]
    if dtype in COMPLEX:
        dtype, offset, shape, strides = COMPLEX[dtype], 2 * offset, (*shape, 2), (*(2 * each for each in strides), 1)
    start = offset * FORMATS[dtype].width if dtype in FORMATS else 0
    return _Tensor(Layout(name, dtype, start, shape, strides), key, count * width)
