"""What a column computes from each value of a feature: its id, and whether to keep it.

    Apply("Select", (Apply("Equal", (text, Word(b""))), Literal(0), Hash(text, 100)))

Every number is an int64, and a flag is 0 or 1. Equal expressions are equal values, so a lowering
can compute each once. No expression fails on any value.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.plans.columns.pieces import NOTE, Operand, Step


@dataclass(frozen=True)
class Literal(Step):
    value: int | bytes


@dataclass(frozen=True)
class Word(Literal):
    value: bytes


@dataclass(frozen=True)
class Feature(Step):
    """The elements of a tensor. `dtype` is NumPy's name, or "string"."""

    tensor: Operand
    dtype: str


@dataclass(frozen=True)
class Truncated(Step):
    """Floats cast to "int32" or "int64"."""

    tensor: Operand
    dtype: str


@dataclass(frozen=True)
class Buckets(Step):
    tensor: Operand
    boundaries: tuple[float, ...]


@dataclass(frozen=True)
class Decimal(Step):
    """An integer as text."""

    number: Operand


@dataclass(frozen=True)
class Hash(Step):
    """FarmHash's fingerprint, or with a key, SipHash; modulo `buckets`."""

    text: Operand
    buckets: int
    key: tuple[int, int] | None = None


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Tables with the same contents share one. If the keys are `words`, `keys` are their sizes."""

    keys: NDArray[np.int64]
    ids: NDArray[np.int64]
    words: bytes | None = None

    @staticmethod
    def of(keys: Sequence[Any], ids: Sequence[int], are_words: bool) -> Vocabulary:
        numbers = np.array(list(map(len, keys)) if are_words else keys, np.int64)
        return Vocabulary(numbers, np.array(ids, np.int64), b"".join(keys) if are_words else None)

    @cached_property
    def extremes(self) -> tuple[int, ...]:
        return (int(self.ids.min()), int(self.ids.max())) if self.ids.size else ()


@dataclass(frozen=True)
class Find(Step):
    key: Operand
    vocabulary: Vocabulary
    default: int
    # For a lowering that keeps the framework's own table.
    handle: Any = field(default=None, compare=False, metadata=NOTE)


@dataclass(frozen=True)
class Spread(Step):
    """`ids + stride * position`, for the positions in rows of `width`."""

    ids: Operand
    width: int
    stride: int


@dataclass(frozen=True)
class Apply(Step):
    """An op of `OPERATORS`, `Select`, or `Int32`, which wraps around as a cast does.

    Text can only be compared, and with a `Word` that comes last.
    """

    op: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class CrossHash(Step):
    """The hash of each combination of a `Cross` layout."""

    cross: Operand
    buckets: int


Expression = (
    Literal | Feature | Truncated | Buckets | Decimal | Hash | Find | Spread | Apply | CrossHash
)

OPERATORS: dict[str, Callable[[int, int], int]] = {
    "AddV2": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorMod": operator.mod,
    "Minimum": min,
    "Maximum": max,
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "Less": operator.lt,
    "GreaterEqual": operator.ge,
}
_COMPARISONS = ("Equal", "NotEqual", "Less", "GreaterEqual")
_INT32, _INT64 = (-(2**31), 2**31 - 1), (-(2**63), 2**63 - 1)
TRUE = Literal(1)


def bounds(expression: Expression) -> tuple[int, int]:
    """The lowest and the highest value that it can have."""
    match expression:
        case Literal(int(value)):
            return value, value
        case Feature(_, "bool"):
            return 0, 1
        case Feature(_, "int32") | Truncated(_, "int32"):
            return _INT32
        case Buckets(_, boundaries):
            return 0, len(boundaries)
        case Hash(_, buckets) | CrossHash(_, buckets):
            return 0, buckets - 1
        case Find(_, vocabulary, default):
            ids = [default, *vocabulary.extremes]
            return min(ids), max(ids)
        case Spread(ids=inner, width=width, stride=stride):
            return bounds(inner)[0], bounds(inner)[1] + stride * (width - 1)
        case Apply(op, operands):
            low, high = _bounds_of_op(op, [bounds(operand) for operand in operands])
            return (low, high) if _INT64[0] <= low and high <= _INT64[1] else _INT64
    return _INT64


def _bounds_of_op(op: str, ranges: list[tuple[int, int]]) -> tuple[int, int]:
    if op == "Int32":
        return _INT32
    if op == "Select":
        return min(ranges[1] + ranges[2]), max(ranges[1] + ranges[2])
    left, right = ranges
    if op == "FloorMod":
        return 0, right[1] - 1
    if op in ("Equal", "NotEqual"):
        apart = left[1] < right[0] or right[1] < left[0]
        return (int(op == "NotEqual"),) * 2 if apart else (0, 1)
    corners = [int(OPERATORS[op](a, b)) for a in left for b in right]
    return min(corners), max(corners)


def apply(op: str, *operands: Expression) -> Expression:
    """`Apply`, less what cannot matter: a hash is never negative, so nothing need test for it."""
    expression = Apply(op, operands)
    low, high = bounds(expression)
    match op, operands:
        case _, (Literal(int(left)), Literal(int(right))) if (low, high) != _INT64:
            return Literal(int(OPERATORS[op](left, right)))
        case "Select", (Literal(flag), chosen, other):
            return chosen if flag else other
        case "Int32", (number,) if _INT32[0] <= min(bounds(number)) <= max(bounds(number)) <= high:
            return number
        case "AddV2", (number, Literal(0)) | (Literal(0), number):
            return number
        case "Minimum", (flag, Literal(1)) | (Literal(1), flag) if bounds(flag) == (0, 1):
            return flag
    return Literal(low) if low == high and op in _COMPARISONS else expression
