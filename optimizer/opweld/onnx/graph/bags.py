"""Recognizes the loops that PyTorch's exporters write for `EmbeddingBag`.

Each loop runs once for each bag i, from `start = bounds[i]` to `end = bounds[i + 1]`:

    TorchScript    reduce(table[ids[start:end]] * weights[start:end])
    dynamo         0 if start == end else reduce(gathered[start:end])
    padding_idx    reduce(gathered[[j for j in range(start, end) if ids[j] != padding]]), or 0

where `gathered = table[ids] * weights`. They agree on offsets that PyTorch accepts. ONNX Runtime
accepts others too, so a `Bag` also records where the spellings differ.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx_ir as ir

from opweld.onnx.graph.facts import axes_of
from opweld.onnx.graph.nodes import (
    array_of,
    constant_tensor,
    made_by,
    nested_graphs,
    standard_op,
    subgraphs,
)
from opweld.onnx.graph.rewriting import MissError, need
from opweld.onnx.graph.shapes import Shapes
from opweld.onnx.graph.terms import EMPTY, ZEROS, Plus, Term, Terms, at, number
from opweld.plans.sizes import product

Combiner = Literal["sum", "mean", "max"]
_COMBINERS: dict[str, Combiner] = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max"}
_BAG, _ENTRY = Plus("bag"), Plus("entry")
_UNKNOWN = "its body is not that of an EmbeddingBag"


@dataclass(frozen=True)
class Bag:
    # The `Loop`, or the `ConcatFromSequence` after it.
    node: ir.Node
    combiner: Combiner
    table: ir.Value
    ids: ir.Value
    weights: ir.Value | None
    offsets: ir.Value
    # Whether `offsets` also holds the end of the last bag, which else is the number of ids.
    closed: bool = True
    # All ids' weighted rows, where the loop reads these. Ids outside any bag are then checked too.
    gathered: ir.Value | None = None
    padding: int | None = None
    # Whether equal offsets give zeros. For a maximum of nothing, that is not a given.
    zero_if_equal: bool = False
    # Whether the last mean divides by, and the last maximum covers, all ids from its start on.
    last_takes_rest: bool = False
    # The ids as `[bags, entries]`, where they came so.
    matrix: ir.Value | None = None

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def needs_a_bag(self) -> bool:
        """An empty sequence cannot be concatenated."""
        return self.node.op_type == "ConcatFromSequence"


def loop_of(node: ir.Node) -> ir.Node | None:
    """The loop whose rows this node puts together, if it looks as if they could be bags."""
    is_joined = standard_op(node) == "ConcatFromSequence"
    loop = made_by(node.inputs[0] if is_joined else node.outputs[0], "Loop")
    if loop is None or not subgraphs(loop) or (not is_joined and len(loop.inputs) > 2):
        return None
    return loop if any(n.op_type in _COMBINERS for n in subgraphs(loop)[0].all_nodes()) else None


def read_bag(node: ir.Node, loop: ir.Node, shapes: Shapes) -> Bag:
    """Raises `MissError` unless the loop is one of the above."""
    reader = _Reader(node, loop, shapes)
    return reader.with_offsets(reader.read())


class _Reader:
    def __init__(self, node: ir.Node, loop: ir.Node, shapes: Shapes) -> None:
        self._node, self._loop, self._shapes = node, loop, shapes
        self._body = subgraphs(loop)[0]
        self._inside = set(nested_graphs(self._body))
        self._terms = Terms(shapes, self._inside)
        self._keeps_axis = int(node is not loop)

    def read(self) -> Bag:
        count, row = self._iterations()
        bag = self._pooled(row, count)
        need(count == self._terms.length(bag.offsets).shifted(-1), "it does not visit every bag")
        outer = (bag.table, bag.ids, bag.offsets, bag.weights, bag.gathered)
        need(all(v is None or v.graph not in self._inside for v in outer), _UNKNOWN)
        rows = self._shapes.dims(bag.table) or ()
        need(len(rows) == 2 and all(isinstance(n, int) for n in rows), "its table's size varies")
        for vector in filter(None, (bag.ids, bag.offsets, bag.weights)):
            need(len(self._shapes.dims(vector) or ()) == 1, "an input's rank is not known to be 1")
        return bag

    def _iterations(self) -> tuple[Plus, Term]:
        """How often the loop runs, and the row that it adds each time."""
        loop, body, terms = self._loop, self._body, self._terms
        if self._node is loop:
            terms.variables = {body.inputs[0]: _BAG, body.inputs[1]: number(1)}
            conditions = {terms(value) for value in (*loop.inputs[1:], body.outputs[0])}
            need(conditions <= {None, number(1)} and len(body.outputs) == 2, _UNKNOWN)
            return terms(loop.inputs[0]), terms(body.outputs[1])
        along = [self._node.attributes.get_int(name, 0) for name in ("axis", "new_axis")]
        need(along == [0, 0], _UNKNOWN)
        index = loop.outputs.index(self._node.inputs[0])
        need(made_by(loop.inputs[2 + index], "SequenceEmpty"), _UNKNOWN)
        match self._counting(loop, index, _BAG):
            case (Plus(None, 0), count, ("SequenceInsert", "so far", row)):
                return count, row
        raise MissError(_UNKNOWN)

    def _counting(self, loop: ir.Node, index: int, counter: Plus) -> tuple[Term, Term, Term]:
        """Of `while counter < end`: the counter's start, its end, and a step of output `index`."""
        body, terms = subgraphs(loop)[0], self._terms
        need(len(loop.inputs) == 4 and loop.inputs[0] is None and index < 2, _UNKNOWN)
        start, runs = terms(loop.inputs[3 - index]), terms(loop.inputs[1])
        own: dict[ir.Value | None, Term] = {
            body.inputs[3 - index]: counter,
            body.inputs[2 + index]: "so far",
        }
        terms.variables = {**terms.variables, **own}
        need(terms(body.outputs[2 - index]) == counter.shifted(1), _UNKNOWN)
        match terms(body.outputs[0]):
            case ("Less", after, Plus() as end) if after == counter.shifted(1):
                always = start == number(0) and end.base is None and end.offset > 0
                if runs == (number(1) if always else ("Less", start, end)):
                    return start, end, terms(body.outputs[1 + index])
        raise MissError(_UNKNOWN)

    def _pooled(self, row: Term, count: Plus) -> Bag:
        is_last = ("Equal", _BAG, count.shifted(-1))
        match row:
            case ("If", ("Equal", ("Size", kept), Plus(None, 0)), zeros, (op, picked, 1)):
                return self._zeros_fit(self._unpadded(op, kept, picked), zeros)
            case ("If", ("Equal", start, end) as test, zeros, rest) if test != is_last:
                bag = self._zeros_fit(self._pooled(rest, count), zeros)
                need((start, end) == _bounds(bag.offsets) and bag.padding is None, _UNKNOWN)
                return replace(bag, zero_if_equal=True)
            case ("If", test, last, ("ReduceMean", rows, 1) as mean) if test == is_last:
                bag = self._pooled(mean, count)
                rest = ("Sub", self._terms.length(bag.ids), _bounds(bag.offsets)[0])
                total = ("ReduceSum", rows, 1)
                divided = ("Div", total, ("Float", rest))
                need(last == ("If", ("Greater", rest, number(0)), divided, total), _UNKNOWN)
                return replace(bag, last_takes_rest=True)
            case ("ReduceMax", ("If", test, last, rows), 1) if test == is_last:
                bag = self._pooled(("ReduceMax", rows, 1), count)
                need(last == (*rows[:3], self._terms.length(bag.ids)), _UNKNOWN)
                return replace(bag, last_takes_rest=True)
            case (op, rows, self._keeps_axis) if op in _COMBINERS:
                return self._sliced(_COMBINERS[op], rows)
        raise MissError(_UNKNOWN)

    def _zeros_fit(self, bag: Bag, zeros: Term) -> Bag:
        need(zeros == (ZEROS, (self._shapes.dims(bag.table) or [None])[-1]), _UNKNOWN)
        return bag

    def _sliced(self, combiner: Combiner, rows: Term) -> Bag:
        match rows:
            case ("Mul", ("Gather", *_) as plain, ("Column", ("Slice", weights, *span))) | (
                "Mul",
                ("Column", ("Slice", weights, *span)),
                ("Gather", *_) as plain,
            ):
                bag = self._sliced(combiner, plain)
                need(tuple(span) == _bounds(bag.offsets), _UNKNOWN)
                return replace(bag, weights=weights)
            case ("Gather", ir.Value() as table, ("Slice", ids, start, end)):
                return Bag(self._node, combiner, table, ids, None, _offsets(start, end))
            case ("Slice", gathered, start, end):
                return self._of_gathered(combiner, gathered, _offsets(start, end))
        raise MissError(_UNKNOWN)

    def _unpadded(self, op: str, kept: Term, picked: Term) -> Bag:
        match kept, picked:
            case ("Loop", inner, index), ("Gather", ir.Value() as gathered, same) if same == kept:
                start, end, step = self._counting(inner, index, _ENTRY)
                need(op in _COMBINERS and self._terms(inner.inputs[2 + index]) == EMPTY, _UNKNOWN)
                bag = self._of_gathered(_COMBINERS[op], gathered, _offsets(start, end))
            case _:
                raise MissError(_UNKNOWN)
        rows, raw = (self._shapes.dims(bag.table) or (0,))[0], at(bag.ids, _ENTRY)
        need(isinstance(rows, int), "its table's size varies")
        wrapped = ("If", ("Less", raw, number(0)), raw.shifted(number(rows).offset), raw)
        match step:
            case ("If", ("Not", ("Equal", entry, Plus(None, padding))), longer, "so far"):
                if entry == wrapped and longer == ("Concat", "so far", _ENTRY):
                    return replace(bag, padding=padding)
        raise MissError(_UNKNOWN)

    def _of_gathered(self, combiner: Combiner, gathered: ir.Value, offsets: ir.Value) -> Bag:
        unchanged, shapes = self._terms.unchanged, self._shapes
        rows, weights = unchanged(gathered), None
        # dynamo pools in float32, whatever the table holds.
        if cast := made_by(rows, "Cast"):
            rows = unchanged(cast.inputs[0])
        if (scaled := made_by(rows, "Mul")) and (column := made_by(scaled.inputs[1], "Unsqueeze")):
            need(axes_of(column, shapes.of_inputs(column)) in ((1,), (-1,)), _UNKNOWN)
            rows, weights = scaled.inputs[0], column.inputs[0]
        elif scaled and (tensor := constant_tensor(scaled.inputs[1])) is not None:
            need((array_of(tensor) == 1).all(), _UNKNOWN)
            rows = scaled.inputs[0]
        lookup = made_by(rows, "Gather")
        if lookup is None or lookup.attributes.get_int("axis"):
            raise MissError("the rows that it pools come from no table")
        table, ids = map(unchanged, lookup.inputs)
        assert table is not None and ids is not None
        return Bag(self._node, combiner, table, ids, weights, offsets, gathered=gathered)

    def with_offsets(self, bag: Bag) -> Bag:
        """Undoes what the exporter did to the offsets before the loop."""
        node = made_by(bag.offsets, "Concat")
        given, *appended = node.inputs if node else [None]
        if given and list(map(self._terms, appended)) == [self._terms.length(bag.ids)]:
            bag = replace(bag, offsets=given, closed=False)
        flat = made_by(bag.ids, "Reshape")
        matrix = flat.inputs[0] if flat else None
        return replace(bag, matrix=matrix) if self._cuts_rows(bag, matrix) else bag

    def _cuts_rows(self, bag: Bag, matrix: ir.Value | None) -> bool:
        """Whether the offsets are 0, K, 2K, ... for a matrix of K columns."""
        if len(dims := self._shapes.dims(matrix) or ()) != 2:
            return False
        if (tensor := constant_tensor(bag.offsets)) is not None:
            rows, columns = dims
            if not isinstance(rows, int) or not isinstance(columns, int):
                return False
            return np.array_equal(array_of(tensor), np.arange(rows + bag.closed) * columns)
        steps = made_by(bag.offsets, "Range")
        given = [self._shapes[value].contents for value in steps.inputs] if steps else None
        return not bag.closed and given == [(0,), (product(dims),), (dims[1],)]


def _bounds(offsets: ir.Value) -> tuple[Plus, Plus]:
    return at(offsets, _BAG), at(offsets, _BAG.shifted(1))


def _offsets(start: Term, end: Term) -> ir.Value:
    match start:
        case Plus(("At", ir.Value() as offsets, _)) if (start, end) == _bounds(offsets):
            return offsets
    raise MissError("its bags do not lie between consecutive offsets")
