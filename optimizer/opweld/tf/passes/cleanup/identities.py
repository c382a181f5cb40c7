"""Removes ops that hand back an operand unchanged. Each rule gives that operand, or None."""

from collections.abc import Callable

import tensorflow as tf

from opweld.passes import PassContext
from opweld.plans.sizes import Dim
from opweld.tf.graph.effects import is_pure
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.patterns import commutes, filled_like, match, uniform_value
from opweld.tf.graph.shape_rules import broadcast, integers
from opweld.tf.graph.slices import index_of
from opweld.tf.model import Model
from opweld.tf.passes.cleanup.controls import simplify_controls

# x + 0, x - 0, x * 1, x / 1, x and true, x or false
_NEUTRAL = {
    **dict.fromkeys(["Add", "AddV2", "Sub", "LogicalOr"], 0),
    **dict.fromkeys(["Mul", "Div", "RealDiv", "LogicalAnd"], 1),
}


def run(model: Model, context: PassContext) -> None:
    for graph in model.graphs():
        simplify_controls(graph)
        context.rewrote("identities removed", remove_identities(graph))


def remove_identities(graph: Graph) -> int:
    removed = 0
    for node in graph.ordered():
        rule = _RULES.get(node.op)
        if rule is None or not is_pure(node) or _anchors_control_flow(node):
            continue
        replacements = [(tensor, rule(tensor)) for tensor in node.outputs if tensor.users]
        for tensor, operand in replacements:
            if operand is not None:
                graph.replace(tensor, operand)
        removed += any(operand is not None for _, operand in replacements)
    graph.prune()
    return removed


def _anchors_control_flow(node: Node) -> bool:
    """An `Identity` that carries control edges, or names one side of a `Switch` for them."""
    return node.op == "Identity" and (bool(node.controls) or node.inputs[0].op == "Switch")


def _passed_through(result: Tensor) -> Tensor | None:
    return result.node.inputs[result.index]


def _neutral_operand(result: Tensor) -> Tensor | None:
    node = result.node
    if result.dtype == tf.string:
        return None
    for kept, other in [node.inputs, node.inputs[::-1]][: 1 + commutes(node)]:
        if uniform_value(other) != _NEUTRAL[node.op]:
            continue
        if other.rank == 0 or _same(broadcast(kept.dims, other.dims), kept):
            return kept
        if match(filled_like(kept, _NEUTRAL[node.op]), other):
            return kept
    return None


def _same(dims: object, tensor: Tensor) -> bool:
    return tensor.dims is not None and dims in (tensor.dims, list(tensor.dims))


def _same_shape(result: Tensor) -> Tensor | None:
    """An op that only rearranges, and ends with the shape it began with."""
    source = result.node.inputs[0]
    if _same(result.dims, source):
        return source
    if result.op in ("Reshape", "BroadcastTo"):
        shape = result.node.inputs[1]
        if shape.op == "Shape" and shape.node.inputs[0] == source:
            return source
    return _undone_expansion(result) if result.op in ("Reshape", "Squeeze") else None


def _undone_expansion(result: Tensor) -> Tensor | None:
    inner = result.node.inputs[0].node
    return (
        inner.inputs[0]
        if inner.op == "ExpandDims" and _same(result.dims, inner.inputs[0])
        else None
    )


def _unmoved_transpose(result: Tensor) -> Tensor | None:
    source, order = result.node.inputs[0], integers(result.node.inputs[1])
    unmoved = order is not None and order == list(range(len(order)))
    return source if unmoved and source.rank in (None, len(order or ())) else None


def _whole_slice(result: Tensor) -> Tensor | None:
    source, begin, size = result.node.inputs
    starts = integers(begin)
    if starts is None or any(starts):
        return None
    return source if _same(result.dims, source) or integers(size) == [-1] * len(starts) else None


def _whole_strided_slice(result: Tensor) -> Tensor | None:
    source = result.node.inputs[0]
    if source.dims is None or (index := index_of(result.node, len(source.dims))) is None:
        return None
    if not all(isinstance(part, slice) and part.step is None for part in index):
        return None
    pairs = zip(index, source.dims, strict=True)
    whole = all(p.start is None and (p.stop is None or _reaches(p.stop, dim)) for p, dim in pairs)
    return source if whole or _same(result.dims, source) else None


def _reaches(end: Dim | None, size: Dim) -> bool:
    return end == size or (
        isinstance(end, int) and end >= (size if isinstance(size, int) else 2**31 - 1)
    )


def _lossless_cast(result: Tensor) -> Tensor | None:
    """A cast to the same type, or back from a wider one."""
    source = result.node.inputs[0]
    if source.dtype == result.dtype:
        return source
    widened = (result.dtype, source.dtype) in ((tf.int32, tf.int64), (tf.float32, tf.float64))
    if widened and source.op == "Cast" and source.node.inputs[0].dtype == result.dtype:
        return source.node.inputs[0]
    return None


def _only_operand(result: Tensor) -> Tensor | None:
    return result.node.inputs[0] if result.node.attr("N") == 1 else None


_RULES: dict[str, Callable[[Tensor], Tensor | None]] = {
    **dict.fromkeys(
        ["Identity", "IdentityN", "PreventGradient", "Snapshot", "StopGradient"], _passed_through
    ),
    **dict.fromkeys(_NEUTRAL, _neutral_operand),
    **dict.fromkeys(["BroadcastTo", "Reshape", "Squeeze", "Tile"], _same_shape),
    "AddN": _only_operand,
    "Cast": _lossless_cast,
    "Slice": _whole_slice,
    "StridedSlice": _whole_strided_slice,
    "Transpose": _unmoved_transpose,
}
