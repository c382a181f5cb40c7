"""Rows of any length, held end to end."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


class CellError(ValueError):
    """`index` counts the rows that were being converted."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


def refuse(wrong: NDArray[Any], problem: str, shown: Any = None) -> None:
    """Raises for the first row that is `wrong`. Its entry of `shown` goes into the text."""
    if wrong.any():
        at = int(wrong.argmax())
        raise CellError(at, problem if shown is None else problem.format(shown[at]))


@dataclass(frozen=True)
class Cells:
    """One column of some rows. A cell that is missing has no values."""

    values: NDArray[Any]
    lengths: NDArray[Any]
    # Of every cell, where they are arrays of one shape.
    shape: tuple[int, ...] | None = None

    def take(self, rows: NDArray[Any]) -> Self:
        lengths = self.lengths[rows]
        if self.shape is not None:
            values = self.values.reshape(len(self.lengths), -1)[rows].ravel()
        else:
            shifts = _splits(self.lengths)[rows] - _splits(lengths)[:-1]
            values = self.values[np.repeat(shifts, lengths) + np.arange(lengths.sum())]
        return replace(self, values=values, lengths=lengths)

    def padded(self, width: int, padding: object) -> NDArray[Any]:
        if self.values.size == len(self.lengths) * width:
            return self.values.reshape(len(self.lengths), width)
        matrix = np.full((len(self.lengths), width), padding, self.values.dtype)
        matrix[np.arange(width) < self.lengths[:, None]] = self.values
        return matrix

    def rows(self) -> list[list[Any]]:
        values = self.values.tolist()
        return [values[start:end] for start, end in pairwise(_splits(self.lengths).tolist())]


def _splits(lengths: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([[0], lengths.cumsum()])


def partition(role: str, lengths: NDArray[Any]) -> NDArray[Any]:
    """What cuts values into rows of these lengths, in the spelling that `role` names."""
    splits = _splits(lengths)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    return {
        "lengths": lengths,
        "row_splits": splits,
        "row_starts": splits[:-1],
        "row_limits": splits[1:],
        "row_ids": rows,
        "indices": np.stack([rows, np.arange(len(rows)) - splits[rows]], axis=1),
        "dense_shape": np.array([len(lengths), max(1, lengths.max())]),
    }[role]


def rows_of(role: str, part: NDArray[Any]) -> int:
    """The number of rows that a part of a sparse or ragged value tells of, or 0."""
    if role in ("dense_shape", "row_ids") and part.size:
        return int(part.flat[0] if role == "dense_shape" else part.max() + 1)
    return 0 if role in ("indices", "row_ids") else part.size - (role == "row_splits")
