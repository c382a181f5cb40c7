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
from opweld.sharing.layouts import Layout

# The parts of a sparse or ragged value cannot be resized one by one.
_COMPOSITE_PARTS = ("/indices", "/dense_shape", "row_splits")


@dataclass(frozen=True)
class Workload:
    """One request for each batch size, or a single one under None if the size is fixed."""

    signature: str
    origin: Literal["requests", "generated"]
    samples: Mapping[int | None, Sample]
    # For a ranking model: requests in which each row is another user's.
    all_different: "Workload | None" = None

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
    layouts: Mapping[str, Layout],
) -> Workload | None:
    """`sampled` names the signatures that `sampler` can serve. Every choice is recorded in
    `reference`, so whatever is timed gets verified too."""
    batches = sorted(set(batch_sizes))
    chosen = _choose(reference, signatures, requests, sampler, sampled, batches, layouts)
    if (
        not chosen
        or chosen.signature not in sampled
        or not layouts[chosen.signature].takes_any_users
    ):
        return chosen
    name, several = chosen.signature, [batch for batch in chosen.samples if batch and batch > 1]
    feeds = _generated(sampler, name, several, layouts[name], all_different=True)
    different = _running(reference, _workload(name, "generated", feeds))
    return replace(chosen, all_different=different if different.samples else None)


def _running(reference: Reference, workload: Workload) -> Workload:
    samples = {batch: s for batch, s in workload.samples.items() if reference.record([s])}
    return replace(workload, samples=samples)


def _choose(
    reference: Reference,
    signatures: Mapping[str, Signature],
    requests: Sequence[Sample],
    sampler: Sampler,
    sampled: Collection[str],
    batches: Sequence[int],
    layouts: Mapping[str, Layout],
) -> Workload | None:
    """The first choice that the original runs at every size, else the one it runs at most."""
    own = typical_request(requests) if requests else None
    names = [name for name in sorted(sampled, key=_preference) if not own or name == own.signature]
    generated = (
        _workload(name, "generated", _generated(sampler, name, batches, layouts[name]))
        for name in names
    )
    best = Workload(own.signature, "requests", {None: own}) if own else None
    resized = (
        _resized(own, signatures[own.signature], batches, layouts[own.signature]) if own else []
    )
    for choice in chain(resized, generated):
        running = _running(reference, choice).samples
        if running and len(running) == len(choice.samples):
            return choice
        if len(running) > (len(best.samples) if best else 0):
            best = Workload(choice.signature, choice.origin, running)
    return best


def _resized(
    request: Sample, signature: Signature, batches: Sequence[int], layout: Layout
) -> Iterator[Workload]:
    for axes in batch_axes(layout.candidates(request.feeds), signature):
        feeds = {
            batch: resize(request.feeds, axes, batch) | layout.recounted(request.feeds, batch)
            for batch in batches
        }
        yield _workload(request.signature, "requests", feeds)


def _generated(
    sampler: Sampler,
    signature: str,
    batches: Sequence[int],
    layout: Layout,
    all_different: bool = False,
) -> dict[int, Arrays]:
    """Leaves out the batch sizes at which a request would be too large to make."""
    feeds = {}
    for batch in batches:
        with suppress(LimitError):
            typical = sampler.typical(signature, batch)
            owners = np.arange(layout.rows(typical)) * all_different
            feeds[batch] = layout.with_users(typical, owners)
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
