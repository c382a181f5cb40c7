"""Lowers groups of columns to our op, one for all that can be computed together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import tensorflow as tf

from opweld.plans.columns import expressions as ex
from opweld.plans.columns.column import Column, Group, Part, Table
from opweld.plans.columns.pieces import Step
from opweld.plans.columns.script import plan_for
from opweld.plans.columns.tensors import Real, View
from opweld.tf.graph.fused import add_plan
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.rewriting import Replacement
from opweld.tf.graph.weights import Weight
from opweld.tf.passes.columns.ids import INTEGERS, feature
from opweld.tf.passes.columns.lowering import Site, Tables
from opweld.tf.passes.columns.rows import GATHERS, weights_of
from opweld.tf.passes.columns.survey import Survey, batches
from opweld.tf.passes.columns.views import moves_between, unviewed

# Each input costs a request as much as a lookup does, so constants up to this size share one.
_LARGEST_PACKED_BYTES = 256 << 10
_FLOATS_PER_CACHE_LINE = 16

# For each small table, the constant that holds it, and how many floats into that it begins.
_Packing = Mapping[Tensor, tuple[Tensor, int]]


def sites(graph: Graph, survey: Survey) -> Iterator[Site]:
    chosen = [batch for batch in batches(graph, survey) if _saves_ops(batch)]
    Tables(graph, survey, [group for batch in chosen for group in batch])
    pack = cache(partial(_pack, graph))
    for batch in chosen:
        columns = [column for group in batch for column in group.columns]
        yield Site(batch[0].result.node.name, columns, partial(_add_op, graph, batch, pack))


def _saves_ops(batch: Sequence[Group]) -> bool:
    columns = [column for group in batch for column in group.columns]
    if not columns:
        return any(t.op in ("ExpandDims", "Reshape") for g in batch for t in g.result.node.inputs)
    lone = len(batch) == 1 and len(batch[0].parts) == 1
    bare = isinstance(columns[0].entries.ids, ex.Feature)
    return not (lone and bare and columns[0].result.op in (*GATHERS, "OneHot"))


def _add_op(
    graph: Graph, batch: Sequence[Group], pack: Callable[[tuple[Weight, ...]], _Packing]
) -> Replacement:
    used = (weight for group in batch for c in group.columns for weight in weights_of(c.table))
    small = dict.fromkeys(
        w for w in used if w.source.op == "Const" and w.nbytes <= _LARGEST_PACKED_BYTES
    )
    packing = pack(tuple(small)) if len(small) > 1 else {}
    plan, inputs = plan_for([_repacked(group, packing) for group in batch], _resolve)
    results = [group.result for group in batch]
    node = add_plan(graph, plan, inputs, results)
    counts = {"groups written in place": sum(len(group.parts) > 1 for group in batch)}
    return Replacement(dict(zip(results, node.outputs, strict=True)), counts=counts)


def _resolve(tensor: Tensor) -> Step:
    if tensor.op == "Cast" and tensor.dtype == tf.float32:
        given = tensor.node.inputs[0]
        if given.dtype in INTEGERS:
            return Real(View(unviewed(given), moves_between(unviewed(given), given)))
    return ex.Feature(tensor, "float32") if tensor.dtype == tf.resource else feature(tensor)


def _pack(graph: Graph, weights: tuple[Weight, ...]) -> _Packing:
    flat = [weight.load().ravel() for weight in weights]
    padded = [np.pad(part, (0, -part.size % _FLOATS_PER_CACHE_LINE)) for part in flat]
    offsets = np.cumsum([0, *map(len, padded)]).tolist()
    tensor = graph.const(np.concatenate(padded), tf.float32, "opweld/tables")
    return {weight.source: (tensor, at) for weight, at in zip(weights, offsets, strict=False)}


def _repacked(group: Group, packing: _Packing) -> Group:
    def moved(part: Part) -> Part:
        column = part.value
        if not isinstance(column, Column) or not isinstance(table := column.table, Table):
            return part
        places = [packing.get(shard.tensor, (shard.tensor, 0)) for shard in table.shards]
        pairs = zip(table.shards, places, strict=True)
        shards = tuple(replace(shard, tensor=tensor, offset=at) for shard, (tensor, at) in pairs)
        return replace(part, value=replace(column, table=replace(table, shards=shards)))

    members = (_repacked(m, packing) if isinstance(m, Group) else moved(m) for m in group.members)
    return replace(group, members=tuple(members))
