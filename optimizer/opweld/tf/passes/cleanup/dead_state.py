"""Drops the writes to a variable that nothing but those writes can observe.

Keras 3 advances the seed of a recurrent layer's dropout on each request, though dropout is off.
"""

from opweld.tf.graph.effects import is_pure
from opweld.tf.graph.nodes import Node, post_order, skip_identities
from opweld.tf.graph.rewriting import Replacement, nodes, rule

_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


@rule("unobserved writes removed", nodes(*_WRITES))
def unobserved_write(write: Node) -> Replacement | None:
    handle, value = skip_identities(write.inputs[0]), write.inputs[1]
    if handle.op != "VarHandleOp" or not handle.node.restore or _is_observed(handle.node):
        return None
    # Whatever waited for the write still waits for the effects behind its value.
    return Replacement({}, [write], write.graph.add("Identity", value))


def _is_observed(variable: Node) -> bool:
    def name_of(node: Node) -> object:
        return node.attr("shared_name") or node

    def is_private(node: Node) -> bool:
        if variable[0] in map(skip_identities, node.inputs):
            return node.op in (*_WRITES, "ReadVariableOp", "Identity")
        return is_pure(node)

    graphs = [variable.graph, *variable.graph.functions.values()]
    handles = [node for graph in graphs for node in graph.find("VarHandleOp")]
    if [name_of(node) for node in handles].count(name_of(variable)) > 1:
        return True
    reached = post_order(variable[0].users, lambda node: [u for t in node.outputs for u in t.users])
    return not all(map(is_private, reached))
