"""Ops that only move an example's elements about. Most do to a value's index what NumPy would."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.shape_rules import integers
from opweld.tf.passes.dense.program import (
    MAX_WIDTH,
    Lowering,
    Operand,
    Program,
    UnsupportedError,
    Value,
    need,
    values_only,
)

_ACROSS = "it works across the batch"
_TOO_WIDE = "an example has too many values"


def known(tensor: Tensor) -> list[int]:
    values = integers(tensor)
    if values is None:
        raise UnsupportedError("its axes or sizes are not constant")
    return values


def reshaped_like(p: Program, value: Value, source: Tensor, result: Tensor) -> Value:
    """`value` in the shape of `result`, which must have the same examples as `source`."""
    rank = p.batch_rank
    need((source.dims or ())[:rank] == (result.dims or ())[:rank], _ACROSS)
    inner = [size or 0 for size in (result.shape or ())[rank:]]
    need(math.prod(inner) == value.index.size, _ACROSS)
    return value.reshaped([1] * rank + inner)


def reshape(tensor: Tensor) -> Lowering:
    source = tensor.node.inputs[0]
    return Lowering([source], lambda p, x: reshaped_like(p, x, source, tensor))


def _transpose(tensor: Tensor) -> Lowering:
    source, order = tensor.node.inputs[0], known(tensor.node.inputs[1])

    def apply(p: Program, x: Value) -> Value:
        need(order[: p.batch_rank] == list(range(p.batch_rank)), _ACROSS)
        return x.viewed(lambda index: index.transpose(order))

    return Lowering([source], apply)


def _tile(tensor: Tensor) -> Lowering:
    source, counts = tensor.node.inputs[0], known(tensor.node.inputs[1])

    def apply(p: Program, x: Value) -> Value:
        need(set(counts[: p.batch_rank]) == {1}, _ACROSS)
        need(x.index.size * math.prod(counts) <= MAX_WIDTH, _TOO_WIDE)
        return x.viewed(lambda index: np.tile(index, counts))

    return Lowering([source], apply)


def _indexed(source: Tensor, key: list[Any]) -> Lowering:
    """`source[key]`, where `key` has no ellipsis."""

    def apply(p: Program, x: Value) -> Value:
        whole = (slice(None, None, 1), slice(0, None, 1))
        need(all(part in whole for part in key[: p.batch_rank]), _ACROSS)
        return x.viewed(lambda index: index[tuple(key)])

    return Lowering([source], apply)


def _strided_slice(tensor: Tensor) -> Lowering:
    node = tensor.node
    source = node.inputs[0]
    bounds = zip(*map(known, node.inputs[1:]), strict=True)
    key = [_subscript(node, position, *bound) for position, bound in enumerate(bounds)]
    if ... in key:
        skipped = (source.rank or 0) - sum(part not in (None, ...) for part in key)
        key[key.index(...) : key.index(...) + 1] = [slice(None, None, 1)] * skipped
    return _indexed(source, key)


def _subscript(node: Node, position: int, begin: int, end: int, stride: int) -> Any:
    def has(mask: str) -> bool:
        return bool(node.attr(f"{mask}_mask") >> position & 1)

    if has("ellipsis") or has("new_axis"):
        return ... if has("ellipsis") else None
    if has("shrink_axis"):
        need(not has("begin"), "it takes a masked index")
        return begin
    return slice(None if has("begin") else begin, None if has("end") else end, stride)


def _slice(tensor: Tensor) -> Lowering:
    source, begins, sizes = tensor.node.inputs
    bounds = zip(known(begins), known(sizes), strict=True)
    return _indexed(source, [slice(at, None if n == -1 else at + n, 1) for at, n in bounds])


def _taken(source: Tensor, axis: int, positions: Any) -> Lowering:
    def apply(p: Program, x: Value) -> Value:
        at = p.inner_axis(axis, len(x.shape))
        need(np.all((positions >= 0) & (positions < x.shape[at])), "an index is out of range")
        need(x.index.size // x.shape[at] * np.size(positions) <= MAX_WIDTH, _TOO_WIDE)
        return x.viewed(lambda index: np.take(index, positions, at))

    return Lowering([source], apply)


def _gather(tensor: Tensor) -> Lowering:
    source, indices, axis = tensor.node.inputs
    need(indices.op == "Const" and not tensor.node.attr("batch_dims"), "its indices vary")
    return _taken(source, known(axis)[0], indices.value)


def _unpack(tensor: Tensor) -> Lowering:
    return _taken(tensor.node.inputs[0], tensor.node.attr("axis"), tensor.index)


def _split(tensor: Tensor) -> Lowering:
    node = tensor.node
    axis, source = node.inputs if node.op == "Split" else (node.inputs[2], node.inputs[0])
    at = known(axis)[0]
    sizes = [part.shape[at] if part.shape else None for part in node.outputs[: tensor.index + 1]]
    need(None not in sizes, "its parts have unknown sizes")
    ends = np.cumsum([0, *sizes])
    return _taken(source, at, np.arange(ends[-2], ends[-1]))


def _joined(p: Program, parts: list[Value], axis: int) -> Value:
    axis = p.inner_axis(axis, len(parts[0].shape))
    index = np.concatenate([part.index for part in parts], axis)
    if all(part.step is parts[0].step for part in parts):
        return Value(parts[0].step, index)
    p.same_batch(parts)
    return p.emit("concat", parts, [math.prod(index.shape[:axis])], index.shape)


def _concat(tensor: Tensor) -> Lowering:
    *parts, axis = tensor.node.inputs
    return Lowering(parts, lambda p, *values: _joined(p, values_only(*values), known(axis)[0]))


def _pack(tensor: Tensor) -> Lowering:
    def apply(p: Program, *operands: Operand) -> Value:
        values = values_only(*operands)
        axis = p.inner_axis(tensor.node.attr("axis"), len(values[0].shape) + 1)
        return _joined(
            p, [v.viewed(lambda index: np.expand_dims(index, axis)) for v in values], axis
        )

    return Lowering(tensor.node.inputs, apply)


def band(rows: int, columns: int, node: Node) -> Any:
    """Where a `MatrixBandPart` keeps its input."""
    (below,), (above,) = map(known, node.inputs[1:])
    need(below <= rows and above <= columns, "its band is wider than the matrix")
    offset = np.arange(columns) - np.arange(rows)[:, None]
    return ((below < 0) | (offset >= -below)) & ((above < 0) | (offset <= above))


def _band_part(tensor: Tensor) -> Lowering:
    def apply(p: Program, x: Value) -> Value:
        p.inner_axis(-2, len(x.shape))
        return p.map("select", band(x.shape[-2], x.shape[-1], tensor.node), x, 0.0)

    return Lowering(tensor.node.inputs[:1], apply)


RULES: dict[str, Callable[[Tensor], Lowering]] = {
    **dict.fromkeys(("ExpandDims", "Identity", "Reshape", "Squeeze"), reshape),
    "ConcatV2": _concat,
    "GatherV2": _gather,
    "MatrixBandPart": _band_part,
    "Pack": _pack,
    "Slice": _slice,
    "Split": _split,
    "SplitV": _split,
    "StridedSlice": _strided_slice,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unpack": _unpack,
}
