"""Reads a loop body's matrices as linear forms, such as `x W + h U + b`.

Exports differ in where they concatenate, multiply, add and split. All of that is linear, so
`split([x, h] W + b)[1]` and `x W1 + b1 + split(h U)[0]` come out as the same kind of value.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.tf.graph.loops import Loop
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.patterns import uniform_value
from opweld.tf.passes.recurrent.reading import LARGEST_WEIGHT_MIB, DiffersError, constant, listed
from opweld.tf.passes.recurrent.steps import READS, sequence_read_by

_SLICES = ("Slice", "Split", "SplitV", "StridedSlice")
_LAST_AXIS = (1, -1)
_MOST_TERMS = 16


@dataclass(frozen=True, eq=False)
class Term:
    """`source @ weights`, or else `source` itself, in the columns from `start` to `stop`."""

    source: Tensor
    start: int
    stop: int
    weights: NDArray[Any] | None = None

    def moved(self, distance: int) -> "Term":
        return replace(self, start=self.start + distance, stop=self.stop + distance)

    def within(self, start: int, stop: int) -> "Term":
        """The part in these columns, which are then counted from `start`."""
        first, last = max(start, self.start), min(stop, self.stop)
        if self.weights is None and (first, last) != (self.start, self.stop):
            raise DiffersError(f"it uses only some columns of {self.source.node.name}")
        part = slice(first - self.start, last - self.start)
        weights = None if self.weights is None else self.weights[:, part]
        return Term(self.source, first - start, last - start, weights)


@dataclass(frozen=True, eq=False)
class Linear:
    """The sum of some terms and a bias."""

    terms: tuple[Term, ...]
    bias: NDArray[Any]

    def __post_init__(self) -> None:
        if len(self.terms) > _MOST_TERMS:
            raise DiffersError("a gate has more terms than a GRU's")

    @property
    def width(self) -> int:
        return len(self.bias)

    def columns(self, start: int, stop: int) -> "Linear":
        kept = (t for t in self.terms if max(start, t.start) < min(stop, t.stop))
        return Linear(tuple(term.within(start, stop) for term in kept), self.bias[start:stop])

    def plus(self, other: "Linear") -> "Linear":
        if other.width != self.width:
            raise DiffersError(f"it adds {other.width} columns to {self.width}")
        return Linear(self.terms + other.terms, self.bias + other.bias)

    def times(self, matrix: NDArray[Any]) -> "Linear":
        if self.bias.any() or any(term.weights is not None for term in self.terms):
            raise DiffersError("a gate applies more than one layer to its input")
        if matrix.ndim != 2 or len(matrix) != self.width:
            raise DiffersError(f"it multiplies {self.width} columns by a {matrix.shape} matrix")
        width = matrix.shape[1]
        terms = (Term(t.source, 0, width, matrix[t.start : t.stop]) for t in self.terms)
        return Linear(tuple(terms), np.zeros(width, np.float32))


@dataclass(frozen=True)
class Gated:
    """`sigmoid(gate) * value`."""

    gate: Linear
    value: Linear


class Algebra:
    """Forms over `sources`, which are given with their widths, and over gated values of them."""

    def __init__(self, loop: Loop, sources: Mapping[Tensor, int]) -> None:
        self._loop = loop
        self._forms = {tensor: _itself(tensor, width) for tensor, width in sources.items()}
        self.gated: dict[Tensor, Gated] = {}

    def before(self, activation: str, tensor: Tensor, role: str) -> Linear:
        """The form to which `activation` was applied to give `tensor`."""
        tensor = self._loop.resolve(tensor)
        if tensor.op in _SLICES:
            return self._slice(tensor, lambda whole: self.before(activation, whole, role))
        if tensor.op != activation:
            raise DiffersError(f"the {role} comes from {tensor.op}, not from {activation}")
        return self.form(tensor.node.inputs[0])

    def form(self, tensor: Tensor) -> Linear:
        tensor = self._loop.resolve(tensor)
        if tensor not in self._forms:
            self._forms[tensor] = self._derive(tensor)
        return self._forms[tensor]

    def _derive(self, tensor: Tensor) -> Linear:
        node = tensor.node
        if self._loop.is_outside(tensor):
            raise DiffersError(f"a gate also depends on {node.name}, from outside the loop")
        if node.op in _SLICES:
            return self._slice(tensor, self.form)
        if node.op in ("AddV2", "BiasAdd"):
            return self._sum(node)
        if node.op == "MatMul" and not node.attr("transpose_a"):
            if (matrix := constant(self._loop, node.inputs[1])) is None:
                raise DiffersError(
                    f"the weights of {node.name} are not fixed, or exceed {LARGEST_WEIGHT_MIB} MiB"
                )
            return self.form(node.inputs[0]).times(matrix.T if node.attr("transpose_b") else matrix)
        if node.op == "ConcatV2" and listed(self._loop, node.inputs[-1]) in _LAST_AXIS:
            return _side_by_side([self.form(part) for part in node.inputs[:-1]])
        if node.op == "Mul":
            return self._product(tensor)
        raise DiffersError(f"a gate depends on {node}, which a GRU does not have")

    def _sum(self, node: Node) -> Linear:
        left, right = node.inputs
        for operand, other in ((left, right), (right, left)):
            if (bias := constant(self._loop, other)) is not None:
                form = self.form(operand)
                if bias.shape not in ((), (1,), (form.width,), (1, form.width)):
                    raise DiffersError(f"{node.name} adds a bias of shape {bias.shape}")
                return Linear(form.terms, form.bias + bias.ravel())
        return self.form(left).plus(self.form(right))

    def _product(self, tensor: Tensor) -> Linear:
        for operand, other in (tensor.node.inputs, tensor.node.inputs[::-1]):
            if width := self._width_of_ones(self._loop.resolve(other)):
                if (form := self.form(operand)).width != width:
                    raise DiffersError(f"it multiplies {form.width} columns by {width}")
                return form
        gate, value = sorted(tensor.node.inputs, key=lambda t: self._unsliced(t).op != "Sigmoid")
        gated = Gated(self.before("Sigmoid", gate, "reset gate"), self.form(value))
        if gated.gate.width != gated.value.width:
            raise DiffersError("the reset gate is not as wide as what it resets")
        self.gated[tensor] = gated
        return _itself(tensor, gated.value.width)

    def _width_of_ones(self, tensor: Tensor) -> int | None:
        """With dropout off, Keras may hand the loop a mask of ones, a row for each example."""
        if uniform_value(tensor) != 1 or not tensor.dims or len(tensor.dims) != 2:
            return None
        sequences = (sequence_read_by(self._loop, t) for t in self._forms if t.op in READS)
        fits = any(x.dims and x.dims[1:2] == tensor.dims[:1] for x in sequences)
        return tensor.dims[1] if fits and isinstance(tensor.dims[1], int) else None

    def _unsliced(self, tensor: Tensor) -> Tensor:
        while (tensor := self._loop.resolve(tensor)).op in _SLICES:
            tensor = _sliced_operand(tensor.node)
        return tensor

    def _slice(self, tensor: Tensor, read: Callable[[Tensor], Linear]) -> Linear:
        node = tensor.node
        whole = _sliced_operand(node)
        form = read(whole)
        settings = [listed(self._loop, operand) for operand in node.inputs if operand != whole]
        columns = _column_range(tensor, settings, form.width)
        if columns is None or not 0 <= columns[0] < columns[1] <= form.width:
            raise DiffersError(f"{node} does not take a fixed range of columns")
        return form.columns(*columns)


def _itself(tensor: Tensor, width: int) -> Linear:
    return Linear((Term(tensor, 0, width),), np.zeros(width, np.float32))


def _side_by_side(parts: list[Linear]) -> Linear:
    starts = accumulate((part.width for part in parts), initial=0)
    terms = (t.moved(at) for part, at in zip(parts, starts, strict=False) for t in part.terms)
    return Linear(tuple(terms), np.concatenate([part.bias for part in parts]))


def _sliced_operand(node: Node) -> Tensor:
    return node.inputs[1 if node.op == "Split" else 0]


def _column_range(tensor: Tensor, settings: list[Any], width: int) -> tuple[int, int] | None:
    node, index = tensor.node, tensor.index
    match node.op, settings:
        case "Split", [1 | -1] if width % len(node.dtypes) == 0:
            size = width // len(node.dtypes)
            return index * size, (index + 1) * size
        case "SplitV", [[*sizes], 1 | -1]:
            sizes = [width - sum(sizes) - 1 if size == -1 else size for size in sizes]
            return (sum(sizes[:index]), sum(sizes[: index + 1])) if sum(sizes) == width else None
        case "Slice", [[0, start], [-1, size]]:
            return start, width if size == -1 else start + size
        case "StridedSlice", [[first_row, start], [_, stop], [1, 1]]:
            begin, end, ellipsis, new_axis, shrink = (
                node.attr(f"{name}_mask")
                for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
            )
            all_rows = ellipsis == 1 or (not ellipsis and end & 1 and (begin & 1 or not first_row))
            if all_rows and not new_axis and not shrink:
                part = slice(None if begin & 2 else start, None if end & 2 else stop)
                return part.indices(width)[:2]
    return None
