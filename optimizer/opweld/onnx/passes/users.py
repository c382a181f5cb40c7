"""Where one user is scored against many candidates, computes the user's side once.

    f(expand(user))                   = expand(f(user))
    concat(expand(user), items) @ w   = user @ w[:k] + items @ w[k:]

The first moves the expansion down, past all that treats each row alone, until it meets a candidate.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opweld.onnx.graph.building import Builder
from opweld.onnx.graph.facts import ELEMENTWISE, axes_of, numbers
from opweld.onnx.graph.nodes import constant_tensor, made_by
from opweld.onnx.graph.rewriting import Rule, rewrite
from opweld.onnx.graph.views import RESHAPES
from opweld.onnx.model import OnnxModel
from opweld.onnx.passes.batch_norm import layer_of
from opweld.passes import PassContext
from opweld.plans.sizes import Dim, Dims

_FIRST_OPSET = 13
# Each has the axis that it works along, with its default.
_ALONG_AN_AXIS = {"Concat": 0, "Softmax": -1, "LogSoftmax": -1, "LayerNormalization": -1}
_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax")


def run(model: OnnxModel, context: PassContext) -> None:
    # Moving an expansion gains nothing unless it passes a product.
    trial = PassContext(context.target, allows=context.allows)
    rewrite(model.copy().ir_model, trial, ComputeOnce, only_with=["Expand", "Tile"])
    if set(trial.rewrites) - {"ops on the user's side run once"}:
        rewrite(model.ir_model, context, ComputeOnce)


@dataclass(frozen=True)
class _Spread:
    """`source` has one row, or one for each candidate already. `count` is a vector of one size."""

    source: ir.Value
    count: ir.Value
    size: Dim


class ComputeOnce(Rule):
    def enter(self, graph: ir.Graph) -> None:
        self._spreads: dict[ir.Value | None, _Spread] = {}

    def rewrite(self, node: ir.Node) -> None:
        if self.editor.opset < _FIRST_OPSET or not made_by(node.outputs[0], node.op_type):
            return
        if node.op_type in ("Expand", "Tile"):
            self._record(node)
        elif any(value in self._spreads for value in node.inputs):
            self._move_past(node)
        elif node.op_type in ("Gemm", "MatMul"):
            self._split(node)

    def _dims(self, value: ir.Value | None) -> Dims:
        return self.editor.shapes.dims(value) or ()

    def _record(self, node: ir.Node) -> None:
        source, sizes = node.inputs
        before, after = self._dims(source), self._dims(node.outputs[0])
        wanted = self.editor.shapes[sizes].contents or ()
        if not source or constant_tensor(source) is not None or not before or not after:
            return
        repeats_rows = len(wanted) == len(before) and before[1:] == after[1:] and wanted[0] != 1
        if repeats_rows and before[0] != after[0] and (node.op_type == "Expand" or before[0] == 1):
            count = Builder(self.editor, node).Slice(sizes, [0], [1])
            self._spreads[node.outputs[0]] = _Spread(source, count, wanted[0])

    def _move_past(self, node: ir.Node) -> None:
        spreads = [self._spreads[value] for value in node.inputs if value in self._spreads]
        result, rank = node.outputs[0], len(self._dims(node.outputs[0]))
        others = [value for value in node.inputs if value and value not in self._spreads]
        rows = {self._dims(spread.source)[0] for spread in spreads}
        alike = len({spread.size for spread in spreads}) == 1 and (
            len(rows) == 1 or node.op_type != "Concat"
        )
        if not alike or len(node.outputs) > 1 or not rank or not self._is_row_wise(node, others):
            return
        what = "products" if node.op_type in ("Gemm", "MatMul") else "ops"
        if not self.editor.claim(node, f"{what} on the user's side run once"):
            return
        b, sources = Builder(self.editor, node), {v: s.source for v, s in self._spreads.items()}
        operands = [sources.get(value, value) for value in node.inputs]
        if node.op_type == "Reshape":
            once = b.Reshape(operands[0], [0, *self._dims(result)[1:]])
        else:
            once = b.like(node, *operands)
        expanded = b.Expand(once, b.concat([spreads[0].count, *[[1]] * (rank - 1)]))
        self._spreads[expanded] = _Spread(once, spreads[0].count, spreads[0].size)
        self.editor.replace(node, [expanded])

    def _is_row_wise(self, node: ir.Node, others: list[ir.Value]) -> bool:
        """Whether each row of the result depends on that row of the spread operands alone."""
        op, dims, first = node.op_type, self._dims(node.outputs[0]), node.inputs[0]
        rank, leads = len(self._dims(first)), first in self._spreads
        if op in RESHAPES:
            return leads and dims[0] == self._dims(first)[0] and numbers(dims[1:]) is not None
        if any(constant_tensor(value) is None for value in others):
            return False
        only_first = leads and len(others) == len([value for value in node.inputs[1:] if value])
        if op in ELEMENTWISE:
            same_rank = all(
                len(self._dims(v)) == len(dims) for v in node.inputs if v in self._spreads
            )
            return same_rank and all(
                ((1,) * len(dims) + self._dims(v))[-len(dims)] == 1 for v in others
            )
        if op == "Gather":
            axis = (node.attributes.get_int("axis") or 0) % max(rank, 1)
            return only_first and axis > 0 if leads else axis == 0
        if op in ("Gemm", "MatMul"):
            return only_first and rank > 1 and layer_of(node) is not None
        if op in _ALONG_AN_AXIS:
            axis = node.attributes.get_int("axis", _ALONG_AN_AXIS[op]) or 0
            return (not others if op == "Concat" else only_first) and axis % len(dims) > 0
        if op in _REDUCTIONS:
            axes = axes_of(node, self.editor.shapes.of_inputs(node)) or (0,)
            return leads and all(axis % rank for axis in axes)
        return op == "BatchNormalization" and only_first

    def _split(self, node: ir.Node) -> None:
        """`Gemm` takes an addend of one row, or of as many as the product has, and no other."""
        concat, layer = made_by(node.inputs[0], "Concat"), layer_of(node)
        if not concat or not layer or len(self._dims(node.inputs[0])) != 2:
            return
        widths = numbers(tuple(size for part in concat.inputs for size in self._dims(part)[1:]))
        own = [part for part in concat.inputs if part not in self._spreads]
        spreads = [self._spreads[part] for part in concat.inputs if part in self._spreads]
        if (
            not widths
            or len(widths) != len(concat.inputs)
            or concat.attributes.get_int("axis") not in (1, -1)
        ):
            return
        sizes = {spread.size for spread in spreads}
        if len(sizes) != 1 or not any(self._dims(part)[0] in sizes for part in own):
            return
        if not self.editor.claim(node, "products split between the user and the candidates"):
            return
        b = Builder(self.editor, node)
        blocks = dict(enumerate(np.split(layer.weights.astype(np.float32), np.cumsum(widths)[:-1])))
        total = b.value(layer.bias.astype(np.float32))
        sides: dict[Dim | None, list[int]] = {}
        for n, part in enumerate(concat.inputs):
            if spread := self._spreads.get(part):
                sides.setdefault(self._dims(spread.source)[0], []).append(n)
        for n, members in enumerate(sides.values()):
            x = b.concat([self._spreads[concat.inputs[m]].source for m in members], axis=1)
            weights = np.concatenate([blocks.pop(m) for m in members])
            total = b.Add(total, b.MatMul(x, weights)) if n else b.Gemm(x, weights, total)
        product = b.Gemm(b.concat(own, axis=1), np.concatenate(list(blocks.values())), total)
        self.editor.replace(node, [product])
