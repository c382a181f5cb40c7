"""Hands the dense part of a model to XLA: each region of the `dense` pass that has a product."""

from opweld.passes import PassContext
from opweld.tf.graph.nodes import Node, Tensor, post_order
from opweld.tf.graph.outline import outline
from opweld.tf.model import Model
from opweld.tf.passes.dense.regions import Region, find_regions


def run(model: Model, context: PassContext) -> None:
    # A loop's body would pay for the call on every step.
    graph = model.graph
    for region in find_regions(graph, context, max_product=float("inf")):
        if region.products and not graph.guards.is_gated(region.result.node):
            (compiled,) = outline(_boundary(region), [region.result], "opweld/xla")
            graph.replace(region.result, compiled)
            context.rewrote("regions compiled by XLA")


def _boundary(region: Region) -> list[Tensor]:
    """The region's inputs, its variables, and the shapes that it takes from elsewhere."""
    read = {operand for member in region.members.values() for operand in member.operands}
    inputs = read - set(region.members)

    def inner_operands(node: Node) -> list[Node]:
        # An op that only lends its shape may be one that XLA cannot compile.
        if node.op in ("Shape", "ShapeN", "Size"):
            return []
        return [tensor.node for tensor in node.inputs if tensor not in inputs]

    reached = set(post_order([region.result.node], inner_operands))
    inside: dict[Node, None] = {}
    for node in filter(reached.__contains__, region.result.node.graph.ordered()):
        if any(tensor in inputs or tensor.node in inside for tensor in node.inputs):
            inside[node] = None
    operands = (tensor for node in inside for tensor in node.inputs)
    return [t for t in operands if t in inputs or not (t.node in inside or t.op == "Const")]
