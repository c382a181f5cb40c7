"""Read-only weights, seen the same way whether constant, reference variable or resource."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from opweld.tf.graph import opdefs
from opweld.tf.graph.checkpoint import Restore, Stored
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Tensor, skip_identities

# A weight up to this size may be a constant. A server holds several copies of its graph.
LARGEST_CONSTANT_BYTES = 4 << 20


@dataclass(frozen=True)
class Weight:
    """`source` is what to give a kernel: a constant, a reference variable or a resource handle."""

    source: Tensor
    dtype: tf.DType
    shape: tuple[int, ...]

    @property
    def is_handle(self) -> bool:
        return bool(self.source.dtype == tf.resource)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.size)

    def load(self) -> NDArray[Any]:
        """The value. For a variable, this reads the checkpoint each time."""
        restore = self.source.node.restore
        return np.asarray(self.source.value if restore is None else restore.entries[0].read())


def weight_of(tensor: Tensor) -> Weight | None:
    """The weight that `tensor` is, reads, or is the handle of."""
    tensor = skip_identities(tensor)
    if tensor.op == "ReadVariableOp":
        tensor = skip_identities(tensor.node.inputs[0])
    node = tensor.node
    if node.op == "Const":
        shape = tuple(dim.size for dim in node.attrs["value"].tensor.tensor_shape.dim)
        return Weight(tensor, tensor.dtype, shape)
    return Weight(tensor, node.attr("dtype"), node.attr("shape")) if node.read_only else None


def add_variable(
    graph: Graph, named: str, dtype: tf.DType, shape: tuple[int, ...], read: Callable[[], Any]
) -> Weight:
    """A new read-only resource variable. `read` is not called until the model is saved.

    Only a SavedModel's main graph can have one: see `Model.has_checkpoint`.
    """
    name = graph.unused_name(named)
    node = graph.add("VarHandleOp", named=name, dtype=dtype, shape=shape, shared_name=name)
    attrs = {"dtype": opdefs.encode("AssignVariableOp", "dtype", dtype)}
    node.restore = Restore("AssignVariableOp", attrs, (Stored(name.encode(), b"", dtype, read),))
    node.read_only = True
    return Weight(node[0], dtype, shape)
