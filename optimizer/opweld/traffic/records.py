"""TFRecord files: `tf.Example`s as a table, and Serving's logs as whole requests."""

import importlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import islice
from typing import Any, Protocol, cast

import pyarrow as pa

from opweld.backend import Feature, Sample, Signature, backend_of
from opweld.errors import RequestsError
from opweld.traffic.files import RequestsFile
from opweld.traffic.tables import Chunk

# An `Example` leaves out what it lacks, so one record does not show all names.
_RECORDS_FOR_NAMES = 1000
_FRAME_BYTES = 16


class Messages(Protocol):
    """What `opweld.tf.records` answers. Bad input is a `ValueError`."""

    def read(self, path: Any, is_gzipped: bool) -> Iterator[bytes]: ...

    def is_log(self, record: bytes) -> bool: ...

    def requests_in(self, record: bytes, signatures: Mapping[str, Signature]) -> list[Sample]: ...

    def features_in(self, record: bytes) -> dict[str, list[Any]]: ...

    def serialize(
        self, columns: Sequence[tuple[Feature, Sequence[list[Any]]]], count: int
    ) -> list[bytes]: ...


@cache
def messages() -> Messages:
    backend_of("tensorflow")
    return cast(Messages, importlib.import_module("opweld.tf.records"))


@contextmanager
def blaming(file: RequestsFile, number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RequestsError(f"{file.name}, record {number}: {error}") from None


def records(file: RequestsFile) -> Iterator[tuple[int, bytes, float]]:
    """Each with its number, and the share of the file that has been read."""
    size, seen, number = file.path.stat().st_size, 0, 0
    if file.is_gzipped:
        # Its last bytes hold the unpacked size, though only the low 32 bits of it.
        with file.path.open("rb") as stream:
            stream.seek(-4, 2)
            size = max(int.from_bytes(stream.read(), "little"), 1)
    try:
        for number, record in enumerate(messages().read(file.path, file.is_gzipped), 1):
            seen += len(record) + _FRAME_BYTES
            yield number, record, min(seen / size, 1)
    except ValueError as error:
        raise RequestsError(f"{file.name}, record {number + 1}: {error}") from None
    # TensorFlow takes a gzip stream that breaks off between two records for a whole one.
    if file.is_gzipped and seen % 2**32 != size:
        file.check_whole()


def holds_logs(file: RequestsFile) -> bool:
    for number, record, _ in records(file):
        with blaming(file, number):
            return messages().is_log(record)
    return False


class ExampleTable:
    def __init__(self, file: RequestsFile) -> None:
        self._file = file
        first = islice(records(file), _RECORDS_FOR_NAMES)
        self.names = sorted({name for n, record, _ in first for name in self._parsed(n, record)})

    def chunks(self, names: Collection[str], rows: int) -> Iterator[Chunk]:
        rest = records(self._file)
        while taken := list(islice(rest, rows)):
            parsed = [self._parsed(number, record) for number, record, _ in taken if names]
            columns = {name: self._column(name, parsed, taken[0][0]) for name in names}
            yield Chunk(columns, len(taken), taken[-1][2], records=[r for _, r, _ in taken])

    def _parsed(self, number: int, record: bytes) -> dict[str, list[Any]]:
        with blaming(self._file, number):
            return messages().features_in(record)

    def _column(self, name: str, parsed: list[dict[str, list[Any]]], first: int) -> Any:
        cells = [features.get(name, []) for features in parsed]
        try:
            return pa.array(cells)
        except pa.ArrowException:
            kinds = {type(c[0]): at for at, c in reversed(list(enumerate(cells, first))) if c}
            raise RequestsError(
                f"{self._file.name}, row {max(kinds.values())}: "
                f"feature {name!r} has another type than in the rows before"
            ) from None
