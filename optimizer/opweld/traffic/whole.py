"""Files that hold whole requests: JSON bodies, Serving's logs, and an .npz of one request."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.backend import Arrays, RowLayout, Sample, Signature, TensorSpec
from opweld.errors import RequestsError
from opweld.measure.requests import decode_bodies, ignored_keys_warning, input_named
from opweld.traffic.batches import Batch
from opweld.traffic.binding import fixed_batch, listing
from opweld.traffic.cells import Converter
from opweld.traffic.files import RequestsFile
from opweld.traffic.inputs import Rows
from opweld.traffic.lists import rows_of
from opweld.traffic.records import messages, records
from opweld.traffic.tables import to_arrow

# A request with the names that its file gives, its number, and the share of the file read.
Raw = tuple[Sample, int, float]


def bodies(
    file: RequestsFile, signatures: Mapping[str, Signature], label: str | None, ignored: set[str]
) -> Iterator[Raw]:
    extra = {label: TensorSpec(label, "float64", None, optional=True)} if label else {}
    widened = {name: replace(s, inputs={**extra, **s.inputs}) for name, s in signatures.items()}
    for number, sample in enumerate(decode_bodies(list(file.bodies), widened, ignored), 1):
        yield sample, number, number / len(file.bodies)


def logs(file: RequestsFile, signatures: Mapping[str, Signature]) -> Iterator[Raw]:
    for number, record, done in records(file):
        try:
            samples = messages().requests_in(record, signatures)
        except ValueError as error:
            raise RequestsError(f"{file.name}, record {number}: {error}") from None
        yield from ((sample, number, done) for sample in samples)


class RequestReader:
    def __init__(
        self,
        name: str,
        read: Callable[[set[str]], Iterator[Raw]],
        signatures: Mapping[str, Signature],
        layouts: Callable[[str], RowLayout],
        label: str | None,
    ) -> None:
        self._name, self._read, self._label = name, read, label
        self._signatures, self._layouts = signatures, layouts
        self._ignored: set[str] = set()
        self._skipped: Counter[str] = Counter()

    @property
    def ignored(self) -> list[str]:
        return sorted(self._ignored)

    @property
    def warnings(self) -> list[str]:
        warnings = [ignored_keys_warning(self._name, self._ignored)] if self._ignored else []
        if self._skipped:
            warnings.append(
                f"{self._skipped.total():,} requests in {self._name} were skipped, as they are for "
                f"other signatures: {listing(list(self._skipped), 10)}."
            )
        return warnings

    def batches(self, size: int, half: int | None) -> Iterator[Batch]:
        first = 1
        self._skipped.clear()
        for sample, number, done in self._read(self._ignored):
            name = sample.signature
            if name not in self._signatures:
                self._skipped[name] += 1
                continue
            try:
                feeds = self._feeds(sample.feeds, self._signatures[name])
                count = self._count(feeds, name)
                labels = self._labels(sample, feeds, count)
            except ValueError as error:
                raise RequestsError(f"{self._name}, request {number}: {error}") from None
            if half in (None, (number - 1) % 2):
                rows = np.arange(first, first + count)
                yield Batch(Sample(name, feeds, "requests"), rows, count, labels, done, number)
            first += count

    def _feeds(self, given: Arrays, signature: Signature) -> Arrays:
        feeds = {}
        for name, array in given.items():
            if key := input_named(name, signature.inputs):
                feeds[key] = _converted(array, signature.inputs[key].dtype, f"input {key!r}")
            elif name != self._label:
                self._ignored.add(name)
        required = (key for key, spec in signature.inputs.items() if not spec.optional)
        if missing := [key for key in required if key not in feeds]:
            raise ValueError(f"missing inputs: {listing(missing)}")
        return feeds

    def _count(self, feeds: Arrays, name: str) -> int:
        signature, layout = self._signatures[name], self._layouts(name)
        fixed, counts = fixed_batch(signature, layout), [1]
        roles = {key: role for lists in layout.lists for key, role in lists.parts.items()}
        values = {key for lists in layout.lists for key in lists.values}
        for key, array in feeds.items():
            axis = Rows.of(signature.inputs[key].shape, fixed).axis
            if key in roles:
                counts.append(rows_of(roles[key], array))
            elif key not in values and axis is not None and axis < array.ndim:
                counts.append(array.shape[axis])
        # A wild dense shape is for the model to refuse.
        return min(max(counts), 2**24)

    def _labels(self, given: Sample, feeds: Arrays, count: int) -> NDArray[Any] | None:
        if (label := self._label) is None:
            return None
        labels = given.feeds.get(label)
        for key in self._layouts(given.signature).examples if labels is None else ():
            parsed = map(messages().features_in, feeds[key].ravel())
            if found := [value for features in parsed for value in features.get(label, ())]:
                labels = np.array(found)
        if labels is None or labels.size != count:
            has = 0 if labels is None else labels.size
            raise ValueError(f"it has {count} rows, and {has} values of the label {label!r}")
        return _converted(labels.ravel(), "bool", f"label {label!r}")


def _converted(array: NDArray[Any], dtype: str, what: str) -> NDArray[Any]:
    if array.dtype.name == ("object" if dtype == "string" else dtype):
        return array
    try:
        cells = Converter().cells(to_arrow(array.ravel()), dtype, False)
        return cells.values.reshape(array.shape)
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None
