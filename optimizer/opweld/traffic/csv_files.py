"""CSV as programs and spreadsheets write it."""

import csv
import gzip
import io
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import IO

import pyarrow as pa

from opweld.errors import LimitError, RequestsError
from opweld.traffic.files import RequestsFile, reading
from opweld.traffic.tables import Chunk

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20
_LONGEST_LINE = 2**24
_MOST_CHUNK_CHARACTERS = 2**25


class CsvTable:
    def __init__(self, file: RequestsFile, known: Collection[str]) -> None:
        """The header is the first line with the most `known` names, so a title may precede it."""
        self._file = file
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
        with self._opened() as (lines, _):
            head = list(islice(lines, _MOST_TITLE_LINES))
        folded = {name.casefold() for name in known}

        def merit(choice: tuple[int, str]) -> tuple[int, int, int]:
            names = _split(head[choice[0]], choice[1])
            return len(folded & {name.casefold() for name in names}), -choice[0], len(names)

        choices = [
            (at, mark) for at, line in enumerate(head) if line.strip() for mark in _DELIMITERS
        ]
        self._skipped, self.delimiter = max(choices or [(0, ",")], key=merit)
        header = head[self._skipped] if head else ""
        self.names = _split(header, self.delimiter)
        self._is_spaced = 0 < header.count(self.delimiter) == header.count(f"{self.delimiter} ")
        while self.names and not self.names[-1]:
            self.names.pop()

    def chunks(self, names: Collection[str], rows: int) -> Iterator[Chunk]:
        positions = {name: self.names.index(name) for name in names}
        size = self._file.path.stat().st_size
        with self._opened() as (lines, raw):
            records = self._records(islice(lines, self._skipped + 1, None))
            while taken := list(_some(records, rows)):
                starts, cells = zip(*taken, strict=True)
                every = list(zip(*cells, strict=False))
                columns = {name: pa.array(every[at], pa.string()) for name, at in positions.items()}
                yield Chunk(columns, len(taken), raw.tell() / size, starts)

    def _records(self, lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(
            lines, delimiter=self.delimiter, skipinitialspace=self._is_spaced, strict=True
        )
        width, line, row = len(self.names), self._skipped + 2, 1
        try:
            for cells in reader:
                # A spreadsheet leaves rows of empty cells. With one column, "" is a value.
                if "".join(cells).strip() or (width == 1 and cells == [""]):
                    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                        raise csv.Error(f"it has {len(cells)} cells, and the header has {width}")
                    yield line, cells
                    row += 1
                line = self._skipped + 2 + reader.line_num
        except csv.Error as error:
            problem = str(error).replace("unexpected end of data", "a quote is never closed")
            raise RequestsError(f"{self._file.name}, row {row} (line {line}): {problem}") from None

    @contextmanager
    def _opened(self) -> Iterator[tuple[Iterator[str], IO[bytes]]]:
        with reading(self._file.path), self._file.path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if self._file.is_gzipped else raw
            encoding = json.detect_encoding(stream.peek(4)[:4])
            with io.TextIOWrapper(stream, encoding, "surrogateescape", newline="") as text:
                yield self._lines(text), raw

    def _lines(self, text: IO[str]) -> Iterator[str]:
        number = 1
        try:
            while line := text.readline(_LONGEST_LINE):
                if len(line) == _LONGEST_LINE:
                    raise LimitError(f"{self._file.name}: line {number} is longer than 16 MiB")
                line.encode()
                yield line
                number += 1
        except UnicodeError:
            problem = f"line {number} is not UTF-8; save the file as UTF-8"
            raise RequestsError(f"{self._file.name}: {problem}") from None


def _split(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        return [name.strip() for name in cells]
    return []


def _some(records: Iterator[tuple[int, list[str]]], rows: int) -> Iterator[tuple[int, list[str]]]:
    characters = 0
    for record in islice(records, rows):
        yield record
        if (characters := characters + len("".join(record[1]))) > _MOST_CHUNK_CHARACTERS:
            return
