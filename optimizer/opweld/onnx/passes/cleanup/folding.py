"""Computes ahead of time whatever depends on no request.

A node is folded only when all of its inputs are constants, so nothing is ever reassociated. ONNX
Runtime does the arithmetic, so the result is the one that it would have served.
"""

import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

from opweld.onnx.graph.building import Builder
from opweld.onnx.graph.facts import Fact, numbers
from opweld.onnx.graph.nodes import (
    FIRST_IR_WITH_DEFAULTS,
    array_of,
    constant_tensor,
    has_open_attributes,
    made_by,
    standard_op,
    subgraphs,
)
from opweld.onnx.graph.purity import is_deterministic
from opweld.onnx.graph.rewriting import Editor, Rule, names_an_output, rewrite
from opweld.onnx.io.sessions import open_session, session_options
from opweld.onnx.model import OnnxModel
from opweld.passes import PassContext

# No narrow floats: ONNX Runtime computes a chain of them in float32, and rounds only at its end.
_FOLDED_TYPES = {ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.BOOL} | {
    dtype for dtype in ir.DataType if dtype.is_integer() and dtype.bitwidth >= 8
}
# `DequantizeLinear` tells the runtime to use integer kernels.
_NEVER_FOLDED = {"Identity", "DequantizeLinear"}
_FIRST_OPSET_WITH_INTEGER_CONSTANTS = 9


def run(model: OnnxModel, context: PassContext) -> None:
    allowance = Allowance(context.options["max_bytes"])
    rewrite(model.ir_model, context, functools.partial(FoldConstants, allowance=allowance))


