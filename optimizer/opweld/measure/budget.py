"""Measures how far a result with narrow tables is from the original, on the user's own rows."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.backend import Arrays, Sample, Signature, Source
from opweld.errors import RequestsError
from opweld.measure.compare import Difference, compare, compare_layout, is_float
from opweld.measure.runner import Runner
from opweld.measure.verify import Verifier
from opweld.measure.workload import batch_axes
from opweld.report.text import brief

# Each half is held in memory, with the original's answers.
MOST_ROWS = 50_000
_MOST_BYTES = 64 << 20
# Fewer requests than this are dealt out row by row, since they may differ much in size.
_MANY_REQUESTS = 16
# Below this, a value has no relative error.
_NEAR_ZERO = 1e-5

# A signature and a key.
Output = tuple[str, str]
# A request, and its number of rows.
Request = tuple[Sample, int]


class LayoutVerifier(Verifier):
    """Holds a result to all that narrow tables leave alone: refusals, dtypes and shapes."""

    def _compare(self, sample: Sample, key: str, outputs: Arrays, got: NDArray[Any]) -> Difference:
        return compare_layout(outputs[key], got)


@dataclass
class Errors:
    floats: dict[Output, Difference] = field(default_factory=dict)
    # For the other outputs, how many values changed.
    changed: Counter[Output] = field(default_factory=Counter)
    # A difference that no budget covers.
    fault: str | None = None

    @property
    def largest(self) -> float:
        return math.inf if self.fault else max([0.0, *(d.absolute for d in self.floats.values())])

    def __or__(self, other: "Errors") -> "Errors":
        both = Errors(dict(self.floats), self.changed + other.changed, self.fault or other.fault)
        for output, difference in other.floats.items():
            both.add(output, difference)
        return both

    def add(self, output: Output, new: Difference) -> None:
        old = self.floats.get(output, new)
        largest = max(old.absolute, new.absolute), max(old.relative, new.relative)
        self.floats[output] = Difference(*largest)


def held(requests: Iterable[Request]) -> list[Request]:
    """The first of them, as many as may be kept in memory."""
    kept: list[Request] = []
    rows = size = 0
    for sample, count in requests:
        kept.append((sample, count))
        rows, size = rows + count, size + _bytes(sample.feeds)
        if rows >= MOST_ROWS or size >= _MOST_BYTES:
            break
    return kept


def _bytes(arrays: Arrays) -> int:
    texts = (len(text) for a in arrays.values() if a.dtype == object for text in a.flat)
    return sum(array.nbytes for array in arrays.values()) + sum(texts)


def evened(
    halves: Sequence[list[Request]], signatures: Mapping[str, Signature]
) -> Sequence[list[Request]]:
    """The halves, dealt again by rows if their requests are few."""
    requests = [request for half in halves for request in half]
    if len(requests) >= _MANY_REQUESTS:
        return halves
    dealt: list[list[Request]] = [[], []]
    for sample, count in sorted(requests, key=lambda request: -request[1]):
        for piece in _split(sample, count, signatures[sample.signature]):
            min(dealt, key=lambda half: sum(rows for _, rows in half)).append(piece)
    return dealt


def _split(sample: Sample, count: int, signature: Signature) -> Iterator[Request]:
    for axes in batch_axes(sample.feeds, signature) if count > 1 else ():
        if all(sample.feeds[key].shape[axis] == count for key, axis in axes.items()):
            for rows in (np.arange(0, count, 2), np.arange(1, count, 2)):
                cut = {key: np.take(sample.feeds[key], rows, axis) for key, axis in axes.items()}
                yield replace(sample, feeds=sample.feeds | cut), len(rows)
            return
    yield sample, count


def _outline(signature: Signature) -> object:
    sides = signature.inputs, signature.outputs
    return [{key: (spec.dtype, spec.shape) for key, spec in side.items()} for side in sides]


def with_twins(sample: Sample, signatures: Mapping[str, Signature]) -> Iterator[Sample]:
    """The request, for each signature that takes the same tensors or is its copy."""
    yield sample
    own = signatures[sample.signature]
    fed = {own.inputs[key].name: array for key, array in sample.feeds.items()}
    for name, signature in signatures.items():
        specs = signature.inputs
        feeds = {key: fed[spec.name] for key, spec in specs.items() if spec.name in fed}
        feeds = sample.feeds if _outline(signature) == _outline(own) else feeds
        is_fed = feeds and all(key in feeds or spec.optional for key, spec in specs.items())
        if is_fed and name != sample.signature:
            yield replace(sample, signature=name, feeds=feeds)


class Rows:
    """Some of the user's rows, with the original's answers."""

    def __init__(
        self,
        runner: Runner,
        original: Source,
        requests: Sequence[Request],
        signatures: Mapping[str, Signature],
        random: frozenset[Output],
    ) -> None:
        self._runner, self._random = runner, random
        self._answers: list[tuple[Sample, Arrays | str]] = []
        self.count, size, refusal = 0, 0, "there are too few"
        runner.run_fresh(original, [])
        for request, rows in requests:
            samples = list(with_twins(request, signatures))
            outcomes = runner.run(original, samples)
            self._answers += zip(samples, outcomes, strict=True)
            if isinstance(outcomes[0], str):
                refusal = f"the original refuses them ({brief(outcomes[0], 200)})"
            else:
                self.count += rows
            size += sum(_bytes(outcome) for outcome in outcomes if not isinstance(outcome, str))
            if size >= _MOST_BYTES:
                break
        if not self.count:
            raise RequestsError(
                f"narrowing tables takes some rows to choose on and others to check on: {refusal}"
            )

    @property
    def outputs(self) -> set[Output]:
        """Those whose values are compared."""
        answered = ((s, want) for s, want in self._answers if not isinstance(want, str))
        return {(sample.signature, key) for sample, want in answered for key in want} - self._random

    def errors(self, result: Source) -> Errors:
        errors = Errors()
        self._runner.run_fresh(result, [])
        for sample, want in self._answers:
            [got] = self._runner.run(result, [sample])
            if not (isinstance(want, str) or isinstance(got, str)):
                self._judge(sample.signature, want, got, errors)
            elif isinstance(want, str) != isinstance(got, str):
                errors.fault = "only one of the models refuses a request"
        return errors

    def _judge(self, signature: str, want: Arrays, got: Arrays, errors: Errors) -> None:
        keys = [key for key in want if (signature, key) not in self._random]
        has_floats = any(is_float(want[key]) for key in keys)
        for key in keys:
            if problem := compare_layout(want[key], got[key]).problem:
                errors.fault = f"output {key!r} {problem}"
            elif is_float(want[key]):
                if compare(want[key], got[key], 0, sys.float_info.max).problem:
                    errors.fault = f"output {key!r} has NaN or infinity in other places"
                errors.add((signature, key), compare(want[key], got[key], 0, _NEAR_ZERO))
            elif changed := int(np.sum(want[key] != got[key])):
                errors.changed[signature, key] += changed
                if not has_floats:
                    errors.fault = f"output {key!r} changes, with no float output to bound it"
