"""Tells a requests file's format from its first bytes."""

import gzip
import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from opweld.errors import RequestsError
from opweld.measure.requests import read_bodies

Kind = Literal["json", "csv", "parquet", "tfrecord", "npz"]

_FORMATS = "JSON, CSV, Parquet, TFRecord or .npz"
_HEAD_BYTES = 4096
_OTHERS = {
    b"\x93NUMPY": "one NumPy array; save it under its input's name, with numpy.savez",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"ARROW1": "an Arrow file; save it as Parquet",
}


@dataclass(frozen=True)
class RequestsFile:
    path: Path
    kind: Kind
    is_gzipped: bool = False
    # All of a JSON file, which is not streamed.
    bodies: Sequence[Any] = ()

    @property
    def name(self) -> str:
        return self.path.name

    def check_whole(self) -> None:
        """Raises unless the gzip stream ends as it should."""
        with reading(self.path), gzip.open(self.path) as stream:
            while stream.read(2**20):
                pass


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or f"it is cut short or damaged ({error})"
        raise RequestsError(f"cannot read {path.name}: {reason}") from None


def open_requests(path: Path) -> RequestsFile:
    """Finds what can be found without the model."""
    if path.is_dir():
        raise RequestsError(f"{path} is a folder; the requests are one file: {_FORMATS}")
    # A pipe can be read only once.
    if not path.is_file():
        return RequestsFile(path, "json", bodies=read_bodies(path))
    with reading(path):
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if is_gzipped := head.startswith(b"\x1f\x8b\x08"):
            with gzip.open(path) as unpacked:
                head = unpacked.read(_HEAD_BYTES)
        kind = _kind(path, head)
        if is_gzipped and kind in ("parquet", "npz"):
            raise RequestsError(f"{path.name} is gzipped; unpack it, as {kind} compresses itself")
        bodies = read_bodies(path, is_gzipped) if kind == "json" else ()
    return RequestsFile(path, kind, is_gzipped, bodies)


def _kind(path: Path, head: bytes) -> Kind:
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "npz"
    # A record starts with its length in 64 bits, and no text has four zeros there.
    if head[4:8] == bytes(4) and len(head) >= 12:
        return "tfrecord"
    text = head.decode(json.detect_encoding(head), "replace").lstrip()
    if text[:1] in "[{" or {".json", ".jsonl"}.intersection(path.suffixes[-1:]):
        return "json"
    for magic, what in _OTHERS.items():
        if head.startswith(magic):
            raise RequestsError(f"{path.name} is {what}")
    if "\0" in text.partition("\n")[0]:
        raise RequestsError(f"{path.name} is not {_FORMATS}")
    return "csv"
