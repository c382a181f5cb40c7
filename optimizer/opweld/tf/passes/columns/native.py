"""Lowers groups of columns to `OpweldColumns`, one op for all that can be computed together."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from opweld.tf.graph import opdefs
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.weights import Weight, weight_of
from opweld.tf.passes.columns import expressions as ex
from opweld.tf.passes.columns.column import Dense, Table
from opweld.tf.passes.columns.groups import Group, Numeric
from opweld.tf.passes.columns.rows import GATHERS
from opweld.tf.passes.columns.script import Script, numbers_of
from opweld.tf.passes.columns.survey import Survey, batches, needed_after

# Each input costs a request as much as a lookup does, so constants up to this size share one.
_LARGEST_PACKED_BYTES = 256 << 10
_FLOATS_PER_CACHE_LINE = 16


def lower(graph: Graph, survey: Survey) -> list[Group]:
    """Returns the groups that were fused."""
    chosen = [batch for batch in batches(graph, survey) if _saves_ops(batch)]
    fused = [group for batch in chosen for group in batch]
    tables = Tables(graph, survey, fused)
    # All ops are added before any result is replaced, since one's result may be another's input.
    nodes = [_add_op(graph, batch, tables) for batch in chosen]
    for batch, node in zip(chosen, nodes, strict=True):
        for group, output in zip(batch, node.outputs, strict=True):
            graph.replace(group.result, output)
    return fused


def _saves_ops(batch: Sequence[Group]) -> bool:
    columns = [column for group in batch for column in group.columns]
    if not columns:
        return any(t.op in ("ExpandDims", "Reshape") for g in batch for t in g.result.node.inputs)
    lone = len(batch) == 1 and len(batch[0].parts) == 1
    bare = isinstance(columns[0].entries.ids, ex.Feature)
    return not (lone and bare and columns[0].result.op in (*GATHERS, "OneHot"))


class Tables:
    """Decides what the op is given for each table."""

    def __init__(self, graph: Graph, survey: Survey, fused: Sequence[Group]) -> None:
        self._graph = graph
        self.packed = cache(self._pack)
        self._read = cache(
            lambda weight: graph.add("ReadVariableOp", weight.source, dtype=weight.dtype)[0]
        )
        uses = {
            (node.op, weight.source)
            for node in needed_after(survey, fused)
            if node.inputs and (weight := weight_of(node.inputs[0]))
        }
        self._read_whole = {source for op, source in uses if op == "ReadVariableOp"}
        self._gathered = {source for op, source in uses if op == "ResourceGather"}
        self._stop_switching_modes()

    def tensor_of(self, weight: Weight) -> Tensor:
        """Reading by handle counts as a gather, after which every whole read makes a copy."""
        whole = weight.source in self._read_whole - self._gathered
        return self._read(weight) if whole else weight.source

    def _stop_switching_modes(self) -> None:
        """`DisableCopyOnRead` would undo that on each request, and cause a copy under load."""
        for node in self._graph.find("DisableCopyOnRead"):
            weight = weight_of(node.inputs[0])
            if weight and weight.source not in self._read_whole:
                for user in list(node.users):
                    others = [control for control in user.controls if control is not node]
                    self._graph.connect(user, controls=others + node.controls)
        self._graph.prune()

    def _pack(self, weights: tuple[Weight, ...]) -> dict[Weight, tuple[Tensor, int]]:
        flat = [weight.load().ravel() for weight in weights]
        padded = [np.pad(part, (0, -part.size % _FLOATS_PER_CACHE_LINE)) for part in flat]
        offsets = np.cumsum([0, *map(len, padded)]).tolist()
        tensor = self._graph.const(np.concatenate(padded), tf.float32, "opweld/tables")
        return {weight: (tensor, at) for weight, at in zip(weights, offsets, strict=False)}


def _add_op(graph: Graph, batch: Sequence[Group], tables: Tables) -> Node:
    used = [c.table for group in batch for c in group.columns if isinstance(c.table, Table)]
    small = dict.fromkeys(
        shard
        for table in used
        for shard in table.shards
        if shard.source.op == "Const" and shard.nbytes <= _LARGEST_PACKED_BYTES
    )
    packed = tables.packed(tuple(small)) if len(small) > 1 else {}
    script = Script(batch, lambda weight: packed.get(weight) or (tables.tensor_of(weight), 0))
    shapes = [opdefs.encode_shape(group.result.shape).shape for group in batch]
    sources = [
        script.inputs.get(source, -1) if source else -1 for source in map(_batch_source, batch)
    ]
    return graph.add(
        "OpweldColumns",
        list(script.inputs),
        **script.attrs,
        _output_shapes=AttrValue(list=AttrValue.ListValue(shape=shapes)),
        _batch_inputs=AttrValue(list=AttrValue.ListValue(i=sources)),
    )


def _batch_source(group: Group) -> Tensor | None:
    """An input with the group's batch dimensions, for shape inference."""
    for part in group.parts:
        value = part.value
        if isinstance(value, Numeric):
            return numbers_of(value, group.batch_rank)
        if isinstance(value.entries.layout, Dense) and not value.trimmed:
            return value.entries.layout.source
    return None