class Allowance:
    """How much one fold may read and write, and how much all of them may add to the model."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._max_read = max_bytes * 16
        self._total_left = max_bytes * 64

    def take(self, read: int, written: int) -> bool:
        if written > min(self._max_bytes, self._total_left) or read > self._max_read:
            return False
        self._total_left -= written
        return True


class FoldConstants(Rule):
    def __init__(self, editor: Editor, allowance: Allowance) -> None:
        super().__init__(editor)
        self._allowance = allowance

    def rewrite(self, node: ir.Node) -> None:
        editor = self.editor
        has_constants = editor.root.opset_imports[""] >= _FIRST_OPSET_WITH_INTEGER_CONSTANTS
        if not (has_constants or editor.takes_initializers()) or has_open_attributes(node):
            return
        if standard_op(node) in _NEVER_FOLDED or names_an_output(node):
            return
        if standard_op(node) == "Constant":
            self._turn_into_initializer(node)
        elif standard_op(node) == "If":
            self._take_branch(node)
        elif arrays := self._from_shapes(node) or self._evaluate(node):
            if editor.claim(node, "constants folded"):
                pairs = zip(arrays, node.outputs, strict=True)
                editor.replace(node, [editor.add_constant(ir.tensor(a), node, v) for a, v in pairs])
        elif standard_op(node) == "Reshape":
            self._fix_target(node)
        elif standard_op(node) == "Where":
            self._fix_expansion(node)

    def _turn_into_initializer(self, node: ir.Node) -> None:
        tensor = constant_tensor(node.outputs[0])
        if (
            tensor is not None
            and tensor.dtype != ir.DataType.STRING
            and self.editor.takes_initializers()
            and self.editor.claim(node, "Constant nodes turned into initializers")
        ):
            self.editor.replace(node, [self.editor.add_constant(tensor, node, node.outputs[0])])

    def _take_branch(self, node: ir.Node) -> None:
        condition = constant_tensor(node.inputs[0])
        if condition is None or condition.size != 1:
            return
        if self.editor.claim(node, "constant conditions resolved"):
            side = "then" if condition.numpy().item() else "else"
            self.editor.inline(node, node.attributes[f"{side}_branch"].as_graph())

    def _from_shapes(self, node: ir.Node) -> list[NDArray[Any]] | None:
        """Such as a `Gather` of a fixed dimension from a partly symbolic `Shape`."""
        if len(node.outputs) != 1:
            return None
        fact = self.editor.shapes[node.outputs[0]]
        if fact.dtype is None or fact.integers is None:
            return None
        return [np.array(fact.integers, fact.dtype.numpy()).reshape([-1] if fact.dims else [])]

    def _evaluate(self, node: ir.Node) -> list[NDArray[Any]] | None:
        editor = self.editor
        tensors = {value: constant_tensor(value) for value in node.inputs if value is not None}
        known = {value: tensor for value, tensor in tensors.items() if tensor is not None}
        if len(known) < len(tensors) or subgraphs(node) or not is_deterministic(node, editor.root):
            return None
        if node.op_identifier() in editor.model.functions:
            return None
        editor.shapes.infer(node, editor.root)
        sizes = [_size(editor.shapes[value]) for value in node.outputs]
        if None in sizes:
            return None
        read = sum(tensor.nbytes for tensor in known.values())
        if not self._allowance.take(read, sum(size or 0 for size in sizes)):
            editor.context.note("Some constants were not folded, as they exceed `max_bytes`.")
            return None
        return _run_alone(node, known, editor)

    def _fix_expansion(self, node: ir.Node) -> None:
        """Where(sizes == -1, 1, sizes), by which PyTorch's `expand` keeps an axis."""
        shapes, (condition, ones, sizes) = self.editor.shapes, node.inputs
        test, wanted = made_by(condition, "Equal"), shapes[sizes].contents
        if not test or test.inputs[0] is not sizes or not wanted:
            return
        given = shapes[test.inputs[1]].contents, shapes[ones].contents
        if given == ((-1,) * len(wanted), (1,) * len(wanted)) and self.editor.claim(
            node, "constants folded"
        ):
            b = Builder(self.editor, node)
            parts = [
                [1 if size == -1 else size]
                if isinstance(size, int)
                else b.Slice(sizes, [n], [n + 1])
                for n, size in enumerate(wanted)
            ]
            self.editor.replace(node, [b.concat(parts) if -1 in wanted else b.value(sizes)])

    def _fix_target(self, node: ir.Node) -> None:
        """Reshape(x, [Shape(x)[0], 12, 32]) = Reshape(x, [0, 12, 32]), as 0 keeps a dimension."""
        if len(node.inputs) < 2 or (target := node.inputs[1]) is None:
            return
        source, wanted = (
            self.editor.shapes.dims(node.inputs[0]),
            self.editor.shapes[target].contents,
        )
        if source is None or wanted is None or constant_tensor(target) is not None:
            return
        kept = (
            0 if not isinstance(dim, int) and source[axis : axis + 1] == (dim,) else dim
            for axis, dim in enumerate(wanted)
        )
        if (fixed := numbers(tuple(kept))) is None or node.attributes.get_int("allowzero"):
            return
        if self.editor.claim(node, "Reshape targets made constant"):
            tensor = ir.tensor(np.array(fixed, np.int64))
            node.replace_input_with(1, self.editor.add_constant(tensor, node, target))


def _size(fact: Fact) -> int | None:
    """The bytes that a result will take, if that is known and it can be folded."""
    dims = numbers(fact.dims)
    if dims is None or fact.dtype is None or fact.dtype not in _FOLDED_TYPES:
        return None
    return math.prod(dims) * fact.dtype.bitwidth // 8


def _run_alone(
    node: ir.Node, tensors: dict[ir.Value, ir.TensorProtocol], editor: Editor
) -> list[NDArray[Any]] | None:
    inputs = {
        value: ir.Value(name=value.name, const_value=_in_memory(tensor))
        for value, tensor in tensors.items()
    }
    operands = [None if value is None else inputs[value] for value in node.inputs]
    outputs = [ir.Value(name=value.name) for value in node.outputs]
    graph = ir.Graph(
        [],
        outputs,
        nodes=[ir.Node(node.domain, node.op_type, operands, node.attributes, outputs=outputs)],
        initializers=list(inputs.values()),
        opset_imports=editor.root.opset_imports,
        name="constant",
    )
    model = ir.Model(graph, ir_version=max(editor.model.ir_version, FIRST_IR_WITH_DEFAULTS))
    options = session_options(threads=1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return list(open_session(ir.to_proto(model).SerializeToString(), options).run(None, {}))
    except Exception:  # The node then fails where and when it did before.
        return None


def _in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if isinstance(tensor, ir.ExternalTensor):
        return ir.Tensor(array_of(tensor), tensor.dtype)
    return tensor
