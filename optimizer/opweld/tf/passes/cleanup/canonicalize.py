"""Gives every export one spelling, so that later passes need to match only that.

Afterwards arithmetic is as a server would compute it, small weights are constants, everything
constant is folded, no two pure nodes are equal, and an `Identity` remains only where it carries
control edges. Numbers are added by `AddV2`, and gathered by `GatherV2` or, from a large resource
variable, by `ResourceGather`.
"""

import tensorflow as tf

from opweld.passes import FOLDED_BYTES, PassContext
from opweld.tf.graph.branches import resolve_branches
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.rewriting import rewrite
from opweld.tf.io.variables import freeze_small_variables, mark_read_only
from opweld.tf.model import Model
from opweld.tf.passes.cleanup.as_served import follow_grappler
from opweld.tf.passes.cleanup.controls import simplify_controls
from opweld.tf.passes.cleanup.dead_state import unobserved_write
from opweld.tf.passes.cleanup.duplicates import duplicate
from opweld.tf.passes.cleanup.folding import constant
from opweld.tf.passes.cleanup.identities import identity

# Each round sweeps whole chains, so real graphs settle in a few. This bounds a contrived one.
_MOST_ROUNDS = 30


def run(model: Model, context: PassContext) -> None:
    follow_grappler(model, context)
    simplify(model, context)


def as_written(model: Model) -> None:
    """The canonical form of the ops as their author wrote them, which is what recipes match."""
    simplify(model, PassContext())
    model.prune()


def simplify(model: Model, context: PassContext) -> None:
    if rewrite(model.graph, context, unobserved_write):
        mark_read_only(model.graph)
    context.rewrote("variables made constants", freeze_small_variables(model.graph))
    for graph in model.graphs():
        _settle(graph, context)


def tidy(graph: Graph) -> None:
    """Clears away what a fusion left behind, so that the next rule sees plain data flow."""
    simplify_controls(graph)
    rewrite(graph, PassContext(), identity, duplicate())


def _settle(graph: Graph, context: PassContext) -> None:
    for _ in range(_MOST_ROUNDS):
        graph.forget_shapes()
        resolved = resolve_branches(graph)
        _respell(graph)
        unordered = simplify_controls(graph)
        context.rewrote("conditionals resolved", resolved)
        context.rewrote("control edges removed", unordered)
        rules = identity, constant(context.options.get("max_bytes", FOLDED_BYTES)), duplicate()
        if not resolved + unordered + rewrite(graph, context, *rules):
            break


def _respell(graph: Graph) -> None:
    for node in graph.find("Add", "Gather", "HostConst"):
        if node.op == "Gather":
            gather = graph.add("GatherV2", *node.inputs, 0)
            graph.respell(node, "GatherV2", gather.attrs)
            graph.connect(node, gather.inputs)
        elif node.op == "HostConst":
            graph.respell(node, "Const", node.attrs)
        elif node.dtypes[0] != tf.string:
            graph.respell(node, "AddV2", node.attrs)
    graph.prune()
