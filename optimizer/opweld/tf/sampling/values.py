"""Draws values from a domain."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from opweld.measure.extremes import Edit
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.sampling.domains import Domain

_ODD_STRINGS = [b" ", b"0", b"-1", b"a\0b", b"\xff\xfe", "\u00e9\u63a8".encode(), b"x" * 300]
# An input that has this much taken from it, such as a timestamp, is itself about that large.
_LARGE_OFFSET = 1000


@dataclass(frozen=True)
class Style:
    """The kind of request to draw."""

    batch: int
    steps: int = 20  # Every unknown size after the batch's.
    longest_list: int = 1  # Of sparse and ragged rows. Models that densify them take only one.
    rank: int = 2  # Of inputs that do not state one.
    missing: float = 0.0  # The share of values that are missing.
    edges: float = 0.0  # The share of values at a boundary, or oddly spelled.
    wild: bool = False  # Whether edges may be out of range, so that the request is refused.
    edit: Edit = lambda array, hints: array


# Makes this many strings that a parser op accepts.
Encoder = Callable[["Drawer", Node, int], list[bytes]]


@dataclass
class Drawer:
    """Draws the values of one request."""

    rng: np.random.Generator
    style: Style
    domain: Callable[[Tensor], Domain]
    encoders: Mapping[str, Encoder]
    _lengths: dict[tuple[int, int], NDArray[Any]] = field(default_factory=dict)

    def lengths(self, rows: int, longest: int | None = None) -> NDArray[Any]:
        """The same for all lists of a request, so that ids and their weights line up."""
        longest = longest or self.style.longest_list
        if (rows, longest) not in self._lengths:
            absent = self.rng.random(rows) < self.style.missing
            self._lengths[rows, longest] = ~absent * self.rng.integers(1, longest + 1, rows)
        return self._lengths[rows, longest]

    def draw(self, tensor: Tensor, shape: tuple[int, ...]) -> NDArray[Any]:
        domain = self.domain(tensor)
        if parser := domain.parser:
            texts = self.encoders[parser.op](self, parser, math.prod(shape))
            return np.array(texts, object).reshape(shape)
        values = _plain(self.rng, domain, tensor.dtype, shape, self.style)
        return self.style.edit(values, domain.hints)


def _plain(
    rng: np.random.Generator, domain: Domain, dtype: tf.DType, shape: tuple[int, ...], style: Style
) -> NDArray[Any]:
    if dtype == tf.bool:
        return np.asarray(rng.random(shape) < 0.5)
    edges: list[Any]
    if dtype == tf.string:
        values, edges = _strings(rng, domain, shape)
        missing = domain.sentinels or ([] if domain.is_number_text else [b""])
    elif dtype.is_integer:
        values, edges = _integers(rng, domain, shape, style)
        missing = domain.sentinels or ([0] if domain.is_length else [])
    else:
        values, edges = _reals(rng, domain, shape)
        missing = domain.sentinels or [0.0]
    # Most categories are in the vocabulary, and a few are not.
    for pool, share in ((domain.words, 0.85), (edges, style.edges), (missing, style.missing)):
        if pool:
            picks = np.array(pool, object)[rng.integers(len(pool), size=shape)]
            values = np.where(rng.random(shape) < share, np.array(picks, object), values)
    if dtype == tf.string:
        return np.array(values, object)
    return np.array(np.asarray(values).tolist()).reshape(shape).astype(dtype.as_numpy_dtype)


def _strings(
    rng: np.random.Generator, domain: Domain, shape: tuple[int, ...]
) -> tuple[Any, list[bytes]]:
    form, top = (b"%d", 10) if domain.is_number_text else (b"%08x", 2**32)
    texts = [form % number for number in rng.integers(top, size=shape).ravel()]
    return np.array(texts, object).reshape(shape), [] if domain.is_number_text else _ODD_STRINGS


def _integers(
    rng: np.random.Generator, domain: Domain, shape: tuple[int, ...], style: Style
) -> tuple[Any, list[int]]:
    limits = [int(limit) for limit in domain.thresholds if 1 < limit < 2**31]
    if domain.is_length:
        top = (domain.longest or style.steps) + 1
    else:
        # With nothing to go on, 0 and 1 suit a mask, a flag and a count alike.
        unbounded = 10**6 if domain.is_hashed or domain.words else 2
        top = domain.rows or max(limits, default=unbounded)
    edges = [0, top - 1, *(limit - 1 for limit in limits if limit <= top)]
    return rng.integers(top, size=shape), edges + ([-2, -1, top, top + 7] if style.wild else [])


def _reals(
    rng: np.random.Generator, domain: Domain, shape: tuple[int, ...]
) -> tuple[Any, list[float]]:
    if domain.rows:
        return rng.integers(domain.rows, size=shape), [0, domain.rows - 1]
    limits = [limit for limit in domain.thresholds if np.isfinite(limit)]
    if len(limits) > 1:
        return rng.uniform(min(limits) - 1, max(limits) + 1, shape), limits
    if domain.is_positive:
        return rng.uniform(0.1, 3, shape), [1.0]
    zeros = [zero for zero in domain.hints.zeros if zero.size == 1 or zero.shape == shape[-1:]]
    offsets = [np.where(np.abs(zero) > _LARGE_OFFSET, zero, 0).squeeze() for zero in zeros]
    if any(offset.any() for offset in offsets):
        return rng.normal(size=shape) + max(offsets, key=np.count_nonzero), []
    return rng.normal(size=shape), [0.0, 1.0, -1.0, *limits]
