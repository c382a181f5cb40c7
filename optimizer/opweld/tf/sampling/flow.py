"""Follows a tensor's values forwards, through the ops that only move them."""

from collections.abc import Iterator

import numpy as np

from opweld.tf.graph.nodes import FED, Node, Tensor
from opweld.tf.graph.shape_rules import integers
from opweld.tf.graph.slices import index_of, is_static

# Ops whose outputs hold their first input's values, in another shape, type or selection.
_CARRY_FIRST = frozenset(
    """BroadcastTo Cast DynamicPartition EnsureShape Enter Exit ExpandDims Gather GatherNd GatherV2
    Identity Max Min Reshape ReverseSequence ReverseV2 Slice SplitV Squeeze StaticRegexReplace
    StopGradient StridedSlice StringLower StringStrip Switch Tile Transpose
    Unpack""".split()  # noqa: SIM905
)
_CARRY_ANY = frozenset({"ConcatV2", "Maximum", "Merge", "Minimum", "Pack", "Select", "SelectV2"})
# (op, input) -> the output that holds that input's values
_CARRY_ONE = {
    ("RaggedTensorToSparse", 1): 1,
    ("RaggedTensorToTensor", 1): 0,
    ("SparseFillEmptyRows", 1): 1,
    ("SparseReorder", 1): 1,
    ("SparseToDense", 2): 0,
    ("Unique", 0): 0,
}


def readers(tensor: Tensor) -> Iterator[tuple[Node, int]]:
    for user in tensor.users:
        yield from ((user, at) for at, used in enumerate(user.inputs) if used == tensor)


def uses(source: Tensor) -> Iterator[tuple[Node, int]]:
    """Each node that the values reach, with the input at which they do."""
    pending, seen = [source], {source}
    while pending:
        for user, position in readers(pending.pop()):
            yield user, position
            onward = [t for t in carried(user, position) if t not in seen]
            pending += onward
            seen.update(onward)


def carried(user: Node, position: int) -> list[Tensor]:
    op = user.fed_op if user.op == FED else user.op
    if op == "IdentityN":
        return [user[position]]
    if (op, position) in _CARRY_ONE:
        return [user[_CARRY_ONE[str(op), position]]]
    if op in _CARRY_ANY or (op in _CARRY_FIRST and position == 0) or (op, position) == ("Split", 1):
        return user.outputs
    at = position - (0 if user.op.endswith(("While", "Call")) else 1)
    bodies = [user.graph.functions[name] for name in user.function_names]
    return [body.arguments[at][0] for body in bodies if 0 <= at < len(body.arguments)]


def picked_columns(piece: Tensor, width: int) -> list[int] | None:
    """Where `piece` is cut from the last axis of a tensor this wide, the columns that it holds."""
    node, columns = piece.node, np.arange(width)
    whole = node.inputs[node.op == "Split"] if node.inputs else piece
    last = (-1, (whole.rank or 0) - 1)
    if node.op == "StridedSlice":
        index = index_of(node, whole.rank)
        part = [part for part in index or () if part is not None][-1:]
        if part and is_static(tuple(part)) and part[0] is not ...:
            is_inside = isinstance(part[0], slice) or -width <= part[0] < width
            return np.atleast_1d(columns[part[0]]).tolist() if is_inside else None
    elif node.op == "Unpack" and node.attr("axis") in last:
        return columns[piece.index : piece.index + 1].tolist()  # type: ignore[no-any-return]
    elif node.op in ("Split", "SplitV"):
        axis = integers(node.inputs[0 if node.op == "Split" else 2])
        sizes = [(output.shape or (None,))[-1] or 0 for output in node.outputs]
        if axis and axis[0] in last and sum(sizes) == width:
            return list(range(sum(sizes[: piece.index]), sum(sizes[: piece.index + 1])))
    return None
