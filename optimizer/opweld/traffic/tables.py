"""A file of rows, which gives them in chunks. Parquet and .npz are read here."""

import math
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.lib import format as npy
from numpy.typing import NDArray

from opweld.errors import LimitError, RequestsError
from opweld.traffic.files import RequestsFile, reading

# Of an array that cannot be read row by row, and of one chunk of any other.
_MOST_ARRAY_BYTES = 2**30


@dataclass(frozen=True)
class Chunk:
    # Arrow arrays, by name.
    columns: dict[str, Any]
    size: int
    # The share of the file that has been read.
    done: float
    # Where each row starts, in a text file.
    lines: Sequence[int] = ()
    # Each row as a serialized `Example`, where the file holds such.
    records: Sequence[bytes] = ()


class Table(Protocol):
    @property
    def names(self) -> Sequence[str]: ...

    def chunks(self, names: Collection[str], rows: int) -> Iterator[Chunk]: ...


class ParquetTable:
    def __init__(self, file: RequestsFile) -> None:
        self._file = file
        with self._opened() as parquet:
            self.names: Sequence[str] = parquet.schema_arrow.names

    def chunks(self, names: Collection[str], rows: int) -> Iterator[Chunk]:
        with self._opened() as parquet:
            seen = 0
            for batch in parquet.iter_batches(rows, columns=list(names), use_threads=False):
                seen += batch.num_rows
                columns = {name: batch.column(name) for name in names}
                yield Chunk(columns, batch.num_rows, seen / parquet.metadata.num_rows)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with reading(self._file.path), self._file.path.open("rb") as stream:
                # Without a buffer, it reads a whole row group at once.
                yield pyarrow.parquet.ParquetFile(stream, buffer_size=2**16, pre_buffer=False)
        except pa.ArrowException as error:
            raise RequestsError(f"{self._file.name} is not valid Parquet: {error}") from None


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    is_by_columns: bool
    dtype: np.dtype[Any]


class NpzTable:
    """An array is a column, whose first axis is the rows. One of no axes is in every row."""

    def __init__(self, file: RequestsFile) -> None:
        self._file = file
        with self._opened() as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
            if not members:
                is_sheet = {"xl/workbook.xml", "content.xml"}.intersection(archive.namelist())
                what = "a workbook; save it as CSV" if is_sheet else "a zip with no NumPy array"
                raise RequestsError(f"{file.name} is {what}")
            self.names = [member.removesuffix(".npy") for member in members]
            self._headers = {}
            for name in self.names:
                with archive.open(f"{name}.npy") as stream:
                    self._headers[name] = _header(stream)

    def row_counts(self, names: Collection[str]) -> dict[str, int]:
        return {name: shape[0] for name in names if (shape := self._headers[name].shape)}

    def array(self, name: str) -> NDArray[Any]:
        header = self._headers[name]
        with self._opened() as archive, archive.open(f"{name}.npy") as stream:
            _header(stream)
            return self._read(name, stream, header.shape)

    def chunks(self, names: Collection[str], rows: int) -> Iterator[Chunk]:
        counts = self.row_counts(names)
        total = next(iter(counts.values()), 1)
        for name in (name for name, count in counts.items() if count != total):
            raise RequestsError(
                f"{self._file.name}: {name!r} has {counts[name]:,} rows, "
                f"and {next(iter(counts))!r} has {total:,}"
            )
        by_rows = [name for name in counts if not self._headers[name].is_by_columns]
        whole = {name: self.array(name) for name in names if name not in by_rows}
        with self._opened() as archive, ExitStack() as stack:
            streams = {name: stack.enter_context(archive.open(f"{name}.npy")) for name in by_rows}
            shapes = {name: _header(stream).shape[1:] for name, stream in streams.items()}
            for start in range(0, total, rows):
                size = min(rows, total - start)
                arrays = {n: self._read(n, s, (size, *shapes[n])) for n, s in streams.items()}
                for name, array in whole.items():
                    arrays[name] = array[start : start + size] if array.ndim else array.repeat(size)
                columns = {name: to_arrow(array) for name, array in arrays.items()}
                yield Chunk(columns, size, (start + size) / total)

    def _read(self, name: str, stream: IO[bytes], shape: tuple[int, ...]) -> NDArray[Any]:
        header, where = self._headers[name], f"{self._file.name}: {name!r}"
        if header.dtype.kind not in "biufSU":
            raise RequestsError(
                f"{where} has the type {header.dtype}; save numbers, or text with .astype(str). "
                "Pickled objects are never loaded"
            )
        if (size := math.prod(shape) * header.dtype.itemsize) > _MOST_ARRAY_BYTES:
            raise LimitError(f"{where} needs more than {_MOST_ARRAY_BYTES >> 30} GiB at once")
        flat = np.frombuffer(stream.read(size), header.dtype)
        array = flat.reshape(shape, order="F" if header.is_by_columns else "C")
        return array.astype(header.dtype.newbyteorder("="), copy=False)

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with reading(self._file.path), zipfile.ZipFile(self._file.path) as archive:
                yield archive
        except (ValueError, RuntimeError) as error:
            raise RequestsError(f"{self._file.name} is not a valid .npz: {error}") from None


def _header(stream: IO[bytes]) -> _Header:
    is_first = npy.read_magic(stream) == (1, 0)
    return _Header(*(npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(stream))


def to_arrow(array: NDArray[Any]) -> Any:
    # Arrow would end a NumPy string at its first zero byte.
    is_text = array.dtype.kind in "SU"
    column = pa.array(array.ravel().tolist() if is_text else array.ravel())
    for axis in reversed(range(1, array.ndim)):
        starts = np.arange(math.prod(array.shape[:axis]) + 1) * array.shape[axis]
        column = pa.LargeListArray.from_arrays(starts, column)
    return column
