"""Fuses what a model does to each example on its own. `plans/dense` does nearly all the work:
`spellings` gives it each op as terms, and `view` the graph around them."""

from collections.abc import Iterator

from opweld.passes import PassContext
from opweld.plans.dense.graph import Port
from opweld.plans.dense.regions import Region
from opweld.tf.graph.fused import add_plan
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.rewriting import Replacement, rewrite, rule
from opweld.tf.model import Model
from opweld.tf.passes.dense.view import regions_of


def run(model: Model, context: PassContext) -> None:
    def regions(graph: Graph) -> Iterator[Region]:
        found = regions_of(model, graph, context, context.options["max_product"])
        return (region for region in found if region.is_worth_fusing)

    for graph in model.uncompiled_graphs():
        rewrite(graph, context, rule("dense regions fused", regions)(_fuse))


def _fuse(region: Region) -> Replacement:
    plan, inputs = region.plan()
    results = [port.tensor for port in region.results]
    operands = [given.tensor if isinstance(given, Port) else given for given in inputs]
    fused = add_plan(results[0].node.graph, plan, operands, results)
    counts = {
        "products fused": region.products,
        "sequences whose padding is skipped": len(region.draft.padding),
    }
    return Replacement(dict(zip(results, fused.outputs, strict=True)), counts=counts)
