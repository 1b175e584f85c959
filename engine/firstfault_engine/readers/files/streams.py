"""A stream of bytes whose start can be looked at before it is read, and its decompression."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import IO, TYPE_CHECKING, cast

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.readers.files.problems import Unreadable

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

HEAD_BYTES = 32 * 1024
MAX_UNPACKED_BYTES = 50 * 1024**3  # out of one file, with all that is nested in it
MAX_HELD_BYTES = 256 * 1024**2  # of what is kept in memory because its source cannot be read twice
MAX_NESTING = 6  # archives and layers of compression; a .tar.gz is two

_CHUNK_BYTES = 2 * 1024**2
_COMPRESSION = lazy_pattern(
    rb"(?P<gzip>\x1f\x8b)|(?P<xz>\xfd7zXZ\0)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<zstd>\(\xb5/\xfd|[P-_]\*M\x18)"
)


class _Unpacked:
    size: int = 0


class Stream(io.RawIOBase):
    """Reads a file, or what is packed in another Stream. All that precedes a fault is given before it is raised."""

    def __init__(self, read: Callable[[int], bytes], outer: "Stream | None" = None, packing: str = "") -> None:
        self.position = 0  # of the bytes that were taken from the source
        self.file: IO[bytes] | None = None  # the source, if it is a file that can be read in any order
        self.depth: int = outer.depth + 1 if outer else 0
        self._unpacked: _Unpacked = outer._unpacked if outer else _Unpacked()
        self._read, self._packing = read, packing
        self._ahead = b""
        self._fault: OSError | None = None
        self._has_ended = False
        if self.depth > MAX_NESTING:
            raise Unreadable(f"is packed more than {MAX_NESTING} levels deep")

    @classmethod
    def of(cls, file: IO[bytes]) -> "Stream":
        stream = cls(file.read)
        stream.file = file if file.seekable() else None
        return stream

    @cached_property
    def head(self) -> bytes:
        """The first bytes, which stay to be read."""
        self._ahead = self.read(HEAD_BYTES)
        return self._ahead

    def read(self, size: int = -1) -> bytes:
        """`size` bytes, or fewer at the end or before a fault."""
        size = size if size >= 0 else sys.maxsize
        parts, self._ahead = [self._ahead[:size]], self._ahead[size:]
        missing = size - len(parts[0])
        while missing and not self._has_ended:
            parts.append(self._next(min(missing, _CHUNK_BYTES)))
            missing -= len(parts[-1])
        if self._fault and size and missing == size:
            raise self._fault
        return b"".join(filter(None, parts))

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def readable(self) -> bool:
        return True

    def chunks(self) -> Iterator[bytes]:
        return iter(lambda: self.read(_CHUNK_BYTES), b"")

    def _next(self, size: int) -> bytes:
        data = b""
        try:
            if not self.depth:
                data = self._read(size)
            elif self._unpacked.size > MAX_UNPACKED_BYTES:
                raise Unreadable(f"decompresses to more than {MAX_UNPACKED_BYTES / 1024**3:g} GB")
            else:
                with unpacking(self._packing):
                    data = self._read(size)
                self._unpacked.size += len(data)
        except OSError as fault:
            self._fault = fault
        self.position += len(data)
        self._has_ended = not data
        return data


def decompressed(stream: Stream) -> Stream:
    """The content of a stream in gzip, xz, bzip2 or zstd. Any other stream is returned as it is."""
    while (found := _COMPRESSION.match(stream.head)) and (packing := found.lastgroup):
        with unpacking(packing):
            stream = Stream(_decompressor(packing, stream).read1, stream, packing)
    return stream


@contextmanager
def unpacking(packing: str) -> Iterator[None]:
    """Turns what a library raises for a bad file into Unreadable. They share no class of error."""
    try:
        yield
    except Unreadable:
        raise
    except EOFError as error:
        raise Unreadable(f"is {'an' if packing == 'xz' else 'a'} {packing} file that was cut short") from error
    except (ImportError, NotImplementedError) as error:
        raise Unreadable(f"is packed in a way that this Python cannot unpack ({error})") from error
    except Exception as error:
        raise Unreadable(f"is a damaged {packing} file") from error


def _decompressor(packing: str, stream: Stream) -> io.BufferedIOBase:
    """Imports only what is needed: a Python may have been built without some of these."""
    file = cast(IO[bytes], stream)
    if packing == "gzip":
        import gzip

        return gzip.GzipFile(fileobj=file)
    if packing == "xz":
        import lzma

        return lzma.LZMAFile(file)
    if packing == "bzip2":
        import bz2

        return bz2.BZ2File(file)
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdFile(file)
