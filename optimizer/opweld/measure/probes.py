"""Adversarial requests, made by changing one thing in a request that the original accepts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.backend import Arrays, Hints, Probe, Sample
from opweld.measure.extremes import Edit, value_probes

_FEW_ROWS = 7
_MOST_VALUES = 30_000
_MOST_INPUTS = 64

# What is odd about an input, and that input.
_Variants = Iterator[tuple[str, NDArray[Any]]]


def probes(accepted: Sequence[Sample], hints: Mapping[str, Hints]) -> Iterator[Sample]:
    """`accepted` are samples of one signature. Malformed requests come last: they may crash it."""
    usable = [sample for sample in accepted if sample.feeds and _size(sample)]
    if not usable:
        return
    small = min(usable, key=lambda sample: abs(math.log(_rows(sample) / _FEW_ROWS)))
    large = max((s for s in usable if _size(s) <= _MOST_VALUES), key=_size, default=small)
    hints = {key: hints.get(key, Hints()) for sample in (small, large) for key in sample.feeds}
    signature = small.signature
    yield from value_probes(signature, *(partial(_edited, s.feeds, hints) for s in (small, large)))
    for description, feeds in _malformed(small.feeds, hints):
        yield Sample(signature, feeds, "generated", Probe(description))


def _size(sample: Sample) -> int:
    return sum(array.size for array in sample.feeds.values())


def _rows(sample: Sample) -> int:
    return min((len(a) for a in sample.feeds.values() if a.ndim and len(a)), default=1)


def _edited(feeds: Arrays, hints: Mapping[str, Hints], edit: Edit) -> Arrays:
    return {key: edit(array, hints[key]) for key, array in feeds.items()}


def _malformed(feeds: Arrays, hints: Mapping[str, Hints]) -> Iterator[tuple[str, Arrays]]:
    """One input at a time, or the first refusal would hide the others."""
    keys = [key for key, array in feeds.items() if array.size]
    for change in (_bad_numbers, _bad_shapes):
        for key in keys[:: 1 + len(keys) // _MOST_INPUTS]:
            for what, array in change(feeds[key], hints[key]):
                yield f"{key!r} {what}", feeds | {key: array}
    if len(keys) > 1:
        yield "an axis added to each input", {k: a[..., np.newaxis] for k, a in feeds.items()}
    if any(array.ndim for array in feeds.values()):
        yield "no rows", {key: array[:0] if array.ndim else array for key, array in feeds.items()}


def _bad_shapes(array: NDArray[Any], hints: Hints) -> _Variants:
    variants = [array[..., np.newaxis], np.stack([np.roll(array, n) for n in range(3)], -1)]
    if array.ndim:
        variants += [array[..., 0], array[:1], array[:-1]]
    if array.ndim > 1:
        variants += [np.concatenate([array, array[..., :1]], -1), array[..., :-1]]
    for shape, variant in {variant.shape: variant for variant in variants}.items():
        if shape != array.shape and variant.size and (shape or [1])[0] >= hints.least_rows:
            yield f"of shape {list(shape)}", variant.copy()


def _bad_numbers(array: NDArray[Any], hints: Hints) -> _Variants:
    """Ids at and past the ends of their table. Any other integer may be a length or an offset."""
    if array.dtype.kind not in "iu" and not (hints.rows and array.dtype.kind == "f"):
        return
    flat = array.ravel().tolist()
    # Each is a few values, by their position.
    edits: list[dict[int, float]] = [{0: -1}]
    if hints.rows:
        edits += [{0: 0, -1: hints.rows - 1}, {-1: hints.rows}]
    if (hints.rows or hints.is_key) and not hints.is_size and array.dtype.kind != "f":
        limits = np.iinfo(array.dtype)
        # The second is a valid id once it is cut to 32 bits.
        edits += [{0: limits.min, -1: limits.max}, {-1: 2**32 + 1}]
    else:
        edits += [{0: flat[0] + 1}, {-1: flat[-1] + 1}, {-1: flat[-1] - 1}, {-1: flat[-1] + 1000}]
        # A kernel that trusts these reads far enough outside its input to crash.
        edits += [{0: -(10**6)}, {-1: -(10**6)}, dict.fromkeys(range(len(flat)), -1)]
        if len(flat) > 2:
            edits += [{0: -1, 1: flat[0] + flat[1] + 1}, {1: flat[-1] + 1}]
    for edit in edits:
        changed = array.copy()
        try:
            with np.errstate(over="raise"):
                changed.put(list(edit), np.array(list(edit.values()), array.dtype))
        except ArithmeticError:
            continue
        yield f"holding {' and '.join(map(str, dict.fromkeys(edit.values())))}", changed
