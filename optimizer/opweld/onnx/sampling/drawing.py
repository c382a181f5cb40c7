"""The values of one generated request."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.onnx.sampling.ranges import Offsets, Range

_WORDS = (b"a", b"b", b"the quick fox", b"", "é".encode(), b"1")


class Drawing:
    """Unless `varied`, values are the plainest that are valid. `shortest` bounds any length."""

    def __init__(self, seed: int, varied: bool, shortest: int) -> None:
        self._random = np.random.default_rng(seed)
        self._seed, self._varied, self._shortest = seed, varied, shortest

    def offsets(self, cut: Offsets, count: int, ids: int) -> NDArray[Any]:
        """Bags of uneven length, some of them empty, that cover the ids."""
        bags = count - (cut.closed and not cut.are_lengths)
        inner = np.sort(self._random.integers(ids + 1, size=max(bags - 1, 0)))
        bounds = np.concatenate([[0], inner, [ids]])
        return (np.diff(bounds) if cut.are_lengths else bounds)[:count]

    def values(self, dtype: str, shape: tuple[int, ...], allowed: Range) -> NDArray[Any]:
        if dtype != "string":
            return np.asarray(self._numbers(np.dtype(dtype), shape, allowed)).astype(dtype)
        words = [key.encode() for key in allowed.keys if isinstance(key, str)]
        pool = np.array([*words, *_WORDS] if self._varied or not words else words, object)
        return np.asarray(pool[self._random.integers(len(pool), size=shape)], object)

    def _numbers(self, dtype: np.dtype[Any], shape: tuple[int, ...], allowed: Range) -> Any:
        random, varied = self._random, self._varied
        if keys := [key for key in allowed.keys if isinstance(key, int)]:
            return random.choice(keys, shape)
        if allowed.is_length and (len(shape) < 2 or shape[1] == 1 or allowed.limit is None):
            return self._lengths(shape, allowed.limit - 1 if allowed.limit else self._shortest)
        if allowed.limit is not None:
            # Floats hold whole numbers only so far.
            exact = (
                np.iinfo(dtype).max
                if dtype.kind in "iu"
                else 2 ** (24 if dtype.itemsize > 2 else 8)
            )
            ids = random.integers(min(allowed.limit, exact), size=shape)
            if allowed.padding is None or len(shape) != 2 or shape[1] < 2:
                return ids
            ended = np.arange(shape[1]) >= self._lengths((shape[0], 1), shape[1])
            return np.where(ended, allowed.padding, ids)
        if dtype.kind == "b":
            return random.integers(2, size=shape) if varied else np.ones(shape)
        if dtype.kind in "iu":
            # Ones are valid as a mask, a length, a count and a divisor.
            top = 128 if dtype.itemsize == 1 else random.choice([2, 2, 5])
            return random.integers(top, size=shape) if varied else np.ones(shape)
        return random.standard_normal(shape) if varied else random.uniform(0.05, 1, shape)

    def _lengths(self, shape: tuple[int, ...], longest: int) -> NDArray[Any]:
        """The same for each input of a request, so that lengths and padding agree."""
        shares = np.random.default_rng(self._seed).random(shape)
        return 1 + (shares * max(longest, 1)).astype(np.int64)
