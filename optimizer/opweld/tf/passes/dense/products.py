"""Matrix products in every spelling, read as an einsum: with a weight, or of two values."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.weights import Weight, weight_of
from opweld.tf.passes.dense.program import Lowering, Program, Value, need, values_only

# A letter names an axis. A number names a broadcasting axis, counted from the last of them.
Labels = Sequence[str | int]

_ACROSS = "it multiplies across the batch"


def _broadcasting(count: int) -> list[str | int]:
    return list(range(count, 0, -1))


def _rank(tensor: Tensor) -> int:
    weight = weight_of(tensor)
    rank = len(weight.shape) if weight else tensor.rank
    need(rank is not None, "an operand's rank is unknown")
    return rank or 0


def _matmul(tensor: Tensor) -> Lowering:
    node = tensor.node
    flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    left, right = (
        [
            *_broadcasting(0 if node.op == "MatMul" else _rank(operand) - 2),
            *(reversed(axes) if node.attr(flag) else axes),
        ]
        for operand, flag, axes in zip(node.inputs, flags, ("mk", "kn"), strict=True)
    )
    result = [*_broadcasting(max(len(left), len(right)) - 2), "m", "n"]
    weight, first_shape = weight_of(node.inputs[1]), None
    if node.op == "MatMul" and weight and len(weight.shape) == 2 and left == ["m", "k"]:
        first_shape = (None, weight.shape[right.index("k")])
    return _contraction(tensor, left, right, result, first_shape)


def _einsum(tensor: Tensor) -> Lowering:
    node = tensor.node
    need(len(node.inputs) == 2, "it has one operand")
    terms = node.attr("equation").decode().replace("->", ",").split(",")
    labels: list[Labels] = []
    for term, operand in zip(terms, [*node.inputs, tensor], strict=True):
        before, _, after = term.partition("...")
        labels.append([*before, *_broadcasting(_rank(operand) - len(before + after)), *after])
    return _contraction(tensor, labels[0], labels[1], labels[2])


def _contraction(
    tensor: Tensor,
    left: Labels,
    right: Labels,
    result: Labels,
    first_shape: tuple[int | None, ...] | None = None,
) -> Lowering:
    need(tensor.dtype == tf.float32, "it is not float32")
    need(all(len(set(axes)) == len(axes) for axes in (left, right, result)), "it takes a diagonal")
    need(set(left) ^ set(right) <= set(result), "it sums over an axis of one operand")

    def apply(p: Program, x: Value | Weight, y: Value | Weight) -> Value:
        if isinstance(x, Value) and isinstance(y, Weight):
            return _times_weight(p, x, left, y, right, result)
        if isinstance(x, Weight) and isinstance(y, Value):
            return _times_weight(p, y, right, x, left, result)
        first, second = values_only(x, y)
        if tensor.op == "BatchMatMul" or isinstance(result[0], str):
            p.same_batch([first, second])
        return _times_value(p, first, left, second, right, result)

    return Lowering(tensor.node.inputs, apply, first_shape)


def _arranged(value: Value, have: Labels, want: Labels) -> Value:
    return value.viewed(lambda index: index.transpose([have.index(label) for label in want]))


def matmul(
    p: Program, x: Value, matrix: Any, depth: int, transposed: bool, groups: int = 1
) -> Value:
    """Multiplies each `depth` consecutive values of `x` by the matrix. The result is flat."""
    weights = p.constant(matrix, groups)
    need(weights.width and x.index.size % depth == 0, "its weights do not fit its input")
    columns = weights.width // depth
    shape = [x.index.size // depth * columns]
    return p.emit("matmul", [x, weights], [depth, columns, transposed], shape)


def _times_weight(
    p: Program, x: Value, x_axes: Labels, weight: Weight, all_axes: Labels, result: Labels
) -> Value:
    batch = list(result[: p.batch_rank])
    need(list(x_axes[: p.batch_rank]) == batch, _ACROSS)
    sizes = {
        label: size
        for label, size in zip(all_axes, weight.shape, strict=True)
        if size != 1 or isinstance(label, str) or label not in x_axes
    }
    groups = sizes.pop(batch[0]) if next(iter(sizes), None) == batch[0] else 1
    need(not set(sizes) & set(x_axes) & set(result), "its weights differ along an axis")
    summed = [label for label in x_axes if label not in result]
    columns = [label for label in sizes if label not in summed]
    rows = [label for label in x_axes if label not in summed]
    need(all(sizes[k] == x.shape[x_axes.index(k)] for k in summed), "its weights do not fit")

    matrix: Any = weight
    transposed = list(sizes) == columns + summed != summed + columns
    if not transposed and list(sizes) != summed + columns:
        order = [1 + list(sizes).index(label) for label in summed + columns]
        matrix = weight.load().reshape(groups, *sizes.values()).transpose(0, *order)
    x = _arranged(x, x_axes, rows + summed)
    product = matmul(p, x, matrix, math.prod(sizes[k] for k in summed), transposed, groups)
    shape = [*x.shape[: len(rows)], *(sizes[label] for label in columns)]
    return _arranged(product.reshaped(shape), rows + columns, result)


def _times_value(
    p: Program, x: Value, x_axes: Labels, y: Value, y_axes: Labels, result: Labels
) -> Value:
    rank = p.batch_rank
    need(list(x_axes[:rank]) == list(y_axes[:rank]) == list(result[:rank]), _ACROSS)
    if result[-1] not in y_axes:
        x, x_axes, y, y_axes = y, y_axes, x, x_axes
    sizes = dict(zip(y_axes, y.shape, strict=True))
    sizes |= {k: max(n, sizes.get(k, 1)) for k, n in zip(x_axes, x.shape, strict=True)}
    shared = [label for label in result if label in x_axes and label in y_axes]
    rows = [label for label in result if label not in y_axes]
    columns = [label for label in result if label not in x_axes]
    summed = [label for label in x_axes if label not in result]

    def operand(value: Value, have: Labels, want: Labels) -> Value:
        shape = [sizes[label] for label in want]
        return _arranged(value, have, want).viewed(lambda index: np.broadcast_to(index, shape))

    transposed = y_axes[-1] in summed
    operands = [
        operand(x, x_axes, shared + rows + summed),
        operand(y, y_axes, shared + (columns + summed if transposed else summed + columns)),
    ]
    extents = [math.prod(sizes[label] for label in axes) for axes in (rows, summed, columns)]
    order = shared + rows + columns
    product = p.emit("product", operands, [*extents, transposed], [sizes[k] for k in order])
    return _arranged(product, order, result)


RULES: dict[str, Callable[[Tensor], Lowering]] = {
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _matmul),
    "Einsum": _einsum,
}
