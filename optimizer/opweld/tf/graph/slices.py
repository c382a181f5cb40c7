"""A `StridedSlice`'s masks and operands, as the NumPy index that its author wrote."""

from collections.abc import Sequence
from typing import Any

from opweld.plans.sizes import Dim, new_size
from opweld.tf.graph.nodes import Node

WHOLE = slice(None)
# Each part is a position, a `slice`, None for a new axis, or `...`. Numbers may be symbolic.
Index = tuple[Any, ...]


def index_of(node: Node, rank: int | None = None) -> Index | None:
    """The index, or None if not even its length is known. See `normalized` for `rank`."""
    begins, ends, strides = (tensor.items for tensor in node.inputs[1:4])
    if begins is None or ends is None or strides is None:
        return None
    if not len(begins) == len(ends) == len(strides):
        return None
    parts = enumerate(zip(begins, ends, strides, strict=True))
    return normalized([_part(node, at, bounds) for at, bounds in parts], rank)


def _part(node: Node, at: int, bounds: Sequence[Dim | None]) -> Any:
    def has(mask: str) -> bool:
        return bool(node.attr(f"{mask}_mask") >> at & 1)

    begin, end, stride = (new_size() if bound is None else bound for bound in bounds)
    if has("ellipsis"):
        return ...
    if has("new_axis"):
        return None
    if has("shrink_axis"):
        return begin if stride == 1 else new_size()
    return slice(None if has("begin") else begin, None if has("end") else end, stride)


def normalized(index: Sequence[Any], rank: int | None = None) -> Index | None:
    """One spelling of an index. Given a rank, it names each axis; None if it does not fit."""
    parts = [_plain(part) if isinstance(part, slice) else part for part in index]
    if rank is None:
        return tuple(parts)
    missing = rank - sum(part is not None and part is not ... for part in parts)
    if missing < 0 or parts.count(...) > 1:
        return None
    at = parts.index(...) if ... in parts else len(parts)
    return (*parts[:at], *[WHOLE] * missing, *parts[at + 1 :])


def _plain(part: slice) -> slice:
    if part.step not in (None, 1):
        return part
    return slice(None if part.start == 0 else part.start, part.stop)


def is_static(index: Index) -> bool:
    """Whether NumPy can apply the index."""
    bounds = [(p.start, p.stop, p.step) if isinstance(p, slice) else (p,) for p in index]
    plain = all(b is None or b is ... or isinstance(b, int) for part in bounds for b in part)
    return plain and all(part[2:] != (0,) for part in bounds)
