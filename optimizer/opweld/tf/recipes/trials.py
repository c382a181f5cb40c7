"""Wide-ranging values for a block's inputs, and which differences in its results count."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from opweld.backend import Arrays
from opweld.config import Config
from opweld.measure.compare import compare, compare_layout
from opweld.recipes.schema import Range

# The mildest first, so that a failure shows the plainest input. The cube of the last is finite.
_SCALES = (1, 10, 0.1, 100, 0.01, 1e3, 1e4, 1e-4, 1e6, 1e-6, 1e9, 1e-9, 1e12)
_LARGEST_LANDMARK = 1e30
# How far the replacement may be off, in multiples of how far noise moves the pattern.
_SLACK = 4


def is_float(dtype: np.dtype[Any]) -> bool:
    # By name, since bfloat16 is not of NumPy's float kind.
    return "float" in dtype.name


def rounding_error(dtype: np.dtype[Any]) -> float:
    """What a few steps may lose. Kernels compute the 16-bit floats in 32 bits."""
    return float(np.spacing(dtype.type(1))) * (16 if dtype.itemsize > 2 else 2)


def bounds(dtype: np.dtype[Any], stated: Range | None) -> tuple[float, float]:
    """The lowest and the highest value of the type within the range."""
    # Some kernels trap on the lowest integer, and a double does not hold the highest.
    most = min(float(tf.as_dtype(dtype).max), math.inf if is_float(dtype) else 2**53)
    least = 0 if dtype.kind == "u" else -most
    low, high = stated or (None, None)
    low, high = least if low is None else max(low, least), most if high is None else min(high, most)
    return (low, high) if is_float(dtype) else (math.ceil(low), math.floor(high))


def trials(
    typical: Arrays, varied: Iterable[str], ranges: Mapping[str, Range], landmarks: Iterable[float]
) -> Iterator[Arrays]:
    """`typical`, then other values for the `varied` inputs. `landmarks` may be thresholds."""
    rng = np.random.default_rng(0)

    def fitted(key: str, values: NDArray[Any]) -> NDArray[Any]:
        dtype = typical[key].dtype
        if dtype.kind == "b":
            return np.asarray(rng.random(np.shape(values)) < 0.5)
        return np.asarray(np.clip(values, *bounds(dtype, ranges.get(key)))).astype(dtype)

    start = typical | {key: fitted(key, typical[key]) for key in ranges if key in typical}
    yield start
    floats = [key for key in varied if is_float(typical[key].dtype)]
    # Apart from the floats: an id that the pattern refuses would hide them.
    integers = [key for key in varied if typical[key].dtype.kind in "biu"]
    marks = [0, 0.5, 1, 2.5, *landmarks, *(b for pair in ranges.values() for b in pair if b)]
    marks = [mark for mark in marks if abs(mark) <= _LARGEST_LANDMARK]
    for keys in filter(None, [floats, integers]):
        draws = (_draws(rng, typical[key].shape, marks) for key in keys)
        for number, drawn in enumerate(zip(*draws, strict=True)):
            values = {key: fitted(key, array) for key, array in zip(keys, drawn, strict=True)}
            yield start | values
            if len(keys) > 1 and number % 3 == 0:
                alone = keys[rng.integers(len(keys))]
                yield start | {alone: values[alone]}


def _draws(
    rng: np.random.Generator, shape: tuple[int, ...], marks: Sequence[float]
) -> Iterator[NDArray[Any]]:
    for scale in _SCALES:
        yield scale * rng.normal(size=shape)
        yield scale * abs(rng.normal(size=shape))
        yield -scale * abs(rng.normal(size=shape))
        yield scale + rng.normal(size=shape) * min(scale, 1)
    for _ in range(4):
        yield np.asarray(rng.choice(marks, shape) * rng.choice([-1, 1], shape))
        yield np.asarray(
            rng.choice(marks, shape) * rng.choice([-2, -1.001, 0.999, 1.001, 2], shape)
        )
    for mark in rng.permutation(sorted(set(marks)))[:16]:
        yield np.asarray(mark * rng.random(shape))


def difference(
    want: NDArray[Any], got: NDArray[Any], shaken: Iterable[NDArray[Any] | None], config: Config
) -> str | None:
    """What is wrong with `got`, if noise on the pattern's operands does not explain it.

    `shaken` are the pattern's results under noise, None for a refusal. Each is computed on demand.
    """
    problem = compare_layout(want, got).problem
    if problem is None:
        with np.errstate(all="ignore"):
            wrong = _beyond_rounding(want, got, config)
        if not wrong.any():
            return None
    for other in shaken:
        if other is None or other.shape != want.shape:
            return None
        if problem is None:
            with np.errstate(all="ignore"):
                wrong &= _beyond_rounding(want, got, config, other)
            if not wrong.any():
                return None
    return problem or compare(want, np.where(wrong, got, want), 0, 0).problem


def _beyond_rounding(
    want: NDArray[Any], got: NDArray[Any], config: Config, shaken: NDArray[Any] | None = None
) -> NDArray[np.bool_]:
    shaken = want if shaken is None else shaken
    if not is_float(want.dtype) and want.dtype.kind != "c":
        return np.asarray((got != want) & (shaken == want))
    error = rounding_error(want.dtype)
    want, got, shaken = (a.astype(np.result_type(np.float64, a.dtype)) for a in (want, got, shaken))
    # A pattern that gives no number promises nothing.
    sound = np.isfinite(want) & np.isfinite(shaken)
    allowed = config.atol + config.rtol * abs(want) + _SLACK * abs(shaken - want)
    allowed += error * abs(want[sound]).max(initial=0)
    return np.asarray(sound & ~(abs(got - want) <= allowed))
