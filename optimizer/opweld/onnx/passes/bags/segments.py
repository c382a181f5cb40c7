"""Runs of different lengths, in stock ops.

`ScatterND` would be faster than `ScatterElements`, but ONNX Runtime's threads lose updates when it
adds to one row twice.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from opweld.onnx.graph.building import Builder

# `Min` and `Max` of integers.
FIRST_OPSET = 12


def scatters(opset: int, combiner: str) -> bool:
    """Whether `ScatterElements` can reduce so. If not, runs are padded to the longest."""
    return opset >= (18 if combiner == "max" else 16)


def neutral(combiner: str, dtype: Any) -> Any:
    return np.array(-np.inf if combiner == "max" else 0, dtype)


class Segments:
    """Consecutive runs with the given lengths. Each item has an `owner`, and a `place` in it."""

    def __init__(self, b: Builder, lengths: ir.Value) -> None:
        self._b, self._lengths = b, lengths
        self._ends = b.CumSum(lengths, 0)
        self._starts = b.Sub(self._ends, lengths)
        self._total = b.ReduceSum(lengths, axes=[0])
        if scatters(b.opset, "sum"):
            ones = b.filled(b.Shape(lengths), 1)
            marks = b.filled(b.Add(self._total, 1), 0)
            marks = b.ScatterElements(marks, self._ends, ones, reduction="add")
            self.owner = b.CumSum(b.Slice(marks, [0], self._total), 0)
        else:
            self.owner = b.Gather(b.NonZero(self._grid()[1]), 0)
        self.place = b.Sub(b.count_up(self._total), self.spread(self._starts))

    def spread(self, vector: ir.Value) -> ir.Value:
        """Gives each item its owner's element."""
        return self._b.Gather(vector, self.owner)

    def reduce(self, rows: ir.Value, combiner: str, width: int, dtype: Any) -> ir.Value:
        """The sum or the maximum of each run of rows."""
        b, empty = self._b, neutral(combiner, dtype)
        if scatters(b.opset, combiner):
            # It works element by element, and twice as fast on vectors as on matrices.
            size = b.Mul(b.Shape(self._lengths), width)
            index = b.Reshape(self.spread(b.Reshape(b.count_up(size), [-1, width])), [-1])
            operands = b.filled(size, empty), index, b.Reshape(rows, [-1])
            reduced = b.ScatterElements(*operands, reduction="max" if combiner == "max" else "add")
            return b.Reshape(reduced, [-1, width])
        places, within = self._grid()
        index = b.Where(within, b.Add(b.Unsqueeze(self._starts, axes=[1]), places), self._total)
        padded = b.Gather(b.concat([rows, np.full((1, width), empty)]), index)
        return b.op("ReduceMax" if combiner == "max" else "ReduceSum", padded, axes=[1], keepdims=0)

    def _grid(self) -> tuple[ir.Value, ir.Value]:
        """The places of the longest run, at least one, and which of them each run has."""
        b = self._b
        places = b.count_up(b.ReduceMax(b.concat([self._lengths, [1]]), axes=[0]))
        return places, b.Less(places, b.Unsqueeze(self._lengths, axes=[1]))
