"""Merges pure nodes that compute the same thing. One sweep, operands first, merges whole chains."""

import hashlib
from collections.abc import Hashable

from opweld.passes import PassContext
from opweld.tf.graph.effects import is_pure
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node
from opweld.tf.graph.patterns import commutes
from opweld.tf.model import Model
from opweld.tf.passes.cleanup.controls import simplify_controls


def run(model: Model, context: PassContext) -> None:
    for graph in model.graphs():
        simplify_controls(graph)
        context.rewrote("duplicates merged", merge_duplicates(graph))


def merge_duplicates(graph: Graph) -> int:
    first: dict[Hashable, Node] = {}
    merged = 0
    for node in graph.ordered():
        if not node.dtypes or not is_pure(node):
            continue
        twin = first.setdefault(_meaning(node), node)
        if twin is not node:
            for old, new in zip(node.outputs, twin.outputs, strict=True):
                graph.replace(old, new)
            for user in list(node.users):
                graph.connect(user, controls=[twin if c is node else c for c in user.controls])
            merged += 1
    graph.prune()
    return merged


def _meaning(node: Node) -> Hashable:
    controls = frozenset(node.controls)
    # The result's shape says all that the shape operand does, if that is known throughout.
    if node.op in ("Reshape", "BroadcastTo") and None not in (node.inputs[1].items or [None]):
        return node.op, node.inputs[0], node[0].dims, controls
    # The order of a maximum's operands decides which zero or NaN it returns.
    unordered = commutes(node) and node.op not in ("Maximum", "Minimum")
    inputs = frozenset(node.inputs) if unordered else tuple(node.inputs)
    attrs = hashlib.sha256()
    for name, value in sorted(node.attrs.items()):
        encoded = value.SerializeToString(deterministic=True)
        attrs.update(f"{name}:{len(encoded)}:".encode() + encoded)
    return node.op, inputs, controls, attrs.digest()
