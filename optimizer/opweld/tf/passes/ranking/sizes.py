"""Sizes as int32 tensors, or as plain numbers where they are known."""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Tensor

Size = Tensor | int


def as_int32(size: Size) -> Size:
    if isinstance(size, int) or size.dtype == tf.int32:
        return size
    return size.node.graph.add("Cast", size, DstT=tf.int32)[0]


def size_of(tensor: Tensor, axis: int) -> Size:
    if (known := (tensor.shape or [None] * (axis + 1))[axis]) is not None:
        return known
    graph = tensor.node.graph
    shape = graph.add("Shape", tensor)[0]
    return graph.add("StridedSlice", shape, [axis], [axis + 1], [1], shrink_axis_mask=1)[0]


def times(factor: int, sizes: Sequence[Size]) -> Size:
    total: Size = factor
    for size in sorted(sizes, key=lambda size: isinstance(size, Tensor)):
        if isinstance(size, Tensor):
            total = size if total == 1 else size.node.graph.add("Mul", size, total)[0]
        elif isinstance(total, int):
            total *= size
    return total


def vector(graph: Graph, sizes: Sequence[Size]) -> Tensor:
    if all(isinstance(size, int) for size in sizes):
        return graph.const(sizes, tf.int32)
    return graph.add("Pack", sizes)[0]


def row_counts(tensors: Sequence[Tensor]) -> Tensor:
    """The size of each tensor's first axis, in a few ops however many there are."""
    graph = tensors[0].node.graph
    ordered = sorted(tensors, key=lambda tensor: tensor.dtype.name)
    shapes = [
        shape
        for _, alike in itertools.groupby(ordered, lambda tensor: tensor.dtype)
        for shape in graph.add("ShapeN", list(alike)).outputs
    ]
    joined = graph.add("ConcatV2", shapes, 0)[0] if len(shapes) > 1 else shapes[0]
    firsts = itertools.accumulate((tensor.rank or 0 for tensor in ordered[:-1]), initial=0)
    return graph.add("GatherV2", joined, list(firsts), 0)[0]
