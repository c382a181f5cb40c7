"""Cuts a graph into regions, each of which becomes one op.

A region has one result, and nothing outside it reads its other tensors. So fusing it computes
nothing twice, makes no cycle, and asks no signature for an input that it did not need before.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import tensorflow as tf

from opweld.passes import PassContext
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.passes.dense import layout, products
from opweld.tf.passes.dense.lowering import RULES, Member, as_member
from opweld.tf.passes.dense.program import UnsupportedError

# Grappler folds a bias and an activation into these, which fusing them here would prevent.
_STOCK_LAYERS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul")
_STOCK_EPILOGUES = ("BiasAdd", "FusedBatchNormV3", "Relu", "Relu6", "Elu", "LeakyRelu")


@dataclass(eq=False)
class Region:
    result: Tensor
    batch_rank: int
    # Users before their operands.
    members: dict[Tensor, Member] = field(default_factory=dict)

    @property
    def products(self) -> int:
        return sum(member.multiplies for member in self.members.values())

    @property
    def is_worth_fusing(self) -> bool:
        computes = any(tensor.op not in layout.RULES for tensor in self.members)
        return self.products > 0 or len(self.members) >= (2 if computes else 3)


def find_regions(graph: Graph, context: PassContext, max_product: float) -> list[Region]:
    """The regions, users before their operands."""
    nodes = graph.ordered()
    members = _members(nodes, context, max_product)
    regions: list[Region] = []
    # Who reads each tensor: regions, or None for an op that stays. What only served a fused
    # `Reshape` with its shape has no reader, and so does not count as one.
    readers: dict[Tensor, set[Region | None]] = defaultdict(set)
    staying = {*graph.sinks.values(), *graph.pinned, *graph.find("NextIteration")}
    staying.update(control for node in nodes for control in node.controls)
    for node in reversed(nodes):
        for tensor in (tensor for tensor in node.outputs if readers[tensor]):
            member = members.get(tensor)
            region = member and _region_for(tensor, member, readers[tensor], node in staying)
            if not member or not region:
                staying.add(node)
                continue
            if not region.members:
                regions.append(region)
            region.members[tensor] = member
            for operand in member.operands:
                readers[operand].add(region)
        for operand in node.inputs if node in staying else ():
            readers[operand].add(None)
    return regions


def _region_for(
    tensor: Tensor, member: Member, readers: set[Region | None], stays: bool
) -> Region | None:
    if stays:
        return None
    only = next(iter(readers)) if len(readers) == 1 else None
    if only and only.batch_rank == member.batch_rank:
        return only
    return Region(tensor, member.batch_rank) if tensor.dtype == tf.float32 else None


def _members(nodes: list[Node], context: PassContext, max_product: float) -> dict[Tensor, Member]:
    members: dict[Tensor, Member] = {}
    stock: set[Node] = set()
    for node in nodes:
        if node.op in _STOCK_EPILOGUES and node.inputs[0].node in stock:
            stock.add(node)
            continue
        for tensor in node.outputs if node.op in RULES else ():
            try:
                members[tensor] = as_member(tensor, max_product)
            except UnsupportedError as error:
                if node.op in products.RULES:
                    context.missed(node.name, f"{node.op} is left as it is: {error}")
        if node.op in _STOCK_LAYERS and node[0] not in members:
            stock.add(node)
    return members
