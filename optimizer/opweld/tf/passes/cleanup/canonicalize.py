"""Gives every export one spelling, so that later passes need to match only that.

Afterwards small weights are constants, everything constant is folded, no two pure nodes are
equal, and an `Identity` remains only where it carries control edges. Numbers are added by
`AddV2`, and gathered by `GatherV2` or, from a large resource variable, by `ResourceGather`.
"""

import tensorflow as tf

from opweld.passes import PassContext
from opweld.tf.graph.branches import resolve_branches
from opweld.tf.graph.graph import Graph
from opweld.tf.io.variables import freeze_small_variables
from opweld.tf.model import Model
from opweld.tf.passes.cleanup.controls import simplify_controls
from opweld.tf.passes.cleanup.duplicates import merge_duplicates
from opweld.tf.passes.cleanup.folding import fold_constants
from opweld.tf.passes.cleanup.identities import remove_identities

# Each round sweeps whole chains, so real graphs settle in a few. This bounds a contrived one.
_MOST_ROUNDS = 30


def run(model: Model, context: PassContext) -> None:
    context.rewrote("variables made constants", freeze_small_variables(model.graph))
    for graph in model.graphs():
        for _ in range(_MOST_ROUNDS):
            graph.forget_shapes()
            resolved = resolve_branches(graph)
            _respell(graph)
            counts = {
                "conditionals resolved": resolved,
                "control edges removed": simplify_controls(graph),
                "identities removed": remove_identities(graph),
                "constants folded": fold_constants(graph, context.options["max_bytes"]),
                "duplicates merged": merge_duplicates(graph),
            }
            for what, count in counts.items():
                context.rewrote(what, count)
            if not any(counts.values()):
                break


def _respell(graph: Graph) -> None:
    for node in graph.find("Add", "Gather"):
        if node.op == "Gather":
            gather = graph.add("GatherV2", *node.inputs, 0)
            graph.respell(node, "GatherV2", gather.attrs)
            graph.connect(node, gather.inputs)
        elif node.dtypes[0] != tf.string:
            graph.respell(node, "AddV2", node.attrs)
    graph.prune()
