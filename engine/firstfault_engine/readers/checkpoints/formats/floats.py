"""Counts the NaN, Inf and large values among floats by their bytes, with no loop over the values.

Without its sign, a float's bits order as its magnitude does, with Inf above all numbers and NaN above that. So each
count is a comparison with a constant. It is made one byte position at a time, on a big integer with a flag per value.
"""

from functools import cache
from typing import NamedTuple

from firstfault_engine.model.checkpoint import BadValues


class FloatFormat(NamedTuple):
    width: int  # in bytes
    highest: int  # the bits of the largest magnitude that is not NaN
    fits_half: int  # those of the largest that is finite as fp16
    has_inf: bool = True
    nan_byte: int | None = None  # for the 8-bit formats in which one byte alone is NaN, whatever its sign bit


FORMATS = {
    "float64": FloatFormat(8, 0x7FF0 << 48, (0x40EFFE << 40) - 1),
    "float32": FloatFormat(4, 0x7F800000, 0x477FF000 - 1),  # 65,520 is the first that rounds to Inf
    "bfloat16": FloatFormat(2, 0x7F80, 0x477F),
    "float16": FloatFormat(2, 0x7C00, 0x7BFF),
    "float8_e5m2": FloatFormat(1, 0x7C, 0x7B),
    "float8_e4m3fn": FloatFormat(1, 0x7E, 0x7E, has_inf=False),
    "float8_e4m3fnuz": FloatFormat(1, 0x7F, 0x7F, has_inf=False, nan_byte=0x80),
    "float8_e5m2fnuz": FloatFormat(1, 0x7F, 0x7F, has_inf=False, nan_byte=0x80),
    "float8_e8m0fnu": FloatFormat(1, 0x7F, 0x7F, has_inf=False, nan_byte=0xFF),
}
COMPLEX = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}  # each is a pair of these

_NEGATIVE = bytes(byte >> 7 for byte in range(256))


def count_bad(data: bytes, form: FloatFormat) -> BadValues:
    """`data` holds whole values, little-endian."""
    if form.nan_byte is not None:
        return BadValues(nan=data.count(form.nan_byte))
    top = data[form.width - 1 :: form.width]
    lowest_bad = (form.fits_half + 1) >> 8 * (form.width - 1)
    if 1 not in top.translate(_tables(lowest_bad - 1, 0x7F)[0]):
        return BadValues()
    positions = [top, *(data[index :: form.width] for index in reversed(range(form.width - 1)))]
    nan, highest = _compare(positions, form.highest)
    inf = highest if form.has_inf else 0
    large = _compare(positions, form.fits_half)[0] ^ nan ^ inf
    negative = _flags(top, _NEGATIVE) if inf or large else 0
    return BadValues(*(flags.bit_count() for flags in (nan, inf, large, (inf | large) & negative)))


def _compare(positions: list[bytes], bits: int) -> tuple[int, int]:
    """Returns the flags of the values whose magnitude is above `bits`, and of those in which it equals them."""
    above, equal = 0, -1
    for index, (position, byte) in enumerate(zip(positions, bits.to_bytes(len(positions), "big"), strict=True)):
        is_above, is_equal = _tables(byte, 0xFF if index else 0x7F)
        above |= equal & _flags(position, is_above)
        if not (equal := equal & _flags(position, is_equal)):
            break
    return above, equal


def _flags(position: bytes, table: bytes) -> int:
    flags = position.translate(table)
    return int.from_bytes(flags, "little") if 1 in flags else 0


@cache
def _tables(limit: int, mask: int) -> tuple[bytes, bytes]:
    return bytes(byte & mask > limit for byte in range(256)), bytes(byte & mask == limit for byte in range(256))
