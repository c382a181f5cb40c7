"""Replaces each float32 `Softmax` that no larger fusion took."""

import tensorflow as tf

from opweld.passes import PassContext
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.rewriting import need, nodes, rewrite, rule
from opweld.tf.model import Model


def run(model: Model, context: PassContext) -> None:
    @rule("softmax ops replaced", nodes("Softmax"))
    def softmax(node: Node) -> Tensor:
        (logits,) = node.inputs
        need(logits.dtype == tf.float32, f"the logits are {logits.dtype.name}, and not float32")
        op = "KPSoftmax" if context.target == "kunpeng" else "OpweldSoftmax"
        return node.graph.add(op, logits, named=node.name)[0]

    for graph in model.uncompiled_graphs():
        rewrite(graph, context, softmax)
