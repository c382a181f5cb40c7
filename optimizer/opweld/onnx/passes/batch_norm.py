"""Folds an inference `BatchNormalization` into the product before it, or else the one after it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opweld.onnx.graph.building import Builder
from opweld.onnx.graph.nodes import array_of, constant_tensor, made_by, operand
from opweld.onnx.graph.rewriting import MissError, Rule, need, rewrite
from opweld.onnx.model import OnnxModel
from opweld.passes import PassContext

Array = NDArray[Any]
_FOLDED = "batch normalizations folded"


def run(model: OnnxModel, context: PassContext) -> None:
    rewrite(model.ir_model, context, FoldBatchNorm, only_with=["BatchNormalization"])


def _floats(value: ir.Value | None) -> Array | None:
    tensor = constant_tensor(value)
    return None if tensor is None or tensor.dtype != ir.DataType.FLOAT else array_of(tensor)


def scale_and_shift(norm: ir.Node) -> tuple[Array, Array]:
    """The normalization as `x * scale + shift`, worked out as ONNX Runtime does."""
    is_training = norm.attributes.get_int("training_mode") or len(norm.outputs) > 1
    need(
        not is_training and norm.attributes.get_int("spatial", 1), "it uses the batch's statistics"
    )
    arrays = [array for value in norm.inputs[1:] if (array := _floats(value)) is not None]
    need(len(arrays) == 4, "its statistics are not float32 constants")
    gamma, beta, mean, variance = arrays
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + np.float32(norm.attributes.get_float("epsilon", 1e-5)))
        return scale, beta - mean * scale


@dataclass(frozen=True)
class Layer:
    """`x @ weights + bias`, in float64."""

    x: ir.Value | None
    weights: Array
    bias: Array


def layer_of(node: ir.Node | None) -> Layer | None:
    if node is None or (weights := _floats(operand(node, 1))) is None or weights.ndim != 2:
        return None
    bias = np.zeros(1) if operand(node, 2) is None else _floats(node.inputs[2])
    if bias is None or bias.size != (bias.shape or (1,))[-1] or node.attributes.get_int("transA"):
        return None
    alpha, beta = (np.float64(node.attributes.get_float(name, 1.0)) for name in ("alpha", "beta"))
    weights = weights.T if node.attributes.get_int("transB") else weights
    return Layer(node.inputs[0], weights * alpha, bias.ravel() * beta)


class FoldBatchNorm(Rule):
    def rewrite(self, node: ir.Node) -> None:
        if norm := made_by(node.outputs[0], "BatchNormalization"):
            self._into_previous(norm)
        elif made_by(node.outputs[0], "Gemm", "MatMul"):
            self._into_next(node)

    def _private(self, value: ir.Value | None, *ops: str) -> ir.Node | None:
        return made_by(value, *ops) if len(self.editor.readers(value)) == 1 else None

    def _channels_last(self, transpose: ir.Node | None, value: ir.Value | None, back: bool) -> bool:
        """Whether axis 1 of a normalization is the last axis of the product's side."""
        rank = len(self.editor.shapes.dims(value) or ())
        if transpose is None:
            return rank == 2
        order = transpose.attributes.get_ints("perm") or ()
        return len(order) > 1 and (order[1] == len(order) - 1 if back else order[-1] == 1)

    def _into_previous(self, norm: ir.Node) -> None:
        transpose = self._private(norm.inputs[0], "Transpose")
        result = (transpose or norm).inputs[0]
        added = np.zeros(1)
        if add := self._private(result, "Add"):
            side = _floats(add.inputs[0]) is None
            bias, result = _floats(add.inputs[side]), add.inputs[not side]
            if bias is None or bias.ndim > 1:
                return
            added = bias
        layer = layer_of(self._private(result, "Gemm", "MatMul"))
        if layer and self._channels_last(transpose, norm.outputs[0], back=True):
            scale, shift = scale_and_shift(norm)
            folded = Layer(layer.x, layer.weights * scale, (layer.bias + added) * scale + shift)
            if value := self._emit(norm, norm, folded):
                b = Builder(self.editor, norm)
                self.editor.replace(norm, [b.like(transpose, value) if transpose else value])

    def _into_next(self, product: ir.Node) -> None:
        transpose = self._private(product.inputs[0], "Transpose")
        norm = self._private((transpose or product).inputs[0], "BatchNormalization")
        layer = layer_of(product)
        if norm and layer and self._channels_last(transpose, norm.outputs[0], back=False):
            scale, shift = scale_and_shift(norm)
            x = norm.inputs[0]
            x = Builder(self.editor, product).like(transpose, x) if transpose else x
            folded = Layer(x, scale[:, None] * layer.weights, shift @ layer.weights + layer.bias)
            if value := self._emit(norm, product, folded):
                self.editor.replace(product, [value])

    def _emit(self, norm: ir.Node, anchor: ir.Node, layer: Layer) -> ir.Value | None:
        with np.errstate(all="ignore"):
            weights, bias = layer.weights.astype(np.float32), layer.bias.astype(np.float32)
        if not (np.isfinite(weights).all() and np.isfinite(bias).all()):
            raise MissError("the folded weights would not be finite")
        if not self.editor.claim(norm, _FOLDED):
            return None
        b = Builder(self.editor, anchor)
        if len(self.editor.shapes.dims(layer.x) or ()) == 2:
            return b.Gemm(layer.x, weights, bias)
        return b.Add(b.MatMul(layer.x, weights), bias)
