"""Reads gzip, xz and Zstandard as plain streams."""

import gzip
import lzma
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from opweld.sources import formats

_GZIP, _XZ = b"\x1f\x8b", b"\xfd7zXZ\0"
# The second is a frame to skip, which `pzstd` begins with.
_ZSTANDARD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
OPENINGS = (_GZIP, _XZ, *_ZSTANDARD)
# What `zstd --long=31` needs. Only as much of a window is touched as has been unpacked.
_LARGEST_WINDOW_BITS = 31


@contextmanager
def expanded(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, compressed or not. Errors of xz and Zstandard become `ValueError`."""
    opening = formats.head(path, len(_XZ))
    damage: tuple[type[Exception], ...] = (lzma.LZMAError,)
    with path.open("rb") as file:
        stream: object = file
        if opening.startswith(_GZIP):
            stream = gzip.GzipFile(fileobj=file)
        elif opening.startswith(_XZ):
            stream = lzma.LZMAFile(file)  # noqa: SIM115
        elif opening.startswith(_ZSTANDARD):
            # Imported here, since the client's light install does without it.
            if sys.version_info >= (3, 14):
                from compression import zstd
            else:
                from backports import zstd
            window = zstd.DecompressionParameter.window_log_max
            stream = zstd.ZstdFile(file, options={window: _LARGEST_WINDOW_BITS})
            damage = (zstd.ZstdError,)
        try:
            yield cast(IO[bytes], stream)
        except damage as error:
            raise ValueError(error) from None


class Gunzipped:
    """The content of a gzip stream that comes in pieces, for reading forwards. `gzip` itself takes
    8 KiB at a time before Python 3.12, which costs several times the work."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._zlib = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
        self._position = 0

    def read(self, size: int) -> bytes:
        parts = []
        while size and not self._zlib.eof:
            piece = self._zlib.unconsumed_tail or next(self._pieces, b"")
            parts.append(part := self._zlib.decompress(piece, size))
            if not (piece or part):
                raise EOFError("it ends early")
            size -= len(part)
            self._position += len(part)
        return b"".join(parts)

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        while position > self._position and self.read(min(position - self._position, 2**16)):
            pass
