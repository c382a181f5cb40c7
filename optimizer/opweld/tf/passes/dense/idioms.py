"""Layers that flatten the batch away, work on that, and reshape back. Seen whole, each of them
still treats every example alone."""

from typing import Any

import numpy as np
import tensorflow as tf

from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.patterns import ANY, Var, match, maybe, op, uniform
from opweld.tf.graph.weights import Weight, weight_of
from opweld.tf.passes.dense.arithmetic import mean_over
from opweld.tf.passes.dense.layout import band, reshaped_like
from opweld.tf.passes.dense.products import matmul
from opweld.tf.passes.dense.program import Lowering, Program, UnsupportedError, Value, need


def _tensordot(tensor: Tensor) -> Lowering | None:
    """`tf.tensordot(x, weights, 1)`, which is Keras 2's `Dense` on more than two axes."""
    x, weights = Var(), Var("a weight", weight_of)
    flat = op.Reshape(x, Var())
    product = op.MatMul(flat, weights, transpose_b=ANY)
    if not (found := match(op.Reshape(product, Var()), tensor)) or len(found[product].users) > 1:
        return None
    transposed = found[product].node.attr("transpose_b")

    def apply(p: Program, value: Value, matrix: Weight) -> Value:
        depth = matrix.shape[transposed]
        need((found[flat].shape or ())[1:] == (depth,), "its weights do not fit its input")
        return reshaped_like(p, matmul(p, value, matrix, depth, transposed), found[x], tensor)

    return Lowering([found[x], found[weights]], apply)


def _layer_norm(tensor: Tensor) -> Lowering | None:
    """Keras 2's `LayerNormalization`: a training batch norm of `[1, rows, width, 1]`."""
    x = Var()
    flat = op.Reshape(x, Var())
    ones, zeros = (maybe(lambda c: op.Fill(Var(), c), uniform(number)) for number in (1, 0))
    norm = op["FusedBatchNorm", "FusedBatchNormV3"](
        flat, ones, zeros, ..., is_training=True, data_format=b"NCHW", epsilon=ANY
    )
    if not (found := match(op.Reshape(norm, Var()), tensor)):
        return None

    def apply(p: Program, value: Value) -> Value:
        outer, _, width, inner = found[flat].shape or ()
        need(outer == inner == 1 and width and value.index.size % width == 0, "it mixes examples")
        rows = value.reshaped([1] * p.batch_rank + [-1, width or 1])
        centred = p.map("subtract", rows, mean_over(p, rows, [-1]))
        variance = mean_over(p, p.map("square", centred), [-1])
        deviation = p.map("sqrt", p.map("add", variance, found[norm].node.attr("epsilon")))
        scaled = p.map("multiply", centred, p.map("divide", 1.0, deviation))
        return reshaped_like(p, scaled, found[x], tensor)

    return Lowering([found[x]], apply)


def _boolean_mask(tensor: Tensor) -> Lowering | None:
    """`tf.boolean_mask` with one mask for all examples, as in the pairwise dot interaction."""
    x, mask = Var(), Var()
    positions = op.Squeeze(op.Where(op.Reshape(mask, [-1])), squeeze_dims=[1])
    flat = op.Reshape(x, Var())
    if not (found := match(op.Reshape(op.GatherV2(flat, positions, 0), Var()), tensor)):
        return None

    def apply(p: Program, value: Value) -> Value:
        need(found[flat].rank == 1, "it masks whole rows")
        chosen = _fixed_mask(found[mask], found[x], value.shape[p.batch_rank :])
        kept = value.viewed(lambda index: index.ravel()[np.flatnonzero(chosen)])
        return reshaped_like(p, kept, found[x], tensor)

    return Lowering([found[x]], apply)


def _fixed_mask(mask: Tensor, like: Tensor, shape: tuple[int, ...]) -> Any:
    """One example of a tensor that depends on nothing but the shape of `like`."""
    node = mask.node

    def operand(position: int) -> Any:
        return _fixed_mask(node.inputs[position], like, shape)

    if mask.op in ("OnesLike", "Fill") and mask.dims == like.dims:
        value = 1 if mask.op == "OnesLike" else node.inputs[1].value
        need(value is not None, "its mask depends on the request")
        return np.full(shape, value, mask.dtype.as_numpy_dtype)
    if mask.op == "MatrixBandPart" and len(shape) > 1:
        kept = operand(0)
        return np.where(band(shape[-2], shape[-1], node), kept, np.zeros_like(kept))
    if mask.op == "Sub":
        return operand(0) - operand(1)
    if mask.op == "Cast" and mask.dtype == tf.bool:
        return operand(0) != 0
    raise UnsupportedError("its mask depends on the request")


def idiom_ending_in(reshape: Tensor) -> Lowering | None:
    return _tensordot(reshape) or _layer_norm(reshape) or _boolean_mask(reshape)
