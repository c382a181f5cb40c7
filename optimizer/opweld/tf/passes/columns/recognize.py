"""Composes the idioms into a `Column`, backwards from its result. Nothing is changed here.

    safe lookup     Reshape(Select(empty, 0, combine(rows(fill_empty_rows(entries)))))
    sparse lookup   combine(rows(entries))
    indicator       Sum(OneHot(SparseToDense(entries))), or with weights, ScatterNd(entries)
    counted         DenseBincount(ids)
    pooled          Sum(rows(ids) * mask) or Mean(rows(ids))
    plain           rows(ids)

Any tail of the first line is a column too. So an outer op that is spelled in some other way stays
in the graph, and what is inside it still fuses.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import tensorflow as tf

from opweld.plans.columns.column import Column, OneHot, Table
from opweld.plans.columns.expressions import apply
from opweld.plans.sizes import Dim
from opweld.tf.graph.nodes import Node, Tensor, skip_identities
from opweld.tf.graph.patterns import Var, match, op, uniform_value
from opweld.tf.graph.rewriting import MissError, need
from opweld.tf.passes.columns.bags import DIVISIONS, REDUCTIONS, Bags, bags_of
from opweld.tf.passes.columns.dense_columns import (
    counted,
    indicator,
    plain,
    pooled,
    weighted_indicator,
)
from opweld.tf.passes.columns.entries import EntryReader, indices_of, uncast
from opweld.tf.passes.columns.extents import static_size
from opweld.tf.passes.columns.ids import IdReader
from opweld.tf.passes.columns.rows import GATHERS
from opweld.tf.passes.columns.views import unviewed

FILLS = ("SparseFillEmptyRows", "RaggedFillEmptyRows")
_SELECTS = ("Select", "SelectV2")
_Idiom = Callable[[EntryReader, Tensor], Column]


class Recognizer:
    def __init__(self, assets: Mapping[str, Path]) -> None:
        self._reader = EntryReader(IdReader(assets))
        self._columns: dict[Tensor, Column | None] = {}
        # Why each op that was tried is not the result of a column.
        self.reasons: dict[Node, str] = {}

    def column_at(self, tensor: Tensor) -> Column | None:
        if tensor not in self._columns:
            self._columns[tensor] = self._recognize(tensor)
        return self._columns[tensor]

    def _recognize(self, tensor: Tensor) -> Column | None:
        for idiom in _IDIOMS.get(tensor.op, ()):
            try:
                return _shaped_like(tensor, idiom(self._reader, tensor))
            except MissError as reason:
                self.reasons.setdefault(tensor.node, str(reason))
        return None


def _shaped_like(result: Tensor, column: Column) -> Column:
    shape = result.shape or ()
    need(len(shape) >= column.batch_rank, "the result's rank is not known")
    tail = tuple(size or 0 for size in shape[column.batch_rank :])
    need(static_size(tail) == column.table.width, "the result is not shaped like the table's rows")
    need(result.dtype == tf.float32, f"the result is {result.dtype.name}; only float32 is fused")
    return replace(column, result=result, tail=tail if column.tail is None else column.tail)


def _restored(reader: EntryReader, result: Tensor) -> Column:
    """The safe lookup ends by giving its rows the ids' leading dimensions again."""
    inner, shape = map(skip_identities, result.node.inputs)
    if inner.op not in (*_SELECTS, *DIVISIONS, *REDUCTIONS):
        raise MissError(f"expected a sparse lookup, found {inner.op}")
    dims = reader.extents.of(shape)
    if not dims or -1 in dims:
        raise MissError("the result's shape does not come from the ids' shape")
    column = _lookup(reader, inner, dims)
    need(column.fill, "the number of rows depends on the ids")
    return column


