"""The values of a loop's weights, wherever the export takes them apart or puts them together."""

import numpy as np

from opweld.plans.recurrent import Floats
from opweld.tf.graph.loops import Loop
from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.patterns import ANY, OneOf, Var, op, uniform_value
from opweld.tf.graph.weights import weight_of
from opweld.tf.passes.cleanup.folding import evaluate

# The op keeps its weights in the graph, which protobuf limits.
LARGEST_WEIGHT_MIB = 64
_REARRANGEMENTS = frozenset(
    """Cast ConcatV2 ExpandDims Pack Reshape Slice Split SplitV Squeeze StridedSlice Transpose
    Unpack""".split()  # noqa: SIM905
)

# A weight is the same on both sides of a branch, and in a loop around this one.
_weight = Var()
_switch = op.Switch(_weight, ...)
_entered = op.Enter(_weight, is_constant=True, frame_name=ANY, parallel_iterations=ANY)
_RELAYED = OneOf(_switch, _switch[1], _entered, op.ReadVariableOp(_weight, dtype=ANY))


def constant(loop: Loop, tensor: Tensor) -> Floats | None:
    """The value of a tensor that is made of constants and read-only weights."""
    tensor = loop.resolve(tensor)
    if found := loop.match(_RELAYED, tensor):
        return constant(loop, found[_weight])
    if weight := weight_of(tensor):
        return weight.load() if weight.nbytes <= LARGEST_WEIGHT_MIB << 20 else None
    if tensor.op not in _REARRANGEMENTS:
        return None
    operands = []
    for operand in tensor.node.inputs:
        if (value := constant(loop, operand)) is None:
            return None
        operands.append(value)
    results = evaluate(tensor.node, operands)
    return np.asarray(results[tensor.index]) if results else None


def is_zeros(loop: Loop, tensor: Tensor) -> bool:
    value = constant(loop, tensor)
    return uniform_value(loop.resolve(tensor)) == 0 if value is None else not value.any()
