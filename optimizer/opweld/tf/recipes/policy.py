"""Which ops a recipe may bring into a model: only those that the model could have had."""

from collections.abc import Collection

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from opweld.errors import RecipeError
from opweld.tf.graph import opdefs
from opweld.tf.graph.nodes import Node
from opweld.tf.io.screening import ops


def check_harmless(node: Node, library_ops: Collection[str]) -> None:
    if node.op in library_ops:
        return
    # A model may read its own files, but a recipe has none.
    reads = node.op in ops.ASSET_READERS or node.op in ops.CHECKPOINT_READERS
    proto = NodeDef(op=node.op, attr=node.attrs)
    if harm := "reads files" if reads else ops.objection(proto, opdefs.definition(node.op)):
        raise RecipeError(f"it is refused: {node.op} {harm}")


def is_stock(op: str) -> bool:
    """Whether every build of TensorFlow has the op."""
    return hasattr(tf.raw_ops, op) or op.startswith("_Fused")
