"""A requests file, as batches for one model."""

import heapq
import random
from collections.abc import Iterator
from functools import cache, cached_property, partial

from opweld.backend import Model, Sample, backend_of
from opweld.errors import ConfigError, RequestsError, unknown
from opweld.measure.requests import decode_bodies, ignored_keys_warning
from opweld.measure.verify import FEWEST_SAMPLES
from opweld.report.text import counted
from opweld.traffic.batches import Batch, Reader
from opweld.traffic.files import RequestsFile

SAMPLE_ROWS = 2048
# Reading a day's traffic would take longer than optimizing.
SAMPLED_FROM_ROWS = 1_000_000
_SAMPLE_BATCH = 128
_MOST_SAMPLE_REQUESTS = 256


class Traffic:
    """Make it before any pass has changed `model`. The file may be read any number of times."""

    def __init__(
        self,
        file: RequestsFile,
        model: Model,
        label: str | None = None,
        signature: str | None = None,
    ) -> None:
        self._file, self._label, self._signatures = file, label, model.signatures
        if signature is not None:
            if signature not in model.signatures:
                raise ConfigError(unknown("signature", signature, model.signatures))
            self._signatures = {signature: model.signatures[signature]}
        self._layouts = cache(partial(backend_of(model.format).layout, model))
        self._ignored_keys: set[str] = set()
        self.notes: list[str] = []

    @cached_property
    def _reader(self) -> Reader:
        # Imported here so that a job with JSON requests needs no Arrow.
        from opweld.traffic.opening import reader_for

        return reader_for(self._file, self._signatures, self._layouts, self._label)

    @property
    def ignored(self) -> list[str]:
        """The columns or keys that no input takes."""
        return self._reader.ignored

    @property
    def warnings(self) -> list[str]:
        """About what has been read so far."""
        if self._ignored_keys:
            return [ignored_keys_warning(self._file.name, self._ignored_keys)]
        return self._reader.warnings if "_reader" in vars(self) else []

    def batches(self, size: int, half: int | None = None) -> Iterator[Batch]:
        """Every row, in order. `half` 0 or 1 takes every other row, or every other request."""
        is_empty = True
        for batch in self._reader.batches(size, half):
            is_empty = False
            yield batch
        if is_empty and not half:
            raise RequestsError(" ".join([f"{self._file.name} holds no rows.", *self.warnings]))

    def sample(self) -> list[Sample]:
        """All requests of a JSON file. Of any other, batches from all over it, seeded."""
        if self._file.kind == "json":
            return decode_bodies(list(self._file.bodies), self._signatures, self._ignored_keys)
        from opweld.traffic.binding import listing

        draw, rows, seen = random.Random(0), 0, 0
        kept: list[tuple[float, int, Batch]] = []
        source = ""
        for batch in self.batches(_SAMPLE_BATCH):
            if seen >= SAMPLED_FROM_ROWS:
                source = "first "
                break
            heapq.heappush(kept, (draw.random(), seen, batch))
            rows, seen = rows + len(batch.rows), seen + len(batch.rows)
            while len(kept) > FEWEST_SAMPLES and (
                rows > SAMPLE_ROWS or len(kept) > _MOST_SAMPLE_REQUESTS
            ):
                rows -= len(heapq.heappop(kept)[2].rows)
        whole = f"the {source}{counted(seen, 'row')} of {self._file.name}"
        self.notes.append(
            f"Used a sample of {rows:,} rows from {whole}. `opweld verify` replays them all."
            if rows < seen
            else f"Used {whole}."
        )
        if self.ignored and not batch.request:
            self.notes.append(f"Columns that were ignored: {listing(self.ignored)}.")
        return [one.sample for one in _varied([b for _, _, b in sorted(kept, key=lambda k: k[1])])]


def _varied(batches: list[Batch]) -> list[Batch]:
    """Splits off single rows, since kernels treat them apart and a short file is one batch."""
    while (last := batches[-1]).part and len(last.rows) > 1:
        batches[-1:] = [last.part(slice(1)), last.part(slice(1, None))]
        if len(batches) >= FEWEST_SAMPLES:
            break
    return batches