def _lookup(reader: EntryReader, result: Tensor, batch: tuple[Dim, ...] | None = None) -> Column:
    zeroed = result.op in _SELECTS
    bags = bags_of(result.node.inputs[2] if zeroed else result)
    indices = indices_of(bags.segments)
    if _is_filled(bags, indices):
        return _filled_lookup(reader, result, bags, indices.node, batch)
    need(not zeroed, "rows are zeroed, but not the empty rows of these ids")
    return Column(
        reader.read(indices, bags.count, bags.rows.ids, bags.weights),
        bags.rows.table,
        bags.combiner,
        empty_value=bags.empty_value,
        safe_division=bags.safe_division,
        trimmed=bags.count is None,
        order=bags.order,
    )


def _filled_lookup(
    reader: EntryReader, result: Tensor, bags: Bags, fill: Node, batch: tuple[Dim, ...] | None
) -> Column:
    indices, ids, shape, default = fill.inputs
    default_id = uniform_value(default)
    if default_id is None or not 0 <= default_id < _first_id_without_row(bags.rows.table):
        raise MissError("the id that fills empty rows is not a constant within the table")
    if result.op in _SELECTS:
        _check_zeroed(result, fill)
        default_id = None
    weights = bags.weights.node.inputs[1] if bags.weights else None
    entries = reader.read(indices_of(indices), shape, ids, weights, batch)
    if fill.op == "RaggedFillEmptyRows":
        # Without rows, its row numbers come out as a matrix, which the segment ops refuse.
        entries = replace(entries, rejects_empty_batch=True)
    if bags.rows.ids.dtype == tf.int32:
        entries = replace(entries, ids=apply("Int32", entries.ids))
    column = Column(entries, bags.rows.table, bags.combiner, default_id, fill=fill)
    return replace(column, safe_division=bags.safe_division)


def _is_filled(bags: Bags, indices: Tensor) -> bool:
    """Whether rows, ids and weights come straight from the op that gave every row an entry."""
    fill = indices.node
    if fill.op not in FILLS or indices.index != 0 or bags.count:
        return False
    if uncast(bags.rows.ids) != fill[1] or not fill.dtypes[1].is_integer:
        return False
    if bags.weights is None:
        return True
    twin = op[(fill.op,)](fill.inputs[0], Var(), fill.inputs[2], 1.0)
    return bool(match(twin[1], bags.weights))


def _check_zeroed(result: Tensor, fill: Node) -> None:
    flags, zeros, rows = map(skip_identities, result.node.inputs)
    width = (rows.shape or (None,))[-1]
    if flags.op == "Tile" and flags.node.inputs[1].items == (1, width):
        flags = flags.node.inputs[0]
    elif flags.rank == 2 and result.op == "Select" and width != 1:
        raise MissError("the empty rows' flags do not have the rows' shape")
    by_row = flags.rank == (1 if result.op == "Select" else 2) or flags.rank == rows.rank == 2
    if rows.rank != 2 or not by_row or unviewed(flags) != fill[2]:
        raise MissError("rows are zeroed, but not the empty rows of these ids")
    if uniform_value(zeros) != 0 or not (zeros.dims == rows.dims or zeros.rank == 0):
        raise MissError("empty rows are given something other than zeros")


def _first_id_without_row(table: Table | OneHot) -> int:
    if isinstance(table, OneHot):
        return table.width
    if table.strategy == "div":
        return table.rows
    count = len(table.shards)
    return min(shard.rows * count + at for at, shard in enumerate(table.shards))


_IDIOMS: dict[str, tuple[_Idiom, ...]] = {
    **dict.fromkeys([*_SELECTS, *REDUCTIONS, "DivNoNan"], (_lookup,)),
    **dict.fromkeys(
        [*GATHERS, "OneHot", "Mul", "ParallelDynamicStitch", "DynamicStitch"], (plain,)
    ),
    **dict.fromkeys(["RealDiv", "Div"], (_lookup, plain)),
    "Reshape": (_restored, plain),
    "Sum": (indicator, pooled),
    "Mean": (pooled,),
    "Cast": (plain, counted),
    "DenseBincount": (counted,),
    "ScatterNd": (weighted_indicator,),
}
