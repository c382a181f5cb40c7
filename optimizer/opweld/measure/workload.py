"""Chooses the requests to time: the user's own where they can be resized, else generated ones."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

import numpy as np

from opweld.backend import Arrays, Sample, Sampler, Signature
from opweld.errors import LimitError
from opweld.measure.reference import Reference
from opweld.measure.requests import DEFAULT_SIGNATURE

# The parts of a sparse or ragged value cannot be resized one by one.
_COMPOSITE_PARTS = ("/indices", "/dense_shape", "row_splits")


@dataclass(frozen=True)
class Workload:
    """One request for each batch size, or a single one under None if the size is fixed."""

    signature: str
    origin: Literal["requests", "generated"]
    samples: Mapping[int | None, Sample]

    @property
    def largest(self) -> "Workload":
        return replace(self, samples=dict([list(self.samples.items())[-1]]))


def choose_workload(
    reference: Reference,
    signatures: Mapping[str, Signature],
    requests: Sequence[Sample],
    sampler: Sampler,
    sampled: Collection[str],
    batch_sizes: Sequence[int],
) -> Workload | None:
    """The first choice that the original runs at every size, else the one it runs at most.

    `sampled` names the signatures that `sampler` can serve. Every choice is recorded in
    `reference`, so whatever is timed gets verified too.
    """
    batches = sorted(set(batch_sizes))
    own = typical_request(requests) if requests else None
    names = [name for name in sorted(sampled, key=_preference) if not own or name == own.signature]
    generated = (_workload(name, "generated", _generated(sampler, name, batches)) for name in names)
    best = Workload(own.signature, "requests", {None: own}) if own else None
    resized = _resized(own, signatures[own.signature], batches) if own else []
    for choice in chain(resized, generated):
        running = {batch: s for batch, s in choice.samples.items() if reference.record([s])}
        if running and len(running) == len(choice.samples):
            return choice
        if len(running) > (len(best.samples) if best else 0):
            best = Workload(choice.signature, choice.origin, running)
    return best


def _resized(request: Sample, signature: Signature, batches: Sequence[int]) -> Iterator[Workload]:
    for axes in batch_axes(request.feeds, signature):
        feeds = {batch: resize(request.feeds, axes, batch) for batch in batches}
        yield _workload(request.signature, "requests", feeds)


def _generated(sampler: Sampler, signature: str, batches: Sequence[int]) -> dict[int, Arrays]:
    """Leaves out the batch sizes at which a request would be too large to make."""
    feeds = {}
    for batch in batches:
        with suppress(LimitError):
            feeds[batch] = sampler.typical(signature, batch)
    return feeds


def typical_request(requests: Sequence[Sample]) -> Sample:
    """The largest, whose rows are the most varied."""
    return max(requests, key=lambda sample: sum(array.size for array in sample.feeds.values()))


def _preference(signature: str) -> tuple[bool, bool, str]:
    return signature != DEFAULT_SIGNATURE, signature != "predict", signature


def _workload(
    signature: str, origin: Literal["requests", "generated"], feeds: Mapping[int, Arrays]
) -> Workload:
    resized = origin == "requests"
    samples = [Sample(signature, f, "generated", is_resized=resized) for f in feeds.values()]
    shapes = {tuple(np.shape(array) for array in arrays.values()) for arrays in feeds.values()}
    if len(shapes) == 1 < len(feeds):
        return Workload(signature, origin, {None: samples[0]})
    return Workload(signature, origin, dict(zip(feeds, samples, strict=True)))


def batch_axes(feeds: Arrays, signature: Signature) -> Iterator[dict[str, int]]:
    """Guesses at each input's batch axis: a free axis, of a size that all inputs share."""
    if any(key.endswith(_COMPOSITE_PARTS) for key in feeds):
        return
    free: dict[str, dict[int, int]] = {}
    for key, array in feeds.items():
        declared = signature.inputs[key].shape
        for axis, size in enumerate(array.shape):
            if size and (declared is None or len(declared) != array.ndim or declared[axis] is None):
                free.setdefault(key, {}).setdefault(size, axis)
    for size in next(iter(free.values()), {}):
        if all(size in axes for axes in free.values()):
            yield {key: axes[size] for key, axes in free.items()}


def resize(feeds: Arrays, axes: Mapping[str, int], batch: int) -> Arrays:
    rows = np.arange(batch)
    return feeds | {key: np.take(feeds[key], rows, axis, mode="wrap") for key, axis in axes.items()}
