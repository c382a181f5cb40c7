"""Lowers columns to the ops of Huawei's Kunpeng builds of TensorFlow, one pass for each op.

Those builds have kernels of their own, so a column is fused only within the op's contract. Each
pass first checks every column, and changes the graph afterwards.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from opweld.passes import PassContext
from opweld.tf.graph import opdefs
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.weights import Weight
from opweld.tf.model import Model
from opweld.tf.passes.cleanup.identities import remove_identities
from opweld.tf.passes.columns import expressions as ex
from opweld.tf.passes.columns import lowering
from opweld.tf.passes.columns.column import Column, Dense, Table, Unmatched
from opweld.tf.passes.columns.extents import static_size
from opweld.tf.passes.columns.native import Tables
from opweld.tf.passes.columns.survey import find_groups
from opweld.tf.passes.compiled import uncompiled_graphs

_COMBINERS = {"sum": 0, "mean": 1}


@dataclass(frozen=True)
class _Fusion:
    """An op that a column allows, and the tensors that its outputs replace."""

    op: str
    operands: tuple[Callable[[Tables], Tensor], ...]
    attrs: dict[str, Any]
    replaces: tuple[Tensor, ...]
    # A variable that the op reads whole, which copies it if anything else gathers from it.
    reads_whole: Tensor | None = None


def _run(fusion_of: Callable[[Column], _Fusion], model: Model, context: PassContext) -> None:
    for graph in uncompiled_graphs(model):
        survey = find_groups(model, graph)
        context.misses += survey.misses
        fusions = {}
        for column in dict.fromkeys(c for group in survey.found for c in group.columns):
            try:
                fusions[column] = fusion_of(column)
            except Unmatched as miss:
                context.missed(column.result.node.name, str(miss))
        shared = lowering.tables_left(survey, fusions)
        for column in [c for c, fusion in fusions.items() if fusion.reads_whole in shared]:
            del fusions[column]
            reason = "other ops use the table too, so reading it as floats could copy it"
            context.missed(column.result.node.name, reason)
        if fusions:
            groups = [g for g in survey.found if any(c in fusions for c in g.columns)]
            tables = Tables(graph, survey, groups)
            # Columns that differ only in their tables share the op that prepares their ids.
            distinct = {fusion.replaces: fusion for fusion in fusions.values()}
            nodes = {old: _add(graph, fusion, tables) for old, fusion in distinct.items()}
            lowering.keep_rejecting_empty_batches(groups, fusions)
            for replaced, node in nodes.items():
                for old, new in zip(replaced, node.outputs, strict=True):
                    graph.replace(old, new)
            remove_identities(graph)
            context.rewrote("columns fused", len(fusions))


def _add(graph: Graph, fusion: _Fusion, tables: Tables) -> Node:
    shapes = [opdefs.encode_shape(tensor.shape).shape for tensor in fusion.replaces]
    return graph.add(
        fusion.op,
        *(operand(tables) for operand in fusion.operands),
        **fusion.attrs,
        _output_shapes=AttrValue(list=AttrValue.ListValue(shape=shapes)),
    )


def _fill(column: Column) -> Node:
    if not column.fill or column.fill.op != "SparseFillEmptyRows":
        raise Unmatched("it is not a safe lookup of a sparse tensor")
    if lowering.narrows_ids(column, column.fill):
        raise Unmatched("its ids wrap around in a cast to int32")
    if column.entries.weights:
        raise Unmatched("it has weights")
    return column.fill


def _table(column: Column) -> Weight:
    """The table of a safe lookup that gives zeros for an empty row."""
    _fill(column)
    table = column.table
    if not isinstance(table, Table):
        raise Unmatched("it has one-hot rows, and no table")
    if column.default_id is not None:
        raise Unmatched("an empty row gives a default id's embedding, and not zeros")
    if column.combiner not in _COMBINERS:
        raise Unmatched(f"its combiner is {column.combiner}, and not sum or mean")
    if table.max_norm:
        raise Unmatched("it has a max_norm")
    if len(table.shards) > 1:
        raise Unmatched("its table is partitioned")
    if len(table.shards[0].shape) != 2:
        raise Unmatched("its table is not a matrix")
    return table.shards[0]


def _hashed(column: Column) -> tuple[Callable[[Tables], Tensor], int]:
    """The `[B]` strings and the number of buckets."""
    entries = column.entries
    match entries.ids:
        case ex.Hash(ex.Feature(strings) as text, buckets, None):
            pass
        case _:
            raise Unmatched("its ids are not the fast hash of an input's strings")
    is_dense = isinstance(entries.layout, Dense) and column.batch_rank == 1
    if not is_dense or static_size((strings.dims or ())[1:]) != 1:
        raise Unmatched("it does not have exactly one string for each row")
    if entries.conditions != (ex.Apply("NotEqual", (text, ex.Literal(b""))),):
        raise Unmatched('the values that it leaves out are not just ""')
    return lambda _: lowering.shaped(strings, 1, ()), buckets


def _hash_and_gather(op: str, column: Column) -> _Fusion:
    table = _table(column)
    strings, buckets = _hashed(column)
    if buckets > table.shape[0]:
        raise Unmatched("it has more buckets than its table has rows")
    attrs = {"num_buckets": buckets, "combiner": _COMBINERS[column.combiner]}
    operands = strings, lambda tables: tables.tensor_of(table)
    return _Fusion(op, operands, attrs, (lowering.matrix_result(column),))


def _hash_and_gather_floats(column: Column) -> _Fusion:
    general, table = _hash_and_gather("KPFusedDnnEmbeddingWithHashBucket", column), _table(column)

    def floats(_: Tables) -> Tensor:
        add = table.source.node.graph.add
        if table.is_handle:
            return add("ReadVariableOp", table.source, dtype=table.dtype)[0]
        return table.source

    attrs = {"num_buckets": general.attrs["num_buckets"]}
    variable = table.source if table.is_handle else None
    return _Fusion(general.op, (general.operands[0], floats), attrs, general.replaces, variable)


def _embed(column: Column) -> _Fusion:
    table, fill = _table(column), _fill(column)
    ids = lowering.ids_with_negatives(fill)
    if ids is None and lowering.id_range(column)[0] < 0:
        raise Unmatched("it does not prune negative ids")
    sparse = ids or lowering.filled_ids(fill)
    operands = (
        lambda tables: tables.tensor_of(table),
        lambda _: lowering.cast(sparse.values, tf.int64),
        lambda _: sparse.dense_shape,
        lambda _: sparse.indices,
    )
    attrs = {"combiner": _COMBINERS[column.combiner]}
    return _Fusion("KPFusedEmbedding", operands, attrs, (lowering.matrix_result(column),))


def _hash_and_fill(linear: bool, column: Column) -> _Fusion:
    fill = _fill(column)
    strings, buckets = _hashed(column)
    # It is the linear side's extra reshape that refuses an empty batch.
    if column.entries.rejects_empty_batch != linear:
        raise Unmatched(f"it is not on the {'linear' if linear else 'deep'} side")
    if fill.inputs[3].items != (0,) or fill.dtypes[1] != tf.int64:
        raise Unmatched("it fills an empty row with another id than an int64 0")
    replaces = (*fill.outputs[:3], fill.inputs[2])
    return _Fusion("KPFusedSparseEmbedding", (strings,), {"num_buckets": buckets}, replaces)


embed_hash_bucket = partial(_run, partial(_hash_and_gather, "KPFusedEmbeddingWithHashBucket"))
lookup_embedding_hash = partial(_run, partial(_hash_and_gather, "KPLookupEmbeddingByHash"))
dnn_hash_bucket = partial(_run, _hash_and_gather_floats)
embed = partial(_run, _embed)
dnn_sparse = partial(_run, partial(_hash_and_fill, False))
linear_sparse = partial(_run, partial(_hash_and_fill, True))
