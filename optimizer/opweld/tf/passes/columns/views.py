"""Sees through ops that only reshape, and records them for the kernel to replay."""

from opweld.plans.columns.shapes import KEEP, REST, Move, Moves
from opweld.plans.sizes import Dim
from opweld.tf.graph.nodes import SIZE_OPS, Tensor, skip_identities
from opweld.tf.passes.columns.extents import static_size

VIEWS = frozenset({"Reshape", "ExpandDims", "Squeeze", "Identity", "EnsureShape"})
# Their other inputs give a shape or positions, and no values.
_CARRIERS = VIEWS | {"GatherV2", "GatherNd"}


def without_trailing_ones(dims: tuple[Dim, ...]) -> tuple[Dim, ...]:
    while len(dims) > 1 and dims[-1] == 1:
        dims = dims[:-1]
    return dims


def viewed(tensor: Tensor, batch_rank: int) -> Tensor | None:
    """What `tensor` merely reshapes, if that has the same batch dimensions and static others."""
    if tensor.op not in VIEWS or moves_of(tensor) is None:
        return None
    source = tensor.node.inputs[0]
    old, new = source.dims, tensor.dims
    if old is None or new is None or min(len(old), len(new)) < batch_rank:
        return None
    size = static_size(new[batch_rank:])
    same = size and size == static_size(old[batch_rank:]) and old[:batch_rank] == new[:batch_rank]
    return source if same else None


def unviewed(tensor: Tensor, batch_rank: int = 1) -> Tensor:
    while source := viewed(tensor, batch_rank):
        tensor = source
    return tensor


def unpadded(tensor: Tensor) -> Tensor:
    """`tensor`, from before any trailing dimensions of size one were added or removed."""
    dims = tensor.dims
    return unviewed(tensor, len(without_trailing_ones(dims))) if dims else skip_identities(tensor)


def moves_of(view: Tensor) -> Moves | None:
    """What one op does to a shape. None if that depends on another tensor."""
    node = view.node
    if node.op == "Squeeze":
        axes = node.attr("squeeze_dims")
        return (Move("squeeze", tuple(axes)),) if axes else moves_to(node.inputs[0], view)
    if node.op == "EnsureShape" and (shape := node.attr("shape")) is not None:
        return (Move("ensure", tuple(-1 if size is None else size for size in shape)),)
    if node.op not in ("Reshape", "ExpandDims"):
        return ()
    given, old = node.inputs[1].items, (node.inputs[0].dims or ()) * (node.op == "Reshape")
    numbers = [
        item if isinstance(item, int) else KEEP if old[at : at + 1] == (item,) else None
        for at, item in enumerate(given or ())
    ]
    known = tuple(number for number in numbers if number is not None)
    if given is None or len(known) < len(given):
        return None
    return (Move("reshape" if node.op == "Reshape" else "expand", known),)


def moves_to(source: Tensor, like: Tensor) -> Moves:
    """Takes `source` only in its declared shape, and gives it that of `like`."""
    declared = tuple(-1 if size is None else size for size in source.shape or ())
    sizes = [KEEP if size is None else size for size in like.shape or (REST,)]
    return Move("ensure", declared), Move("reshape", tuple(sizes))


def moves_between(source: Tensor, result: Tensor) -> Moves:
    """The views among the element-wise ops that make `result` of `source`."""
    pending, seen = [(result, Moves())], {result}
    while pending:
        tensor, later = pending.pop()
        if tensor == source:
            return later
        own = moves_of(tensor)
        if own is not None and tensor.op not in SIZE_OPS:
            operands = tensor.node.inputs[:1] if tensor.op in _CARRIERS else tensor.node.inputs
            pending += [(operand, own + later) for operand in operands if operand not in seen]
            seen.update(operands)
    return moves_to(source, result)
