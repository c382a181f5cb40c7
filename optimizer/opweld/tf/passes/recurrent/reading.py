"""What all the parts of the matcher ask of a loop: constants, counters and the reason to stop."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from opweld.tf.graph.loops import Loop
from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.weights import weight_of
from opweld.tf.passes.cleanup.folding import evaluate

# The op keeps its weights in the graph, which protobuf limits.
LARGEST_WEIGHT_MIB = 64
# How exports take weights apart and put them together.
_REARRANGEMENTS = frozenset(
    """Cast ConcatV2 ExpandDims Pack Reshape Slice Split SplitV Squeeze StridedSlice Transpose
    Unpack""".split()  # noqa: SIM905
)


class DiffersError(Exception):
    """The loop is not one that the kernel computes. The message says why."""


def constant(loop: Loop, tensor: Tensor) -> NDArray[Any] | None:
    """The value of a tensor that is made of constants and read-only weights."""
    tensor = loop.resolve(tensor)
    node = tensor.node
    # A weight is the same on both sides of a branch, and in a loop around this one.
    relayed = node.op == "Switch" or (node.op == "Enter" and node.attr("is_constant"))
    if relayed or node.op == "ReadVariableOp":
        return constant(loop, node.inputs[0])
    if weight := weight_of(tensor):
        return weight.load() if weight.nbytes <= LARGEST_WEIGHT_MIB << 20 else None
    if node.op not in _REARRANGEMENTS:
        return None
    operands = []
    for operand in node.inputs:
        if (value := constant(loop, operand)) is None:
            return None
        operands.append(value)
    results = evaluate(node, operands)
    return np.asarray(results[tensor.index]) if results else None


def listed(loop: Loop, tensor: Tensor) -> Any:
    """A constant as a Python number or list, or None."""
    value = constant(loop, tensor)
    return None if value is None else value.tolist()


def is_zeros(loop: Loop, tensor: Tensor) -> bool:
    tensor = loop.resolve(tensor)
    if tensor.op == "ZerosLike":
        return True
    value = constant(loop, tensor.node.inputs[1] if tensor.op == "Fill" else tensor)
    return value is not None and not value.any()


def is_counter(loop: Loop, tensor: Tensor) -> bool:
    """Whether the tensor counts the iterations: 0, 1, 2 and so on."""
    counter = loop.carried_as(tensor)
    if counter is None or counter.dtype != tf.int32 or listed(loop, counter.initial) != 0:
        return False
    step = loop.resolve(counter.next)
    return step.op == "AddV2" and any(
        loop.carried_as(a) == counter and listed(loop, b) == 1
        for a, b in (step.node.inputs, step.node.inputs[::-1])
    )
