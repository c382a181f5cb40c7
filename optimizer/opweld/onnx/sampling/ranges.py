"""Finds the values and sizes that inputs may take, by following them to the ops that use them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from opweld.onnx.graph.bags import Bag, loop_of, read_bag
from opweld.onnx.graph.facts import numbers, slice_spans
from opweld.onnx.graph.nodes import (
    array_of,
    constant_tensor,
    made_by,
    operand,
    standard_op,
    subgraphs,
)
from opweld.onnx.graph.rewriting import MissError
from opweld.onnx.graph.shapes import Shapes
from opweld.onnx.graph.views import field_of
from opweld.plans.sizes import Dim, Dims, Symbolic, product

# These hand on elements of their first input, or of any input, unchanged in value.
_MOVE_FIRST = {
    *("Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Slice", "Split", "Gather", "GatherElements", "GatherND", "Expand", "Tile", "Pad", "Abs"),
    *("Compress", "Unique", "Floor", "ReduceMax", "ReduceMin", "SequenceAt", "SplitToSequence"),
}
_MOVE_ANY = {"Concat", "Where", "Max"}
_INDEX_ALONG_AXIS = {"Gather", "GatherElements", "Scatter", "ScatterElements"}
_RECURRENT = {"RNN", "GRU", "LSTM"}
_KEY_ATTRIBUTES = ("keys_strings", "cats_strings", "pool_strings", "keys_int64s", "cats_int64s")

_SIZE_OPERANDS = {
    *(("Range", 0), ("Range", 1), ("ConstantOfShape", 0), ("Expand", 1), ("Tile", 1)),
    *(("OneHot", 1), ("Pad", 1), ("Loop", 0), ("Resize", 2), ("Resize", 3)),
}
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_MOST_THRESHOLDS = 64

# An input's name, and some columns of it if it is a matrix that the model takes apart.
Part = tuple[str, tuple[int, ...] | None]
# The parts whose elements a value holds, or the symbolic dimensions up to which it counts, each
# with the most that was added to them.
_Origins = dict[Part | Symbolic, int]


@dataclass
class Range:
    """`limit` is exclusive. `keys` are values that the model's own tables list."""

    limit: int | None = None
    keys: list[int | str] = field(default_factory=list)
    is_length: bool = False
    # Ids may be this one where a sequence has ended.
    padding: int | None = None
    thresholds: list[float] = field(default_factory=list)
    zeros: list[float] = field(default_factory=list)
    is_size: bool = False


@dataclass(frozen=True)
class Offsets:
    """An input that cuts the input `ids` into bags."""

    ids: str
    # Whether it ends with the number of ids, or holds the bags' lengths instead.
    closed: bool
    are_lengths: bool


