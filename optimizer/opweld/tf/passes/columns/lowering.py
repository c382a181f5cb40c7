"""What the portable and Kunpeng lowerings share, since both keep parts of a column as they are."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import tensorflow as tf

from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.patterns import OneOf, Var, match, op, skip_identities
from opweld.tf.graph.weights import weight_of
from opweld.tf.passes.columns import expressions as ex
from opweld.tf.passes.columns.column import Column, Table
from opweld.tf.passes.columns.entries import unpruned
from opweld.tf.passes.columns.extents import Extents
from opweld.tf.passes.columns.groups import Group
from opweld.tf.passes.columns.survey import Survey

_VALUES = Var("ids")
_KEPT = op.Where(op.GreaterEqual(_VALUES, 0))
_WITHOUT_NEGATIVE = op.GatherV2(
    _VALUES, OneOf(op.Reshape(_KEPT, [-1]), op.Squeeze(_KEPT, squeeze_dims=[1])), 0
)


@dataclass(frozen=True)
class SparseIds:
    indices: Tensor
    values: Tensor
    dense_shape: Tensor

    def unreshaped(self) -> "SparseIds":
        """From before any `SparseReshape` to the shape that it had already."""
        node, extents = self.indices.node, Extents()
        if node.op != "SparseReshape" or self.dense_shape != node[1]:
            return self
        indices, shape = map(skip_identities, node.inputs[:2])
        if not (dims := extents.of(shape)) or dims != extents.of(node[1]):
            return self
        return SparseIds(indices, self.values, shape).unreshaped()


def filled_ids(fill: Node) -> SparseIds:
    return SparseIds(*map(skip_identities, fill.inputs[:3])).unreshaped()


def ids_with_negatives(fill: Node) -> SparseIds | None:
    """The ids from before they were pruned, if that dropped the negative ones and no others."""
    found = match(_WITHOUT_NEGATIVE, fill.inputs[1])
    earlier = SparseIds(*unpruned(fill))
    same = found and skip_identities(found[_VALUES]) == earlier.values
    return earlier.unreshaped() if same else None


def narrows_ids(column: Column, fill: Node) -> bool:
    """Whether the lookup may wrap the ids around, so that they are not those that `fill` gets."""
    ids = column.entries.ids
    casts = any(user.op == "Cast" for user in fill[1].users)
    return casts and isinstance(ids, ex.Apply) and ids.op == "Int32"


def id_range(column: Column) -> tuple[int, int]:
    """The lowest and the highest id of an entry that is kept."""
    ids = column.entries.ids
    low, high = ex.bounds(ids)
    for condition in column.entries.conditions:
        match condition:
            case ex.Apply("GreaterEqual", (tested, ex.Literal(int(least)))) if tested == ids:
                low = max(low, least)
    return low, high


def cast(tensor: Tensor, dtype: tf.DType) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.node.graph.add("Cast", tensor, DstT=dtype)[0]


def shaped(tensor: Tensor, batch_rank: int, tail: tuple[int, ...]) -> Tensor:
    """`tensor` with its first `batch_rank` dimensions, and then `tail`."""
    graph, shape = tensor.node.graph, tensor.shape or ()
    batch = shape[:batch_rank]
    if shape == (*batch, *tail):
        return tensor
    if batch.count(None) <= 1 and 0 not in batch:
        return graph.add("Reshape", tensor, [*(size or -1 for size in batch), *tail])[0]
    wanted = graph.add("Slice", graph.add("Shape", tensor)[0], [0], [batch_rank])[0]
    wanted = graph.add("ConcatV2", [wanted, graph.const(tail, tf.int32)], 0)[0]
    return graph.add("Reshape", tensor, wanted)[0]


def matrix_result(column: Column) -> Tensor:
    """A safe lookup's result as a matrix, from before it gets the ids' leading dimensions back."""
    result = column.result
    return result.node.inputs[0] if result.op == "Reshape" and result.rank != 2 else result


def keep_rejecting_empty_batches(groups: Iterable[Group], lowered: Collection[Column]) -> None:
    """The op with which a linear model refuses an empty batch is gone, so an `Assert` does."""
    for group in groups:
        if any(c.entries.rejects_empty_batch and c in lowered for c in group.columns):
            graph = group.result.node.graph
            checked = graph.add("Identity", group.result)
            graph.redirect(group.result, checked[0])
            is_filled = graph.add("Greater", graph.add("Size", group.result)[0], 0)[0]
            check = graph.add("Assert", is_filled, [b"a linear model cannot take an empty batch"])
            graph.connect(checked, controls=[check])


def tables_left(survey: Survey, lowered: Collection[Column]) -> set[Tensor]:
    """The weights that something will still read once the `lowered` columns are replaced."""
    results = {group.result.node for group in survey.found}
    readers = [n for n in survey.remaining if n not in results and n.op != "DisableCopyOnRead"]
    weights = [weight_of(tensor) for node in readers for tensor in node.inputs]
    for group in survey.found:
        tables = [column.table for column in group.columns if column not in lowered]
        weights += [shard for t in tables if isinstance(t, Table) for shard in t.shards]
    return {weight.source for weight in weights if weight}
