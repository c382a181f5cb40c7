"""Lowers columns to the ops of Huawei's Kunpeng builds of TensorFlow, one pass for each op.

Those builds have kernels of their own, so a column is fused only within the op's contract.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from opweld.passes import PassContext
from opweld.plans.columns import expressions as ex
from opweld.plans.columns.column import Column, Dense, Table
from opweld.tf.graph import opdefs
from opweld.tf.graph.fused import by_value
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.rewriting import MissError, Replacement, need
from opweld.tf.graph.weights import Weight
from opweld.tf.model import Model
from opweld.tf.passes.columns import lowering, stock
from opweld.tf.passes.columns.extents import static_size
from opweld.tf.passes.columns.lowering import Site, Tables
from opweld.tf.passes.columns.rows import weights_of
from opweld.tf.passes.columns.survey import Survey

_COMBINERS = {"sum": 0, "mean": 1}


@dataclass(frozen=True)
class _Fusion:
    """An op that a column allows, and the tensors that its outputs replace."""

    op: str
    # A weight is a table, and a `Feature` the strings that the op takes as a vector.
    operands: tuple[Tensor | Weight | ex.Feature | Callable[[], Tensor], ...]
    attrs: dict[str, Any]
    replaces: tuple[Tensor, ...]
    # A variable that the op reads whole, which copies it if anything else gathers from it.
    reads_whole: Tensor | None = None


def _run(fusion_of: Callable[[Column], _Fusion], model: Model, context: PassContext) -> None:
    lowering.run(partial(_sites, fusion_of, context), model, context)


def _sites(
    fusion_of: Callable[[Column], _Fusion], context: PassContext, graph: Graph, survey: Survey
) -> Iterator[Site]:
    fusions = {}
    for column in dict.fromkeys(c for group in survey.found for c in group.columns):
        try:
            fusions[column] = fusion_of(column)
        except MissError as miss:
            context.missed(column.result.node.name, str(miss))
    shared = lowering.tables_left(survey, fusions)
    for column in [c for c, fusion in fusions.items() if fusion.reads_whole in shared]:
        del fusions[column]
        reason = "other ops use the table too, so reading it as floats could copy it"
        context.missed(column.result.node.name, reason)
    groups = [group for group in survey.found if any(c in fusions for c in group.columns)]
    tables, rejecting = Tables(graph, survey, groups), stock.first_rejecting(groups, fusions)
    # Columns that differ only in their tables share the op that prepares their ids.
    sharing: dict[tuple[Tensor, ...], list[Column]] = defaultdict(list)
    for column, fusion in fusions.items():
        sharing[fusion.replaces].append(column)
    for group in groups:
        own = [fusions[column] for column in group.columns if column in fusions]
        inputs = stock.Inputs(group)
        for fusion in own:
            if columns := sharing.pop(fusion.replaces, None):
                lower = partial(_add, fusion, tables, inputs, not rejecting.isdisjoint(columns))
                yield Site(columns[0].result.node.name, columns, lower)


def _add(fusion: _Fusion, tables: Tables, inputs: stock.Inputs, rejects: bool) -> Replacement:
    def tensor_of(operand: Any) -> Any:
        if isinstance(operand, ex.Feature):
            return inputs.vector(operand.tensor)
        if isinstance(operand, Weight):
            return by_value(operand.source) if fusion.reads_whole else tables.tensor_of(operand)
        return operand() if callable(operand) else operand

    shapes = [opdefs.encode_shape(tensor.shape).shape for tensor in fusion.replaces]
    first, *others = (
        fusion.replaces[0]
        .node.graph.add(
            fusion.op,
            *map(tensor_of, fusion.operands),
            **fusion.attrs,
            _output_shapes=AttrValue(list=AttrValue.ListValue(shape=shapes)),
        )
        .outputs
    )
    results = stock.rejecting_empty(first) if rejects else first, *others
    return Replacement(dict(zip(fusion.replaces, results, strict=True)))


def _fill(column: Column) -> Node:
    fill: Node | None = column.fill
    if not fill or fill.op != "SparseFillEmptyRows":
        raise MissError("it is not a safe lookup of a sparse tensor")
    need(not stock.narrows_ids(column, fill), "its ids wrap around in a cast to int32")
    need(not column.entries.weights, "it has weights")
    return fill


def _table(column: Column) -> Weight:
    """The table of a safe lookup that gives zeros for an empty row."""
    _fill(column)
    table = column.table
    if not isinstance(table, Table):
        raise MissError("it has one-hot rows, and no table")
    need(column.default_id is None, "an empty row gives a default id's embedding, and not zeros")
    need(column.combiner in _COMBINERS, f"its combiner is {column.combiner}, and not sum or mean")
    need(not table.max_norm, "it has a max_norm")
    need(len(table.shards) <= 1, "its table is partitioned")
    (weight,) = weights_of(table)
    need(len(weight.shape) == 2, "its table is not a matrix")
    return weight


def _hashed(column: Column) -> tuple[ex.Feature, int]:
    """The `[B]` strings and the number of buckets."""
    entries = column.entries
    match entries.ids:
        case ex.Hash(ex.Feature(strings) as text, buckets, None):
            pass
        case _:
            raise MissError("its ids are not the fast hash of an input's strings")
    is_dense = isinstance(entries.layout, Dense) and column.batch_rank == 1
    if not is_dense or static_size((strings.dims or ())[1:]) != 1:
        raise MissError("it does not have exactly one string for each row")
    if entries.conditions != (ex.Apply("NotEqual", (text, ex.Word(b""))),):
        raise MissError('the values that it leaves out are not just ""')
    return text, buckets


def _hash_and_gather(op: str, column: Column) -> _Fusion:
    table = _table(column)
    strings, buckets = _hashed(column)
    need(buckets <= table.shape[0], "it has more buckets than its table has rows")
    attrs = {"num_buckets": buckets, "combiner": _COMBINERS[column.combiner]}
    return _Fusion(op, (strings, table), attrs, (stock.matrix_result(column),))


def _hash_and_gather_floats(column: Column) -> _Fusion:
    general, table = _hash_and_gather("KPFusedDnnEmbeddingWithHashBucket", column), _table(column)
    attrs = {"num_buckets": general.attrs["num_buckets"]}
    variable = table.source if table.is_handle else None
    return _Fusion(general.op, general.operands, attrs, general.replaces, variable)


def _embed(column: Column) -> _Fusion:
    table, fill = _table(column), _fill(column)
    ids = stock.ids_with_negatives(fill)
    if ids is None and stock.id_range(column)[0] < 0:
        raise MissError("it does not prune negative ids")
    sparse = ids or stock.filled_ids(fill)
    values = partial(stock.cast, sparse.values, tf.int64)
    operands = table, values, sparse.checked_shape, sparse.indices
    attrs = {"combiner": _COMBINERS[column.combiner]}
    return _Fusion("KPFusedEmbedding", operands, attrs, (stock.matrix_result(column),))


def _hash_and_fill(linear: bool, column: Column) -> _Fusion:
    fill = _fill(column)
    strings, buckets = _hashed(column)
    # It is the linear side's extra reshape that refuses an empty batch.
    if column.entries.rejects_empty_batch != linear:
        raise MissError(f"it is not on the {'linear' if linear else 'deep'} side")
    if fill.inputs[3].items != (0,) or fill.dtypes[1] != tf.int64:
        raise MissError("it fills an empty row with another id than an int64 0")
    replaces = (*fill.outputs[:3], fill.inputs[2])
    return _Fusion("KPFusedSparseEmbedding", (strings,), {"num_buckets": buckets}, replaces)


embed_hash_bucket = partial(_run, partial(_hash_and_gather, "KPFusedEmbeddingWithHashBucket"))
lookup_embedding_hash = partial(_run, partial(_hash_and_gather, "KPLookupEmbeddingByHash"))
dnn_hash_bucket = partial(_run, _hash_and_gather_floats)
embed = partial(_run, _embed)
dnn_sparse = partial(_run, partial(_hash_and_fill, False))
linear_sparse = partial(_run, partial(_hash_and_fill, True))
