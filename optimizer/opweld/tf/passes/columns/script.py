"""Writes groups as the plan of one `OpweldColumns` op. `kernels/ops/columns/` reads it.

The format is part of the op's contract: a change to it needs a new name for the op.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any

import tensorflow as tf

from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.weights import Weight
from opweld.tf.passes.columns import expressions as ex
from opweld.tf.passes.columns.column import (
    Column,
    Cross,
    Dense,
    Entries,
    Layout,
    OneHot,
    Ragged,
    Segments,
    Sparse,
    Table,
)
from opweld.tf.passes.columns.extents import unviewed
from opweld.tf.passes.columns.groups import Group, Numeric, Part
from opweld.tf.passes.columns.ids import INTEGERS

# Integers and flags, floats, and text each go to a list of their own.
Item = int | float | str | bytes
_NONE = -1


def _counted(items: Sequence[Item]) -> list[Item]:
    return [len(items), *items]


def numbers_of(numeric: Numeric, batch_rank: int) -> Tensor:
    """The input for a numeric part. The op itself makes floats of integers."""
    tensor = numeric.tensor
    integers = tensor.op == "Cast" and tensor.node.inputs[0].dtype in INTEGERS
    return unviewed(tensor.node.inputs[0], batch_rank) if integers else tensor


class Script:
    """`place` gives a table's tensor, and how many floats into it the table begins."""

    def __init__(
        self, groups: Sequence[Group], place: Callable[[Weight], tuple[Tensor, int]]
    ) -> None:
        self.inputs: dict[Tensor, int] = {}
        self._place = place
        self._slots: dict[Hashable, int] = {}
        self._steps: list[Item] = []
        outputs = [item for group in groups for item in self._group(group)]
        items = [len(self._slots), *self._steps, len(groups), *outputs]
        self.attrs: dict[str, Any] = {
            "N": len(groups),
            "integers": [int(item) for item in items if isinstance(item, int)],
            "reals": [item for item in items if isinstance(item, float)],
            "words": [item for item in items if isinstance(item, str | bytes)],
        }

    def _input(self, tensor: Tensor | None) -> int:
        return _NONE if tensor is None else self.inputs.setdefault(tensor, len(self.inputs))

    def _step(self, *items: Item) -> int:
        """The slot of a step. Equal steps run once, which is how a string is hashed only once."""
        if items not in self._slots:
            self._slots[items] = len(self._slots)
            self._steps += items
        return self._slots[items]

    def _group(self, group: Group) -> list[Item]:
        bias = (group.bias or (0.0,) * group.parts[0].width) if group.summed else ()
        parts = [item for part in group.parts for item in self._part(part, group.batch_rank)]
        header = [group.summed, group.batch_rank, *_counted(group.tail), *_counted(bias)]
        return [*header, len(group.parts), *parts]

    def _part(self, part: Part, batch_rank: int) -> list[Item]:
        value = part.value
        if isinstance(value, Numeric):
            source = self._input(numbers_of(value, batch_rank))
            return [part.width, False, source, *_counted(value.matrix)]
        return [part.width, True, *self._lookup(value)]

    def _lookup(self, column: Column) -> list[Item]:
        entries = column.entries
        return [
            *self._entries(entries),
            self._input(entries.weights),
            _NONE if column.default_id is None else column.default_id,
            entries.pruned,
            entries.masked,
            entries.positive_weights,
            column.trimmed,
            entries.rejects_empty_batch,
            column.safe_division,
            column.combiner,
            column.order,
            float(column.empty_value),
            *self._table(column.table),
        ]

    def _table(self, table: Table | OneHot) -> list[Item]:
        if isinstance(table, OneHot):
            return [0.0, table.width, False, 0]
        items = [
            float(table.max_norm or 0),
            table.width,
            table.strategy == "mod",
            len(table.shards),
        ]
        for shard in table.shards:
            tensor, offset = self._place(shard)
            items += [self._input(tensor), offset, shard.shape[0]]
        return list(items)

    def _entries(self, entries: Entries) -> tuple[int, int, int]:
        """The slots of the layout, the ids and the flags that keep an entry."""
        layout = self._layout(entries.layout)
        flags = [self._value(condition, layout) for condition in entries.conditions]
        keep = reduce(lambda a, b: self._step("Minimum", a, b), flags) if flags else _NONE
        return layout, self._value(entries.ids, layout), keep

    def _layout(self, layout: Layout) -> int:
        match layout:
            case Dense(source, batch_rank):
                return self._step("dense", self._input(source), batch_rank)
            case Sparse(indices, shape, batch_rank, validated):
                inputs = self._input(indices), self._input(shape)
                return self._step("sparse", *inputs, batch_rank, validated)
            case Segments(rows, count):
                return self._step("segments", self._input(rows), self._input(count))
            case Ragged(splits):
                return self._step("ragged", self._input(splits))
            case Cross(features, key):
                slots = [slot for feature in features for slot in self._crossed(feature)]
                return self._step("cross", key, len(features), *slots)

    def _crossed(self, feature: Entries) -> tuple[int, int, int]:
        layout, values, keep = self._entries(feature)
        return layout, self._step("fingerprint", values) if _is_text(feature.ids) else values, keep

    def _value(self, expression: ex.Expression, layout: int) -> int:
        match expression:
            case ex.Literal(value):
                return self._step("literal", value)
            case ex.Feature(tensor):
                return self._step("feature", self._input(tensor))
            case ex.Truncated(tensor, dtype):
                return self._step(f"truncate{8 * dtype.size}", self._input(tensor))
            case ex.Buckets(tensor, boundaries):
                return self._step("bucketize", self._input(tensor), *_counted(boundaries))
            case ex.Decimal(number):
                return self._step("decimal", self._value(number, layout))
            case ex.Hash(text, buckets, key):
                name = "siphash" if key else "fingerprint"
                hashed = self._step(name, self._value(text, layout), *key or ())
                return self._step("bucket", hashed, buckets)
            case ex.CrossHash(buckets):
                return self._step("bucket", layout, buckets)
            case ex.Find():
                return self._find(expression, layout)
            case ex.Spread(ids, width, stride):
                return self._step("spread", self._value(ids, layout), width, stride)
            case ex.Apply(op, (text, ex.Literal(bytes(word)))):
                return self._step("compare_word", self._value(text, layout), op == "Equal", word)
            case ex.Apply(op, operands):
                return self._step(op, *(self._value(operand, layout) for operand in operands))

    def _find(self, find: ex.Find, layout: int) -> int:
        key, ids = self._value(find.key, layout), find.vocabulary.ids
        contents = [len(ids), *(item for pair in ids.items() for item in pair)]
        if not _is_text(find.key):
            return self._step("find_number", key, find.default, *contents)
        return self._step("find_word", key, self._step("fingerprint", key), find.default, *contents)


def _is_text(expression: ex.Expression) -> bool:
    is_string = isinstance(expression, ex.Feature) and expression.tensor.dtype == tf.string
    return is_string or isinstance(expression, ex.Decimal)
