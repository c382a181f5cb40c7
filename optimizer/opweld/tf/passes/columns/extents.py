"""Proves sizes equal where they come from a sparse tensor's `dense_shape`."""

import math
from collections.abc import Sequence

from opweld.plans.sizes import Dim, new_size, product, quotient
from opweld.tf.graph.nodes import Tensor, skip_identities
from opweld.tf.graph.shape_rules import PartialDims, derive_items


class Extents:
    """Like `Tensor.items`, but an element that is not known gets a symbol of its own."""

    def __init__(self) -> None:
        self._known: dict[Tensor, tuple[Dim, ...]] = {}

    def of(self, tensor: Tensor) -> tuple[Dim, ...] | None:
        tensor = skip_identities(tensor)
        if tensor not in self._known:
            if (items := tensor.items) is None:
                return None
            derived = self._derive(tensor) if None in items else None
            best = derived if derived is not None and len(derived) == len(items) else items
            self._known[tensor] = tuple(new_size() if item is None else item for item in best)
        return self._known[tensor]

    def _derive(self, tensor: Tensor) -> PartialDims | None:
        if tensor.op == "SparseReshape":
            return resolved(*map(self.of, tensor.node.inputs[1:]))
        return derive_items(tensor, self.of)


def resolved(old: Sequence[Dim] | None, new: Sequence[Dim] | None) -> tuple[Dim, ...] | None:
    """The shape `new` with its -1 worked out, if it is sure to hold as many elements as `old`."""
    if old is None or new is None or any(isinstance(dim, int) and dim < 0 for dim in old):
        return None
    given = [dim for dim in new if not isinstance(dim, int) or dim >= 0]
    if len(given) == len(new):
        return tuple(new) if product(new) == product(old) else None
    rest = quotient(product(old), product(given))
    if rest is None or len(given) + 1 != len(new) or -1 not in new:
        return None
    return tuple(rest if dim == -1 else dim for dim in new)


def static_size(dims: Sequence[Dim | None]) -> int | None:
    sizes = [dim for dim in dims if isinstance(dim, int)]
    return math.prod(sizes) if len(sizes) == len(dims) else None
