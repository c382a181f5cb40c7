"""Makes requests of a table's rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.backend import Sample
from opweld.errors import RequestsError
from opweld.traffic.batches import Batch
from opweld.traffic.binding import Binding
from opweld.traffic.cells import Converter
from opweld.traffic.inputs import Dense, Found, Listed, Need, Serialized
from opweld.traffic.lists import CellError, Cells, refuse
from opweld.traffic.tables import Chunk, Table

_CHUNK_ROWS = 2048


class RowReader:
    def __init__(
        self, name: str, table: Table, signature: str, binding: Binding, label: str | None
    ) -> None:
        self._name, self._table, self._signature, self._binding = name, table, signature, binding
        self._converter = Converter(getattr(table, "delimiter", None))
        self._columns = dict(binding.columns)
        self._label = Need([label or ""], "bool", most=1, may_be_empty=False, is_list=False)
        if label is not None:
            self._columns[self._label] = binding.named([label])
        missing = binding.missing + [n.names[0] for n, found in self._columns.items() if not found]
        if missing:
            raise RequestsError(f"{name} {binding.complaint(missing)}")
        self._read = list(dict.fromkeys(c for found in self._columns.values() for c in found))
        for twice in (column for column in self._read if table.names.count(column) > 1):
            raise RequestsError(f"{name} has two columns named {twice!r}")
        self.ignored = [c for c in table.names if c and c not in {*binding.used, *self._read}]
        self._warnings: dict[Need | None, str] = {}
        if absent := binding.absent_features:
            self._warnings[None] = (
                f"{name} {binding.complaint(absent)}, so each row lacks those features."
            )

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings.values())

    def batches(self, size: int, half: int | None) -> Iterator[Batch]:
        size, first = self._binding.fixed_batch or size, 1
        for chunk in self._table.chunks(self._read, 2 * size * max(_CHUNK_ROWS // size // 2, 1)):
            found = self._convert(chunk, first)
            rows = np.arange(chunk.size)
            for group in self._groups(found, rows if half is None else rows[half::2]):
                for start in range(0, len(group), size):
                    yield self._batch(found, rows + first, group[start : start + size], chunk.done)
            first += chunk.size

    def _convert(self, chunk: Chunk, first: int) -> Found:
        ones = np.ones(chunk.size, int)
        records = Cells(np.array(chunk.records, object), ones, ())
        found = dict.fromkeys(self._binding.verbatim, records)
        for need, names in self._columns.items():
            if len(names) > 1:
                found[need] = self._joined(chunk, first, need, names)
                continue
            with self._blaming(chunk, first, names[0]):
                cells = self._converter.cells(chunk.columns[names[0]], need.dtype, need.is_list)
                need.check(cells)
            found[need] = cells
            # Ids are padded all the time, but a short vector of numbers may be a mistake.
            if "float" in need.dtype and need.most and need.step < need.most:
                for at in np.flatnonzero(cells.lengths < need.most)[:1]:
                    where = self._place(chunk, first, at, names[0])
                    text = f"it has {cells.lengths[at]} of {need.most} values"
                    self._warnings.setdefault(need, f"{where}: {text}. Such lists were padded.")
        for one in self._binding.inputs:
            for need in one.needs[1:] if isinstance(one, Listed) else ():
                assert isinstance(one, Listed)
                lengths, other = one.lengths(found, need), self._columns[one.needs[0]][0]
                with self._blaming(chunk, first, self._columns[need][0]):
                    differs = lengths != one.lengths(found, one.needs[0])
                    refuse(differs, f"its list is not as long as that of {other!r}")
        return found

    def _joined(self, chunk: Chunk, first: int, need: Need, names: Sequence[str]) -> Cells:
        columns = []
        for name in names:
            with self._blaming(chunk, first, name):
                cells = self._converter.cells(chunk.columns[name], need.dtype, False)
                Need([name], need.dtype, most=1, may_be_empty=need.dtype == "string").check(cells)
            columns.append(cells.padded(1, b""))
        return Cells(np.hstack(columns).ravel(), np.full(chunk.size, len(names)), (len(names),))

    def _groups(self, found: Found, rows: NDArray[Any]) -> list[NDArray[Any]]:
        """An input with one value for the request ends it wherever that value changes."""
        shared = [
            found[need].take(rows).rows()
            for one in self._binding.inputs
            if isinstance(one, Dense | Serialized) and one.rows.axis is None
            for need in one.needs
            if need in found
        ]
        pairs = pairwise(zip(*shared, strict=True))
        return np.split(rows, [at for at, (last, row) in enumerate(pairs, 1) if last != row])

    def _batch(self, found: Found, numbers: NDArray[Any], rows: NDArray[Any], done: float) -> Batch:
        fed = self._binding.fixed_batch or len(rows)
        own = {need: cells.take(np.resize(rows, fed)) for need, cells in found.items()}
        numbers = numbers[rows]
        feeds = {k: v for one in self._binding.inputs for k, v in one.feeds(own, fed).items()}
        labels = own[self._label].values[: len(rows)] if self._label in own else None

        def part(cut: slice) -> Batch:
            return self._batch(own, numbers, np.arange(len(numbers))[cut], done)

        sample = Sample(self._signature, feeds, "requests")
        return Batch(sample, numbers, fed, labels, done, part=part)

    def _place(self, chunk: Chunk, first: int, at: int, column: str) -> str:
        line = f" (line {chunk.lines[at]})" if chunk.lines else ""
        return f"{self._name}, row {first + at}{line}, column {column!r}"

    @contextmanager
    def _blaming(self, chunk: Chunk, first: int, column: str) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            where = self._place(chunk, first, min(error.index, chunk.size - 1), column)
            raise RequestsError(f"{where}: {error}") from None
