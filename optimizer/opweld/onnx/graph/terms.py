"""Reads what a loop computes as nested tuples, in which exporters' spellings no longer differ.

An integer is a `Plus`, whatever its rank and type. `("At", vector, index)` is one element of a
vector, however it was taken. A value from outside the loop stands for itself.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import onnx_ir as ir

from opweld.onnx.graph.facts import INDEX_TYPES, axes_of, slice_spans
from opweld.onnx.graph.nodes import array_of, constant_tensor, made_by, standard_op, subgraphs
from opweld.onnx.graph.shapes import Shapes

Term = Any
EMPTY, ZEROS = "an empty vector", "a row of zeros"
_SAME_NUMBER = {"Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze"}
# Bag loops are far smaller. This bounds the work on loops of other kinds.
_MAX_DEPTH = 24


class Plus(NamedTuple):
    """An unknown integer, or None, plus a constant."""

    base: Term
    offset: int = 0

    def shifted(self, by: int) -> "Plus":
        return Plus(self.base, self.offset + by)


def number(value: Any) -> Plus:
    return Plus(None, value) if isinstance(value, int) else Plus(value)


def at(vector: ir.Value, index: Plus) -> Plus:
    return Plus(("At", vector, index))


class Terms:
    """`variables` are the terms of loop variables. `inside` are the graphs to look into."""

    def __init__(self, shapes: Shapes, inside: set[ir.Graph]) -> None:
        self._shapes, self._inside = shapes, inside
        self.variables: Mapping[ir.Value | None, Term] = {}

    def __call__(self, value: ir.Value | None, depth: int = 0) -> Term:
        value = self.unchanged(value)
        if value is None or value in self.variables:
            return self.variables.get(value)
        if (tensor := constant_tensor(value)) is not None:
            return self._constant(value, tensor)
        node, fact = value.producer(), self._shapes[value]
        is_number = fact.dtype in INDEX_TYPES and fact.dims in ((), (1,))
        if node is None or depth > _MAX_DEPTH:
            return value
        if node.graph not in self._inside and not is_number and standard_op(node) != "Less":
            return value
        found = self._of_node(node, value, depth + 1)
        if is_number and fact.contents and not isinstance(found, Plus):
            return number(fact.contents[0])
        return found

    def unchanged(self, value: ir.Value | None) -> ir.Value | None:
        """The first value that is the same as this one, in type and shape too."""
        while node := made_by(value, "Identity", "Cast", "CastLike", "Reshape"):
            before, after = self._shapes[node.inputs[0]], self._shapes[value]
            same = before.dims is not None and (before.dtype, before.dims) == (
                after.dtype,
                after.dims,
            )
            if not same and node.op_type != "Identity":
                break
            value = node.inputs[0]
        return value

    def length(self, vector: ir.Value | None) -> Plus:
        """The size of the first axis."""
        vector = self.unchanged(vector)
        if whole := self._without_first(vector):
            return self.length(whole).shifted(-1)
        node = made_by(vector, "Concat")
        if node and [self._shapes.dims(part) for part in node.inputs[1:]] == [(1,)]:
            return self.length(node.inputs[0]).shifted(1)
        return number((self._shapes.dims(vector) or [("Length", vector)])[0])

    def _without_first(self, vector: ir.Value | None) -> ir.Value | None:
        """`whole`, if the vector is `whole[1:]`."""
        if not (node := made_by(vector, "Slice")):
            return None
        match slice_spans(node, self._shapes.of_inputs(node)):
            case [span] if (span.axis, span.start) == (0, 1) and span.reaches_end(None):
                return self.unchanged(node.inputs[0])
        return None

    def _constant(self, value: ir.Value, tensor: ir.TensorProtocol) -> Term:
        shape = tuple(tensor.shape.numpy())
        if tensor.dtype in (*INDEX_TYPES, ir.DataType.BOOL) and shape in ((), (1,)):
            return number(int(array_of(tensor).item()))
        if len(shape) == 2 and shape[0] == 1 and not array_of(tensor).any():
            return ZEROS, shape[1]
        return EMPTY if shape == (0,) else value

    def _of_node(self, node: ir.Node, value: ir.Value, depth: int) -> Term:
        op, first = standard_op(node), self.unchanged(node.inputs[0] if node.inputs else None)
        index = node.outputs.index(value)
        if op == "If":
            branches = (node.attributes[f"{side}_branch"].as_graph() for side in ("then", "else"))
            return op, self(first, depth), *(self(body.outputs[index], depth) for body in branches)
        if subgraphs(node):
            return op, node, index
        if op in ("Size", "Shape") and first is not None and first.graph not in self._inside:
            is_vector = len(self._shapes.dims(first) or ()) == 1
            if is_vector and self._shapes.dims(value) in ((), (1,)):
                return self.length(first)
        terms = [self(operand, depth) for operand in node.inputs]
        if op == "Cast" and not ir.DataType(node.attributes.get_int("to", 0)).is_integer():
            return terms[0] if terms[0] == number(1) else ("Float", terms[0])
        axes = axes_of(node, self._shapes.of_inputs(node))
        match op, *terms:
            case (_, Plus() as same, *_) if op in _SAME_NUMBER:
                is_integer = self._shapes[value].dtype in (*INDEX_TYPES, None)
                return same if is_integer else ("Float", same)
            case ("Add", Plus() as x, Plus(None, k)) | ("Add", Plus(None, k), Plus() as x):
                return x.shifted(k)
            case ("Sub", Plus() as x, Plus(None, k)):
                return x.shifted(-k)
            case ("Gather", Plus() as only, Plus(None, 0)):
                return only
            case ("Less", Plus(None, x), Plus(None, y)):
                return number(int(x < y))
            case ("Gather", *_) if node.attributes.get_int("axis", 0):
                return value
            case ("Gather", _, Plus() as position) if first is not None:
                return self._element(first, position)
            case ("Slice", _, Plus() as start, Plus() as end, *rest) if first is not None:
                if rest not in ([], [number(0)], [number(0), number(1)]):
                    return value
                if start.base is not None and end == start.shifted(1):
                    return self._element(first, start)
                return op, first, start, end
            case ("ReduceSum" | "ReduceMean" | "ReduceMax", rows, *_) if axes == (0,):
                return op, rows, node.attributes.get_int("keepdims", 1)
            case ("Unsqueeze", vector, *_) if axes in ((1,), (-1,)):
                return "Column", vector
        return op, *terms

    def _element(self, vector: ir.Value, position: Plus) -> Plus:
        whole = self._without_first(vector)
        return at(whole, position.shifted(1)) if whole else at(vector, position)