class Ranges:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._shapes = Shapes(model)
        self._origins: dict[ir.Value | None, _Origins] = {}
        self._ranges: dict[Part | Dim, Range] = defaultdict(Range)
        self._required: dict[Dim, int] = {}
        self.offsets: dict[str, Offsets] = {}
        # Inputs that have an element for each of another's.
        self.as_long_as: dict[str, str] = {}
        self._walk(model.graph, [{(str(value.name), None): 0} for value in model.graph.inputs])

    def of_values(self, name: str) -> dict[tuple[int, ...] | None, Range]:
        """Of the whole input, under None, and then of some of its columns."""
        parts = {p[1]: r for p, r in self._ranges.items() if isinstance(p, tuple) and p[0] == name}
        return {None: Range(), **parts}

    def stale_batch(self) -> int | None:
        """The batch size that the model notes on inner values, though its inputs allow others."""
        values = (value for node in self._model.graph for value in node.outputs)
        noted = (value.shape[0] for value in values if value.shape and self._shapes.is_stale(value))
        return next((size for size in noted if isinstance(size, int)), None)

    def of_size(self, value: ir.Value, axis: int) -> tuple[int | None, int | None]:
        """The least and the most that an input's symbolic dimension can be, where known."""
        if (dims := self._shapes.dims(value)) is None:
            return None, None
        required = self._required.get(dims[axis])
        return required, required or self._ranges[dims[axis]].limit

    def _walk(self, graph: ir.Graph, arguments: list[_Origins]) -> list[_Origins]:
        self._origins.update(zip(graph.inputs, arguments, strict=False))
        for node in graph:
            self._record(node)
            self._origins.update(zip(node.outputs, self._follow(node), strict=False))
        return [self._origins.get(value, {}) for value in graph.outputs]

    def _follow(self, node: ir.Node) -> list[_Origins]:
        inputs = [self._origins.get(value, {}) for value in node.inputs]
        op = standard_op(node)
        if (function := self._model.functions.get(node.op_identifier())) is not None:
            return self._walk(function.graph, inputs)
        if bodies := subgraphs(node):
            results = [self._walk(body, inputs)[op == "Loop" :] for body in bodies]
            return [_merge(list(column)) for column in zip(*results, strict=False)]
        if op in ("Slice", "Split", "Gather") and (columns := self._columns(node)):
            return columns
        if op in _MOVE_FIRST or node.op_type == "ArrayFeatureExtractor":
            return inputs[:1] * len(node.outputs)
        if op == "Range" and isinstance(
            count := (self._dims(node.outputs[0]) or (0,))[0], Symbolic
        ):
            return [{count: 0}]
        if op in _MOVE_ANY:
            return [_merge(inputs)]
        if op in ("Add", "Sub"):
            added = self._largest(node.inputs[1]) + self._largest(node.inputs[0])
            shift = added if op == "Add" else -self._largest(node.inputs[1])
            return [{name: offset + shift for name, offset in _merge(inputs).items()}]
        return []

    def _columns(self, node: ir.Node) -> list[_Origins]:
        """Of each output, if the node cuts them from an input that is a matrix."""
        with suppress(MissError):
            fields = [field_of(self._shapes, value) for value in node.outputs]
            source = fields[0].source
            if source in self._model.graph.inputs and len(self._dims(source)) == 2:
                return [{(str(source.name), None if f.is_whole else f.columns): 0} for f in fields]
        return []

    def _largest(self, value: ir.Value | None) -> int:
        tensor = constant_tensor(value)
        if tensor is None or not tensor.dtype.is_integer() or not 0 < tensor.size <= 2**16:
            return 0
        return max(int(array_of(tensor).max()), 0)

    def _record(self, node: ir.Node) -> None:
        for indices, size in self._lookups(node):
            for name, offset in self._origins.get(indices, {}).items():
                self._restrict(name, size - offset)
                # As in `x[length - 1]`.
                self._ranges[name].is_length |= offset == -1
        self._record_constants(node)
        if loop := loop_of(node):
            with suppress(MissError):
                self._record_bag(read_bag(node, loop, self._shapes))
        for dim, other in self._matched_dims(node):
            if isinstance(dim, Symbolic) and isinstance(other, int) and other:
                self._required[dim] = other
        if standard_op(node) == "Slice":
            self._record_slice(node)
        for name in self._origins.get(operand(node, 0), {}):
            for key in _KEY_ATTRIBUTES:
                if key in node.attributes:
                    self._ranges[name].keys += node.attributes[key].value or ()
        if standard_op(node) in _RECURRENT:
            for name in self._origins.get(operand(node, 4), {}):
                self._ranges[name].is_length = True

    def _restrict(self, origin: Part | Dim, limit: int) -> None:
        found = self._ranges[origin]
        found.limit = max(min(limit, found.limit or limit), 1)

    def _record_constants(self, node: ir.Node) -> None:
        """Notes what values are compared with, what cancels them, and whether they are sizes."""
        op = standard_op(node)
        for position, value in enumerate(node.inputs):
            other = self._numbers(operand(node, 1 - position) if position < 2 else None)
            for found in (self._ranges[origin] for origin in self._origins.get(value, {})):
                found.is_size |= (op, position) in _SIZE_OPERANDS
                if op in ("Add", "Sub"):
                    found.zeros += [-n if op == "Add" else n for n in other[:1]]
                elif op in _COMPARISONS and len(other) > 2 and other == list(range(len(other))):
                    # As in `arange(steps) < length`.
                    found.is_length, found.limit = True, min(len(other) + 1, found.limit or 1 << 30)
                elif op in _COMPARISONS:
                    found.thresholds += other[:_MOST_THRESHOLDS]
                    if len(other) == 1 and float(other[0]).is_integer():
                        found.padding = int(other[0])

    def _numbers(self, value: ir.Value | None) -> list[float]:
        """The distinct elements of a small constant, perhaps repeated for each example."""
        while node := made_by(value, "Cast", "Expand", "Tile", "Unsqueeze", "Reshape"):
            value = node.inputs[0]
        if made_by(value, "Range") and (count := numbers(self._shapes.dims(value))):
            return list(range(min(count[0], 2**16)))
        tensor = constant_tensor(value)
        if tensor is None or tensor.size > 2**16 or tensor.dtype == ir.DataType.STRING:
            return []
        return list(np.unique(array_of(tensor).astype(np.float64)).tolist())

    def _record_bag(self, bag: Bag) -> None:
        ids = self._input_behind(bag.ids)[0]
        for origin in self._origins.get(bag.ids, {}):
            self._ranges[origin].padding = bag.padding
        if ids and (weights := self._input_behind(bag.weights)[0]):
            self.as_long_as[weights] = ids
        offsets, ops = self._input_behind(bag.offsets)
        if ids and offsets and offsets != ids:
            self.offsets[offsets] = Offsets(ids, bag.closed, are_lengths="CumSum" in ops)

    def _input_behind(self, value: ir.Value | None) -> tuple[str | None, set[str]]:
        """The input that a vector is made of, and the ops in between."""
        ops = set()
        while node := made_by(value, *_MOVE_FIRST, "Concat", "CumSum", "ScatterElements"):
            ops.add(node.op_type)
            value = next((v for v in node.inputs if v and constant_tensor(v) is None), None)
        return value.name if value and value in self._model.graph.inputs else None, ops

    def _record_slice(self, node: ir.Node) -> None:
        """Such as the first `length` rows of a table of positions."""
        dims = self._dims(node.inputs[0])
        for span in slice_spans(node, self._shapes.of_inputs(node)) or ():
            for size in dims[span.axis :][:1]:
                if isinstance(span.end, Symbolic) and isinstance(size, int):
                    self._restrict(span.end, size)

    def _matched_dims(self, node: ir.Node) -> list[tuple[Dim, Dim]]:
        """Pairs of dimensions that must be equal."""
        left, right = self._dims(operand(node, 0)), self._dims(operand(node, 1))
        match standard_op(node):
            case "Add" | "Sub" | "Mul" | "Div":
                pairs = [p for p in zip(left[::-1], right[::-1], strict=False) if 1 not in p]
            case "MatMul" if left and right:
                pairs = [(left[-1], right[-2:][0])]
            case "Gemm" if len(left) == len(right) == 2:
                flips = [bool(node.attributes.get_int(name)) for name in ("transA", "transB")]
                pairs = [(left[not flips[0]], right[flips[1]])]
            case "Conv" if len(left) == len(right) > 2:
                pairs = [(left[1], product([right[1], node.attributes.get_int("group") or 1]))]
            case _:
                pairs = []
        return pairs + [(b, a) for a, b in pairs]

    def _dims(self, value: ir.Value | None) -> Dims:
        return self._shapes.dims(value) or ()

    def _lookups(self, node: ir.Node) -> Iterator[tuple[ir.Value | None, int]]:
        """Operands that index something, each with the size of that."""
        op, dims = standard_op(node), self._dims(operand(node, 0))
        if op == "OneHot":
            for depth in self._shapes[node.inputs[1]].integers or ():
                yield node.inputs[0], depth
        elif node.op_type == "EmbedLayerNormalization":
            for ids, table in ((0, 2), (1, 4)):
                rows = self._dims(operand(node, table))[:1]
                yield from ((operand(node, ids), n) for n in rows if isinstance(n, int))
        elif op in _INDEX_ALONG_AXIS or node.op_type == "GatherBlockQuantized":
            axis = node.attributes.get_int("axis", 0) or 0
            yield from ((node.inputs[1], n) for n in dims[axis:][:1] if isinstance(n, int))
        elif op in ("GatherND", "ScatterND"):
            width = (self._dims(node.inputs[1]) or (1,))[-1]
            indexed = dims[node.attributes.get_int("batch_dims", 0) :]
            indexed = indexed[: width if isinstance(width, int) else 1]
            yield from ((node.inputs[1], n) for n in indexed if isinstance(n, int))
        elif op in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"):
            yield from ((node.inputs[1], n) for n in dims[1:2] if isinstance(n, int))


def _merge(origins: list[_Origins]) -> _Origins:
    merged: _Origins = {}
    for name, offset in (entry for part in origins for entry in part.items()):
        merged[name] = max(offset, merged.get(name, offset))
    return merged
