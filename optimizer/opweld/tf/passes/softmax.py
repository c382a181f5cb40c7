"""Replaces each float32 `Softmax` that no larger fusion took."""

import tensorflow as tf

from opweld.passes import PassContext
from opweld.tf.model import Model
from opweld.tf.passes.compiled import uncompiled_graphs


def run(model: Model, context: PassContext) -> None:
    for graph in uncompiled_graphs(model):
        for node in graph.find("Softmax"):
            if node.dtypes[0] == tf.float32:
                if context.target == "kunpeng":
                    graph.respell(node, "KPSoftmax", node.attrs)
                else:
                    graph.respell(node, "OpweldSoftmax", {})
                context.rewrote("softmax ops replaced")
            else:
                context.missed(node.name, f"the logits are {node.dtypes[0].name}, and not float32")
