"""Reads gzip, xz and Zstandard as plain streams."""

import gzip
import lzma
import sys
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
