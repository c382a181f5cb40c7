"""Puts a plan into a graph as one op, and reads it back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from opweld.kernels.libraries import is_own_op
from opweld.plans.encoding import Plan, decode, encode
from opweld.plans.sizes import Dim
from opweld.tf.graph import opdefs
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.weights import Weight, weight_of

_P = TypeVar("_P", bound=Plan)


@dataclass(frozen=True)
class Output:
    """An output that no tensor of the graph is like. None stands for what is not known."""

    dims: Sequence[Dim | None] | None
    dtype: tf.DType = tf.float32


def add_plan(
    graph: Graph, plan: Plan, inputs: Sequence[Tensor | Weight], outputs: Sequence[Tensor | Output]
) -> Node:
    """Adds the plan's op. Each output has the type and the sizes of its entry in `outputs`."""
    tensors = [by_value(given.source if isinstance(given, Weight) else given) for given in inputs]
    # An unknown size is recorded as the input and axis that have it too, or as (-1, -1).
    places: dict[Dim | None, tuple[int, int]] = {}
    for position, tensor in enumerate(tensors):
        for axis, dim in enumerate(tensor.dims or ()):
            places.setdefault(dim, (position, axis))
    unknown = [d for output in outputs for d in output.dims or () if not isinstance(d, int)]
    sources = [number for dim in unknown for number in places.get(dim, (-1, -1))]
    shapes = [opdefs.encode_shape(_static(output.dims)).shape for output in outputs]
    return graph.add(
        plan.op,
        tensors,
        plan=encode(plan),
        Toutputs=[output.dtype for output in outputs],
        _output_shapes=AttrValue(list=AttrValue.ListValue(shape=shapes)),
        _size_sources=AttrValue(list=AttrValue.ListValue(i=sources)),
    )


def plan_of(node: Node, kind: type[_P]) -> _P:
    return decode(node.attr("plan"), kind)


def runs_plan(node: Node) -> bool:
    return is_own_op(node.op) and "plan" in node.attrs


def require_shape(node: Node, tensor: Tensor) -> None:
    """Makes a plan's op refuse this input of its own where `EnsureShape` would."""
    if tensor.shape is not None:
        sizes = [-1 if size is None else size for size in tensor.shape]
        entries = [*node.attr("input_shapes"), node.inputs.index(tensor), len(sizes), *sizes]
        node.attrs = {**node.attrs, "input_shapes": opdefs.encode(node.op, "input_shapes", entries)}


def by_value(tensor: Tensor) -> Tensor:
    """`tensor`, or the value of the variable that it is a handle of. Reading it copies nothing."""
    if tensor.dtype != tf.resource:
        return tensor
    reads = (user for user in tensor.users if user.op == "ReadVariableOp" and not user.controls)
    if read := next(reads, None):
        return read[0]
    weight = weight_of(tensor)
    dtype = weight.dtype if weight else tf.float32
    return tensor.node.graph.add("ReadVariableOp", tensor, dtype=dtype)[0]


def _static(dims: Sequence[Dim | None] | None) -> tuple[int | None, ...] | None:
    return None if dims is None else tuple(d if isinstance(d, int) else None for d in dims)
