"""Lets plans read large variables with no copy.

A kernel gets a variable's value from `ReadVariableOp`, which shares its buffer. But one gather by
handle puts the variable in copy-on-read mode for good, and each read then copies all of it.
"""

import tensorflow as tf

from opweld.tf.graph import opdefs
from opweld.tf.graph.fused import by_value, runs_plan
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.io.variables import final_uses


def read_in_place(graph: Graph) -> None:
    """Gives plans values instead of handles, and makes their variables' gathers take values too."""
    for body in (graph, *graph.functions.values()):
        for node in filter(runs_plan, list(body.nodes.values())):
            _take_values(node)
    for variable in graph.find("VarHandleOp"):
        users = [user for user, _ in final_uses(variable[0])]
        if any(user.op == "ReadVariableOp" and _feeds_plan(user[0]) for user in users):
            for user in users:
                if user.op in ("ResourceGather", "ResourceGatherNd"):
                    _gather_from_value(user)


def _feeds_plan(value: Tensor) -> bool:
    return any(
        runs_plan(user) or (user.op == "Identity" and _feeds_plan(user[0])) for user in value.users
    )


def _take_values(node: Node) -> None:
    if any(tensor.dtype == tf.resource for tensor in node.inputs):
        node.graph.connect(node, [by_value(tensor) for tensor in node.inputs])
        types = opdefs.encode(node.op, "Tinputs", [tensor.dtype for tensor in node.inputs])
        node.attrs = {**node.attrs, "Tinputs": types}


def _gather_from_value(gather: Node) -> None:
    graph, (handle, indices) = gather.graph, gather.inputs
    read = graph.add("ReadVariableOp", handle, dtype=gather.attr("dtype"))
    # The variable may be written, so the read takes over the gather's place in the order.
    graph.connect(read, controls=gather.controls)
    if gather.op == "ResourceGatherNd":
        twin = graph.add("GatherNd", read[0], indices)
    else:
        axis = gather.attr("batch_dims")
        twin = graph.add("GatherV2", read[0], indices, axis, batch_dims=axis)
    graph.respell(gather, twin.op, twin.attrs)
    graph.connect(gather, twin.inputs)
