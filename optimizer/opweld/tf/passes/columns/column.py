"""A feature column as a plain value, whatever ops spelled it. Each target lowers these.

    result[row] = combine(table[id] * weight, for each kept entry of the row)

A layout says which row each entry belongs to. `batch_rank` counts the leading dimensions that
number the rows: 1 for `[B]` and for bags of `[B, K]`, 2 for a lookup of each id in `[B, T]`.
"""

from __future__ import annotations

import typing
from dataclasses import dataclass, field

from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.weights import Weight
from opweld.tf.passes.columns.expressions import Expression


class Unmatched(Exception):
    """Says why some ops are not the idiom that they resemble."""


@dataclass(frozen=True)
class Dense:
    """One entry for each element of `source`. A missing value is one that a condition drops."""

    source: Tensor
    batch_rank: int = 1


@dataclass(frozen=True)
class Sparse:
    indices: Tensor
    dense_shape: Tensor
    batch_rank: int = 1
    # Whether indices must be in range, in order and distinct, as `SparseToDense` demands.
    validated: bool = False


@dataclass(frozen=True)
class Segments:
    """Row numbers as a vector, or as the first column of a matrix. `count` is a scalar."""

    rows: Tensor
    count: Tensor | None = None
    batch_rank: typing.ClassVar[int] = 1


@dataclass(frozen=True)
class Ragged:
    """Row `i` has `splits[i + 1] - splits[i]` entries, or none if that is negative."""

    splits: Tensor
    batch_rank: typing.ClassVar[int] = 1


@dataclass(frozen=True)
class Cross:
    """One entry for each combination of a row's values. A string's value is its fingerprint."""

    features: tuple[Entries, ...]
    key: int
    batch_rank: typing.ClassVar[int] = 1


Layout = Dense | Sparse | Segments | Ragged | Cross


@dataclass(frozen=True)
class Entries:
    """A feature's values by row. Conditions that always hold, such as `hash >= 0`, are left out."""

    layout: Layout
    ids: Expression
    # An entry is kept if all hold, such as `text != ""` and `id >= 0`.
    conditions: tuple[Expression, ...] = ()
    # A float for each entry.
    weights: Tensor | None = None
    # Whether an entry is dropped unless its weight is above zero.
    positive_weights: bool = False
    # Whether `sparse.retain` was applied, even to no effect. It tolerates surplus indices.
    pruned: bool = False
    # A linear model reshapes to `[B, -1]`, which fails when B is zero.
    rejects_empty_batch: bool = False
    # Whether the conditions mask rows after the lookup, so that even a dropped id must be valid.
    masked: bool = False


@dataclass(frozen=True)
class Table:
    """Rows of `width` floats. An id outside the table fails the request."""

    shards: tuple[Weight, ...]
    width: int
    # "div" lays the shards end to end; "mod" deals out the ids in turn.
    strategy: typing.Literal["div", "mod"] = "div"
    max_norm: float | None = None

    @property
    def rows(self) -> int:
        return sum(shard.shape[0] for shard in self.shards)


@dataclass(frozen=True)
class OneHot:
    """The table of an indicator column. An id outside it gives zeros."""

    width: int


Combiner = typing.Literal["sum", "mean", "sqrtn"]
Order = typing.Literal["any", "increasing", "negative_dropped", "outside_dropped"]


@dataclass(frozen=True)
class Column:
    """`result` has the layout's batch dimensions, then static ones that hold one table row."""

    result: Tensor
    entries: Entries
    table: Table | OneHot
    combiner: Combiner = "sum"
    # A row without entries gives the table's row `default_id`, or else all `empty_value`.
    default_id: int | None = None
    empty_value: float = 0.0
    # Whether weights that total zero give zeros, and not a division by zero.
    safe_division: bool = False
    # Whether the result ends at the last row with an entry, as `embedding_lookup_sparse`'s does.
    trimmed: bool = False
    # What is asked of the entries' row numbers. Unless dropped, one out of range is an error.
    order: Order = "any"
    # The safe lookup's `SparseFillEmptyRows` or `RaggedFillEmptyRows`, for lowerings that replace
    # only part of a column. `entries.unpruned` finds its operands from before the pruning.
    fill: Node | None = field(default=None, compare=False)

    @property
    def batch_rank(self) -> int:
        return self.entries.layout.batch_rank
