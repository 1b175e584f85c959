"""safetensors: the length of a JSON header, the header, and the tensors' bytes."""

import json
from typing import BinaryIO

from firstfault_engine.readers.checkpoints.formats.floats import FORMATS
from firstfault_engine.readers.checkpoints.formats.layout import CutShort, Layout, NotReadable, sizes_of

MAX_HEADER_BYTES = 32 * 1024**2

_DTYPES = {
    "F64": "float64", "F32": "float32", "C64": "float32", "BF16": "bfloat16", "F16": "float16",
    "F8_E5M2": "float8_e5m2", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip


def safetensors_layouts(file: BinaryIO, size: int) -> list[Layout]:
    """Returns its tensors of floats."""
    length = int.from_bytes(file.read(8), "little")
    if 8 + length > size:
        raise CutShort("is cut short, within its header")
    if length > MAX_HEADER_BYTES:
        raise NotReadable("has too large a header to be read")
    layouts, needed = [], 0
    try:
        for name, entry in json.loads(file.read(length)).items():
            if name != "__metadata__":
                start, end = (8 + length + offset for offset in sizes_of(entry["data_offsets"]))
                if end < start:
                    raise ValueError(name)
                needed = max(needed, end)
                if (dtype := _DTYPES.get(entry["dtype"])) and end > start:
                    layouts.append(Layout(name, dtype, start, ((end - start) // FORMATS[dtype].width,), (1,)))
    except (ValueError, LookupError, TypeError, RecursionError):
        raise NotReadable("has a damaged header") from None
    if needed > size:
        raise CutShort(f"is cut short: it has {size:,} of {needed:,} bytes")
    return layouts
