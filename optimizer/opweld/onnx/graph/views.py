"""Ops that only move an example's elements about, as what they do to an array of positions.

Such an array has the tensor's shape, with 1 for the axis that counts examples. That axis is
followed too, since exporters move it away and back in order to index the others.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opweld.onnx.graph.facts import numbers, slice_spans
from opweld.onnx.graph.nodes import array_of, constant_tensor, made_by
from opweld.onnx.graph.rewriting import MissError, need
from opweld.onnx.graph.shapes import Shapes

RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
MOVES = (*RESHAPES, "Transpose", "Slice", "Split", "Gather", "GatherND", "Expand", "Tile")
ACROSS = "it works across the batch"
_MAX_POSITIONS = 1 << 18

Index = NDArray[np.int64]


def example_shape(shapes: Shapes, value: ir.Value | None, batch: int = 0) -> tuple[int, ...]:
    """The value's shape, with 1 at the axis `batch`."""
    dims = shapes.dims(value) or ()
    shape = numbers((*dims[:batch], 1, *dims[batch + 1 :]))
    need(batch < len(dims) and shape, "an axis besides the batch has no fixed size")
    need(0 < math.prod(shape or ()) <= _MAX_POSITIONS, "an example has no values, or too many")
    return shape or ()


def positions(shape: tuple[int, ...]) -> Index:
    return np.arange(math.prod(shape)).reshape(shape)


def moved(shapes: Shapes, value: ir.Value, index: Index, batch: int) -> tuple[Index, int]:
    """The positions and the batch axis of `value`, from those of its producer's first input."""
    node = made_by(value, *MOVES)
    assert node is not None
    before, after = shapes.dims(node.inputs[0]) or (), shapes.dims(value) or ()
    axis = node.attributes.get_int("axis", 0) or 0
    axis += index.ndim * (axis < 0)
    match node.op_type:
        case "Transpose":
            order = list(node.attributes.get_ints("perm") or range(index.ndim)[::-1])
            index, to = index.transpose(order), order.index(batch)
        case "Slice":
            index, to = _sliced(shapes, node, index, batch), batch
        case "Split":
            need(axis != batch, ACROSS)
            parts = node.outputs[: node.outputs.index(value) + 1]
            ends = np.cumsum([0, *(example_shape(shapes, part, batch)[axis] for part in parts)])
            index, to = index.take(range(ends[-2], ends[-1]), axis), batch
        case "Gather":
            need(axis != batch, ACROSS)
            chosen = _constant(node.inputs[1], index.shape[axis])
            to = batch + (chosen.ndim - 1) * (axis < batch)
            example_shape(shapes, value, to)
            index = index.take(chosen, axis)
        case "GatherND":
            depth = number_of_indices(shapes, node)
            need(depth <= batch and not node.attributes.get_int("batch_dims"), ACROSS)
            chosen = _constant(node.inputs[1], index.shape[:depth])
            to = batch - depth + chosen.ndim - 1
            example_shape(shapes, value, to)
            index = index[tuple(np.moveaxis(chosen, -1, 0))]
        case "Expand":
            to = batch + len(after) - len(before)
            index = np.broadcast_to(index, example_shape(shapes, value, to))
        case "Tile":
            shape, to = example_shape(shapes, value, batch), batch
            index = np.tile(index, [n // k for n, k in zip(shape, index.shape, strict=True)])
        case _:
            outer = math.prod(index.shape[:batch])
            same = (n for n, dim in enumerate(after) if dim == before[batch])
            to = next((n for n in same if math.prod(numbers(after[:n]) or [not n]) == outer), -1)
            need(to >= 0 and math.prod(example_shape(shapes, value, to)) == index.size, ACROSS)
            index = index.reshape(example_shape(shapes, value, to))
    need(index.shape == example_shape(shapes, value, to) and after[to] == before[batch], ACROSS)
    return index, to


def number_of_indices(shapes: Shapes, node: ir.Node) -> int:
    return (numbers(shapes.dims(node.inputs[1])) or [1 << 30])[-1]


def _constant(value: ir.Value | None, sizes: Any) -> Index:
    if (tensor := constant_tensor(value)) is None:
        raise MissError("its indices vary")
    chosen = array_of(tensor)
    need(np.all((chosen >= -np.array(sizes)) & (chosen < sizes)), "an index is out of range")
    return chosen


def _sliced(shapes: Shapes, node: ir.Node, index: Index, batch: int) -> Index:
    spans = slice_spans(node, shapes.of_inputs(node))
    need(spans is not None, "its bounds vary")
    key = [slice(None)] * index.ndim
    for span in spans or ():
        if span.axis % index.ndim == batch:
            need(span.covers((shapes.dims(node.inputs[0]) or ())[batch]), ACROSS)
        else:
            need(numbers((span.start, span.end)) and span.step > 0, "its bounds vary")
            key[span.axis] = slice(span.start, span.end, span.step)
    return index[tuple(key)]


@dataclass(frozen=True)
class Field:
    """Some of each example's values in `source`, perhaps cast to another type."""

    source: ir.Value
    columns: tuple[int, ...]
    is_whole: bool
    cast: ir.DataType | None = None


def field_of(shapes: Shapes, value: ir.Value, casts: bool = True) -> Field:
    """Follows a value back through moves and one cast. Raises `MissError` without fixed sizes."""
    node = made_by(value, *MOVES, *["Cast"] * casts)
    if node and (operand := node.inputs[0]) and constant_tensor(operand) is None:
        try:
            is_cast = node.op_type == "Cast" and shapes[operand].dtype != shapes[value].dtype
            field = field_of(shapes, operand, casts and not is_cast)
            if node.op_type == "Cast":
                cast = shapes[value].dtype if is_cast else field.cast
                return Field(field.source, field.columns, field.is_whole, cast)
            before = np.reshape(field.columns, example_shape(shapes, operand))
            index, batch = moved(shapes, value, before, 0)
            need(batch == 0, ACROSS)
            columns = tuple(index.ravel().tolist())
            return Field(
                field.source, columns, field.is_whole and columns == field.columns, field.cast
            )
        except MissError:
            pass
    return Field(value, tuple(range(math.prod(example_shape(shapes, value)))), True)
