"""The columns that have no segment op: plain and pooled lookups, and indicators."""

import math
from contextlib import suppress
from dataclasses import replace

import tensorflow as tf

from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.patterns import (
    ANY,
    Constant,
    Mismatch,
    OneOf,
    Var,
    match,
    maybe,
    op,
    search,
    skip_identities,
    uniform_value,
)
from opweld.tf.passes.columns import expressions as ex
from opweld.tf.passes.columns.column import Column, Dense, Entries, OneHot, Sparse, Unmatched
from opweld.tf.passes.columns.entries import EntryReader
from opweld.tf.passes.columns.extents import unpadded, without_trailing_ones
from opweld.tf.passes.columns.rows import DEPTH, Rows, rows_of, uncast_counts


def plain(reader: EntryReader, result: Tensor) -> Column:
    """One row for each id, as from Keras's `Embedding`."""
    rows = rows_of(result)
    if not rows.ids.dims:
        raise Unmatched("the ids are a scalar, or their rank is not known")
    batch_rank = len(without_trailing_ones(rows.ids.dims))
    return Column(result, _dense_entries(reader, rows.ids, batch_rank), rows.table)


def pooled(reader: EntryReader, result: Tensor) -> Column:
    """The sum or mean over the ids' last axis, perhaps of masked rows."""
    rows, mask = _masked(skip_identities(result.node.inputs[0]))
    _check_pools_last_axis(result, rows.ids.rank or 0)
    if result.op == "Mean" and (mask or isinstance(rows.table, OneHot)):
        raise Unmatched("masked or one-hot rows are averaged by their number")
    batch_rank = len(without_trailing_ones((rows.ids.dims or ())[:-1]))
    entries = _dense_entries(reader, rows.ids, batch_rank)
    if mask and mask.dtype == tf.bool:
        condition = reader.ids.read(mask)
        kept = condition if condition and ex.tensors_in(condition) else ex.Feature(mask)
        entries = replace(entries, conditions=(kept,), masked=True)
    elif mask and isinstance(rows.table, OneHot):
        raise Unmatched("one-hot rows are multiplied by a mask")
    elif mask:
        entries = replace(entries, weights=mask)
    if result.op == "Mean":
        return Column(result, entries, rows.table, "mean", empty_value=math.nan)
    return Column(result, entries, rows.table)


def indicator(reader: EntryReader, result: Tensor) -> Column:
    """Counts each id of a sparse tensor, which is padded with an id that has no one-hot row."""
    indices, shape, ids = _sparse_matrix()
    padding = Constant("padding", lambda value: value.ndim == 0)
    rows = rows_of(result.node.inputs[0])
    found = match(op.SparseToDense(indices, shape, ids, padding), rows.ids)
    if not found or not isinstance(rows.table, OneHot):
        raise Unmatched("expected the one-hot rows of a sparse tensor")
    _check_pools_last_axis(result, 2)
    if 0 <= uniform_value(found[padding]) < rows.table.width:
        raise Unmatched("the padding is counted as an id")
    entries = reader.read(found[indices], found[shape], found[ids], exact=True)
    if isinstance(entries.layout, Sparse):
        entries = replace(entries, layout=replace(entries.layout, validated=True))
    return Column(result, entries, rows.table)


def counted(reader: EntryReader, result: Tensor) -> Column:
    """`bincount` of each row, as from the `one_hot` and `count` modes of Keras's layers."""
    ids = Var("a matrix of ids", lambda tensor: tensor.rank == 2)
    unweighted = Constant("no weights", lambda value: value.size == 0)
    counts = op.DenseBincount(ids, DEPTH, unweighted, binary_output=ANY)
    found = match(counts, uncast_counts(result))
    if isinstance(found, Mismatch):
        raise Unmatched(found.reason)
    if found[counts].node.attr("binary_output") and (found[ids].shape or ())[1] != 1:
        raise Unmatched("an id that is repeated counts only once")
    entries = _dense_entries(reader, found[ids], 1)
    if ex.bounds(entries.ids)[0] < 0:
        raise Unmatched("an id may be negative, which `bincount` refuses")
    return Column(result, entries, OneHot(uniform_value(found[DEPTH])))


def weighted_indicator(reader: EntryReader, result: Tensor) -> Column:
    """Adds each weight at `[row, id]`. The slice drops whatever falls outside the result."""
    indices, shape, ids = _sparse_matrix()
    weights = Var("weights", lambda tensor: tensor.rank == 1)
    depth = Constant("a depth", lambda value: value.shape == (1,) and value[0] > 0)
    rows = op.StridedSlice(indices, [0, 0], [0, -1], [1, 1], begin_mask=3, end_mask=1)
    size = op.ConcatV2(op.StridedSlice(shape, [0], [-1], [1], begin_mask=1), depth, 0)
    ordered = op.SparseReorder(op.ConcatV2(rows, op.ExpandDims(ids, 1), 1), weights, size)
    sliced = op.SparseSlice(ordered[0], ordered[1], size, [0, 0], size)
    found = match(op.ScatterNd(sliced[0], sliced[1], sliced[2]), result)
    if isinstance(found, Mismatch):
        raise Unmatched(found.reason)
    entries = reader.read(found[indices], found[shape], found[ids], found[weights], exact=True)
    return Column(result, entries, OneHot(uniform_value(found[depth])), order="outside_dropped")


def _sparse_matrix() -> tuple[Var, Var, Var]:
    return (
        Var("indices", lambda tensor: tensor.rank == 2),
        Var("a matrix's shape", lambda tensor: tensor.shape == (2,)),
        Var("ids", lambda tensor: tensor.rank == 1),
    )


def _dense_entries(reader: EntryReader, ids: Tensor, batch_rank: int) -> Entries:
    expression = reader.ids.read(ids)
    sources = ex.tensors_in(expression)
    if expression is None or not sources or sources[0].op == "Const":
        raise Unmatched(f"the ids are constant, or are {ids.dtype.name}")
    return Entries(Dense(sources[0], batch_rank), expression)


def _check_pools_last_axis(result: Tensor, id_rank: int) -> None:
    rows, axes = result.node.inputs
    last = id_rank - 1
    if last < 1 or not rows.rank or axes.items not in ((last,), (last - rows.rank,)):
        raise Unmatched("the rows are not pooled over the ids' last axis")


def _masked(tensor: Tensor) -> tuple[Rows, Tensor | None]:
    """`rows * mask` or `where(mask, rows, 0)`, for a mask with one value for each id."""
    dims = tensor.dims or (1,)
    rows = Var("rows", lambda source: source.dims == dims and source.op != "Tile")
    mask = Var("a mask", lambda source: source.dims == (*dims[:-1], 1))
    repeats = Var("repeats", lambda source: source.items == (*[1] * (len(dims) - 1), dims[-1]))
    spread = maybe(lambda inner: op.Tile(inner, repeats), mask)
    zeros = Var("zeros", lambda source: uniform_value(source) == 0 and source.dims in ((), dims))
    for found in search([(OneOf(op.Mul(rows, spread), op.SelectV2(spread, rows, zeros)), tensor)]):
        with suppress(Unmatched):
            if found and (looked_up := rows_of(found[rows])).ids.dims == dims[:-1]:
                return looked_up, unpadded(found[mask])
    return rows_of(tensor), None
