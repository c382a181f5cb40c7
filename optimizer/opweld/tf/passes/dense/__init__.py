"""Fuses what a model does to each example on its own into `OpweldDense` ops.

Towers, interactions and attention come in more spellings than patterns could list, but are made
of few kinds of op. So this pass translates ops, not layers:

1. `lowering` tries each op against the rules in `arithmetic`, `layout`, `products` and `idioms`.
2. `regions` groups the ops that passed.
3. The same rules build a `program` for each region, and `encoding` writes it into the graph.
"""

from opweld.passes import PassContext
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Tensor
from opweld.tf.model import Model
from opweld.tf.passes.compiled import uncompiled_graphs
from opweld.tf.passes.dense.encoding import add_dense_op
from opweld.tf.passes.dense.program import Program, UnsupportedError, Value
from opweld.tf.passes.dense.regions import Region, find_regions


def run(model: Model, context: PassContext) -> None:
    for graph in uncompiled_graphs(model):
        graph.prune()
        # Users go first, so that a region's inputs have not been replaced yet.
        for region in find_regions(graph, context, context.options["max_product"]):
            if region.is_worth_fusing:
                _fuse(graph, region, context)


def _fuse(graph: Graph, region: Region, context: PassContext) -> None:
    program = Program(region.batch_rank)
    values: dict[Tensor, Value] = {}
    try:
        for tensor, member in reversed(region.members.items()):
            values[tensor] = member.add_to(program, values)
        if program.stored(values[region.result]).name == "input":
            return
    except UnsupportedError as error:
        context.missed(region.result.node.name, str(error))
        return
    graph.replace(region.result, add_dense_op(graph, program, values[region.result]))
    context.rewrote("dense regions fused")
    context.rewrote("products fused", region.products)
