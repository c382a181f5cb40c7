"""Merges tables, so that one gather serves many columns.

A merged store begins with a row of zeros, which a missing value selects. Shards and `max_norm` are
applied ahead of time. Memory does not grow by more than the small tables' size: a large table that
something else still reads stays where it is.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from opweld.plans.columns.column import Column, OneHot, Table
from opweld.plans.tables import Mark
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.marks import mark_of, set_mark
from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.weights import LARGEST_CONSTANT_BYTES, add_variable
from opweld.tf.passes.columns.lowering import Tables
from opweld.tf.passes.columns.rows import weights_of

# A store is put together in memory, and is then copied once more as it is saved.
LARGEST_STORE_BYTES = 512 << 20


@dataclass(frozen=True)
class Place:
    """A table's rows begin at `offset` in `store`. Only a merged store has an offset."""

    # Floats, or a variable's handle.
    store: Tensor
    offset: int = 0

    def gather(self, rows: Tensor) -> Tensor:
        graph = rows.node.graph
        if self.store.dtype == tf.resource:
            return graph.add("ResourceGather", self.store, rows, dtype=tf.float32)[0]
        return graph.add("GatherV2", self.store, rows, 0)[0]


def is_derived(table: Table | OneHot) -> bool:
    """Whether its rows differ from those of any one weight."""
    return isinstance(table, Table) and (len(table.shards) > 1 or bool(table.max_norm))


def can_hold(table: Table | OneHot, still_read: Collection[Tensor]) -> bool:
    if isinstance(table, OneHot):
        return True
    count = len(table.shards)
    dealt = [len(range(at, table.rows, count)) for at in range(count)]
    if table.strategy == "mod" and dealt != [shard.rows for shard in table.shards]:
        return False
    return not is_derived(table) or _may_copy(table, still_read)


def _may_copy(table: Table, still_read: Collection[Tensor]) -> bool:
    is_shared = any(shard.tensor in still_read for shard in table.shards)
    return not is_shared or _bytes(table) <= LARGEST_CONSTANT_BYTES


def _bytes(table: Table) -> int:
    return sum(weight.nbytes for weight in weights_of(table))


class Stores:
    def __init__(self, graph: Graph, reader: Tables, has_checkpoint: bool) -> None:
        self._graph, self._reader, self._has_checkpoint = graph, reader, has_checkpoint
        self._merged: dict[Table, Place] = {}
        self._alone: dict[Table, Place] = {}

    def merge(self, columns: Iterable[Column], still_read: Collection[Tensor]) -> None:
        alike: dict[object, list[Table]] = defaultdict(list)
        for table in dict.fromkeys(column.table for column in columns):
            fits = isinstance(table, Table) and _bytes(table) <= LARGEST_STORE_BYTES
            if isinstance(table, Table) and fits and _may_copy(table, still_read):
                mark = _mark([table])
                alike[table.width, mark and mark.storage].append(table)
        for tables in alike.values():
            for chunk in _chunks(tables):
                offsets = np.cumsum([1, *(table.rows for table in chunk)]).tolist()
                store = self._add_store(chunk, offsets)
                self._merged |= {t: Place(store, at) for t, at in zip(chunk, offsets, strict=False)}

    def place_of(self, table: Table) -> Place:
        return self._merged.get(table) or self.alone(table)

    def alone(self, table: Table) -> Place:
        """A store of just this table, in which a gather checks the ids itself."""
        if table not in self._alone:
            if is_derived(table):
                self._alone[table] = Place(self._add_store([table], [0, table.rows]))
            else:
                self._alone[table] = Place(self._reader.tensor_of(weights_of(table)[0]))
        return self._alone[table]

    def _add_store(self, tables: Sequence[Table], offsets: Sequence[int]) -> Tensor:
        read: Callable[[], NDArray[np.float32]] = partial(_assemble, tables, offsets)
        if self._has_checkpoint and sum(map(_bytes, tables)) > LARGEST_CONSTANT_BYTES:
            shape = offsets[-1], tables[0].width
            store = add_variable(self._graph, "opweld/tables", tf.float32, shape, read).source
        else:
            store = self._graph.const(read(), tf.float32, "opweld/tables")
        set_mark(store, _mark(tables))
        return store


def _mark(tables: Sequence[Table]) -> Mark | None:
    return Mark.merged(mark_of(shard.tensor) for table in tables for shard in table.shards)


def _chunks(tables: Sequence[Table]) -> list[list[Table]]:
    chunks: list[list[Table]] = []
    room = 0
    for table in tables:
        if _bytes(table) > room:
            chunks.append([])
            room = LARGEST_STORE_BYTES
        chunks[-1].append(table)
        room -= _bytes(table)
    return chunks


def _assemble(tables: Sequence[Table], offsets: Sequence[int]) -> NDArray[np.float32]:
    store = np.zeros((offsets[-1], tables[0].width), np.float32)
    for table, offset in zip(tables, offsets, strict=False):
        rows, start = store[offset : offset + table.rows], 0
        for at, shard in enumerate(weights_of(table)):
            end = start + shard.shape[0]
            own = rows[at :: len(table.shards)] if table.strategy == "mod" else rows[start:end]
            own[:] = shard.load().reshape(own.shape)
            if table.max_norm:
                _clip(own, np.float32(table.max_norm))
            start = end
    return store


def _clip(rows: NDArray[np.float32], limit: np.float32) -> None:
    with np.errstate(all="ignore"):
        norms = np.sqrt(np.square(rows).sum(axis=1, keepdims=True))
        rows *= limit
        rows /= np.maximum(norms, limit)
