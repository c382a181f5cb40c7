"""Requests with very large and very small floats, and with values on and beside thresholds.

A request is given as a function that builds it, passing each array of values through an `Edit`.
That way a sampler can reach values that it then serializes, such as those of a `tf.Example`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.backend import Arrays, Hints, Probe, Sample

Edit = Callable[[NDArray[Any], Hints], NDArray[Any]]
Build = Callable[[Edit], Arrays]
_Twist = Callable[[np.random.Generator, NDArray[Any], Hints], NDArray[Any]]

_SCALES = (30.0, 1e3, 1e6, 1e12, 1e-6, 1e-30)
_OVERFLOWS_FROM = 1e6
# Distances from a threshold, in units in the last place.
_STEPS = (0, 0, 0, -1, 1, -1, 1, -2, 2, -4, 4)
_DRAWS_FOR_EACH_THRESHOLD = 24
_MOST_REPEATS = 16
_NEARBY = 6
_NUDGE_ULPS = 8
# An output jumps at a threshold by design, so its conditioning is measured this far to one side.
_ASIDE_ULPS = 256


def value_probes(signature: str, small: Build, large: Build) -> Iterator[Sample]:
    """Thresholds take many draws, so they go into the `large` request."""

    def sample(
        description: str,
        build: Build,
        twist: _Twist,
        seed: int,
        aside: int | None,
        may_overflow: bool = False,
    ) -> Sample:
        nearby = tuple if aside is None else partial(_nearby, build, twist, seed, aside)
        feeds = build(partial(twist, np.random.default_rng(seed)))
        return Sample(signature, feeds, "generated", Probe(description, nearby, may_overflow))

    inputs = _survey(small)
    if any(_is_scalable(array, hints) for array, hints in inputs):
        for scale in _SCALES:
            twist = partial(_scaled, scale)
            yield sample(f"floats times {scale:g}", small, twist, 0, 0, scale >= _OVERFLOWS_FROM)
    # What cancels exactly leaves nothing to amplify, so these are held to the tolerances.
    for turn in range(min(max((len(hints.zeros) for _, hints in inputs), default=0), 4)):
        yield sample("values that cancel a constant", small, partial(_at_zero, turn), turn, None)
    if any(hints.thresholds or hints.zeros for _, hints in inputs):
        wanted = max(
            len([*hints.thresholds, *hints.zeros]) * _DRAWS_FOR_EACH_THRESHOLD / len(array)
            for array, hints in ((np.atleast_1d(a), h) for a, h in _survey(large))
        )
        for seed in range(min(math.ceil(wanted), _MOST_REPEATS)):
            yield sample("values on and beside thresholds", large, _at_marks, seed, _ASIDE_ULPS)


def _survey(build: Build) -> list[tuple[NDArray[Any], Hints]]:
    seen = []

    def note(array: NDArray[Any], hints: Hints) -> NDArray[Any]:
        if array.size:
            seen.append((array, hints))
        return array

    build(note)
    return seen


def _nearby(build: Build, twist: _Twist, seed: int, aside: int) -> list[Arrays]:
    noise = np.random.default_rng(0)

    def nudge(rng: np.random.Generator, array: NDArray[Any], hints: Hints) -> NDArray[Any]:
        array = twist(rng, array, hints)
        if not _is_scalable(array, hints):
            return array
        ulps = aside + noise.uniform(-_NUDGE_ULPS, _NUDGE_ULPS, array.shape)
        # Doubles are usually cast to single precision on their way in.
        unit = max(np.finfo(array.dtype).eps, np.finfo(np.float32).eps)
        return _like(array, array * (1 - ulps * unit))

    return [build(partial(nudge, np.random.default_rng(seed))) for _ in range(_NEARBY)]


def _is_scalable(array: NDArray[Any], hints: Hints) -> bool:
    return array.dtype.kind == "f" and not (hints.rows or hints.is_size)


def _scaled(
    scale: float, rng: np.random.Generator, array: NDArray[Any], hints: Hints
) -> NDArray[Any]:
    return _like(array, array.astype(float) * scale) if _is_scalable(array, hints) else array


def _at_zero(
    turn: int, rng: np.random.Generator, array: NDArray[Any], hints: Hints
) -> NDArray[Any]:
    if not _takes(hints.zeros, array, hints):
        return array
    marks = _spread(rng, hints.zeros[turn % len(hints.zeros)], array.shape)
    return np.where(np.isfinite(marks), _like(array, marks), array)


def _at_marks(rng: np.random.Generator, array: NDArray[Any], hints: Hints) -> NDArray[Any]:
    pool = [*hints.thresholds, *hints.zeros]
    if not _takes(pool, array, hints):
        return array
    marks, choice = np.empty(array.shape), rng.integers(len(pool), size=array.shape)
    for index in np.unique(choice):
        marks = np.where(choice == index, _spread(rng, pool[index], array.shape), marks)
    steps = rng.choice(_STEPS, array.shape)
    if array.dtype.kind == "f":
        # Never a denormal, which a runtime flushes to zero on some of its threads only.
        units = np.spacing(np.abs(_like(array, marks))).clip(np.finfo(array.dtype).tiny)
        beside = _like(array, marks) + steps * units.astype(float)
    else:
        beside = marks + np.sign(steps)
    return np.where(np.isfinite(marks), _like(array, beside), array)


def _takes(marks: Sequence[NDArray[Any]], array: NDArray[Any], hints: Hints) -> bool:
    return bool(marks) and array.dtype.kind in "fiu" and not hints.is_size


def _spread(rng: np.random.Generator, marks: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """A mark for each value: its column's, or any where the columns do not line up."""
    marks = np.asarray(marks, float).ravel()
    if shape[-1:] == marks.shape:
        return np.broadcast_to(marks, shape)
    return np.asarray(rng.choice(marks, shape))


def _like(array: NDArray[Any], values: Any) -> NDArray[Any]:
    """The nearest values of the array's type."""
    if array.dtype.kind == "f":
        largest = float(np.finfo(array.dtype).max) / 2
        return np.asarray(np.clip(values, -largest, largest), array.dtype)
    limits = np.iinfo(array.dtype)
    bounds = max(limits.min, -(2**62)), min(limits.max, 2**62)
    return np.asarray(np.clip(np.rint(np.nan_to_num(values)), *bounds), array.dtype)
