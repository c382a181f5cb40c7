"""Rewrites float arithmetic as Grappler does when the original is served.

`log(softmax(x))` becomes `log_softmax(x)`, and `x / 3` becomes `x * 0.33333334`. Fusing would
switch such rewrites off, so they are made first. `io.sealing` keeps new ones from switching on.

Recipes match ops as their authors wrote them. So each rewrite is first only recorded, in a pinned
node that holds both spellings and follows every edit, and is made once the recipes have run.
"""

from collections.abc import Callable

from opweld.passes import PassContext
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.grappler import rewritten_by_grappler
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.rewriting import Replacement, rewrite, rule
from opweld.tf.model import Model


def follow_grappler(model: Model, context: PassContext) -> None:
    """Call it before any other edit, since edits change what Grappler would do."""
    if not model.follows_grappler:
        model.follows_grappler = True
        for graph in model.uncompiled_graphs():
            for written, served in rewritten_by_grappler(graph).items():
                record = graph.add("IdentityN", [written, served], named=written.node.name)
                graph.pinned.append(record)
    if not context.recipes:
        settle(model, context, leaves=lambda _: False)


def settle(model: Model, context: PassContext, leaves: Callable[[Tensor], bool]) -> int:
    """Makes the recorded rewrites, except at the tensors that it is told are a recipe's."""

    @rule("rewrites of Grappler's adopted", _records)
    def adopt(record: Node) -> Replacement | None:
        record.graph.pinned.remove(record)
        written, served = record.inputs
        return None if leaves(written) else Replacement({written: served})

    return sum(rewrite(graph, context, adopt) for graph in model.graphs())


def _records(graph: Graph) -> list[Node]:
    return [node for node in graph.pinned if node.op == "IdentityN"]
