"""Replaces GRU loops with `OpweldGru`, in three stages.

1. `recurrence` reads a recovered loop: its `cell`s by their `algebra`, and its `steps` and
   `padding`. `lowering` makes an op of each cell, time-major and forward as the loop was.
2. `layout` takes the transposes and reversals around each op into it.
3. `pairs` merges the ops whose results are concatenated.

`leftovers` deals with the checks and the pooling that the profile shows next.
"""

from opweld.passes import PassContext
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.loops import loops_of
from opweld.tf.model import Model
from opweld.tf.passes.cleanup.controls import simplify_controls
from opweld.tf.passes.cleanup.duplicates import merge_duplicates
from opweld.tf.passes.cleanup.identities import remove_identities
from opweld.tf.passes.recurrent.layout import absorb_layouts
from opweld.tf.passes.recurrent.leftovers import drop_length_checks, pool_natively
from opweld.tf.passes.recurrent.lowering import lower
from opweld.tf.passes.recurrent.pairs import merge_pairs
from opweld.tf.passes.recurrent.reading import DiffersError
from opweld.tf.passes.recurrent.recurrence import read_recurrence


def run(model: Model, context: PassContext) -> None:
    matched = sum(_match_loops(model, graph, context) for graph in reversed(model.graphs()))
    if context.target == "native":
        context.rewrote("GRU loops fused", matched)
    elif matched:
        context.note(
            f"GRU loops stay for the {context.target} target, which has no kernel for them."
            f" The native target would fuse {matched}."
        )


def _match_loops(model: Model, graph: Graph, context: PassContext) -> int:
    matched = 0
    for loop in loops_of(graph):
        try:
            recurrence = read_recurrence(loop)
        except DiffersError as difference:
            context.missed(loop.name, f"the loop stays: {difference}")
            continue
        matched += 1
        if context.target == "native":
            lower(recurrence)
    if matched and context.target == "native":
        # Much that waited for a stateful loop has nothing to wait for now.
        simplify_controls(graph)
        remove_identities(graph)
        merge_duplicates(graph)
        drop_length_checks(graph)
        context.rewrote("transposes and reversals absorbed", absorb_layouts(graph))
        context.rewrote("GRU directions merged", merge_pairs(model, graph))
        context.rewrote("maxima over steps fused", pool_natively(graph))
    return matched
