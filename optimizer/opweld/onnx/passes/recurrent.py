"""Hands `GRU` and `LSTM` nodes to `OpweldRecurrent`, with the transposes around them.

Unlike the runtime's own kernels, it spends nothing on the steps past a row's length.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opweld.onnx.graph.building import Builder
from opweld.onnx.graph.fused import add_plan
from opweld.onnx.graph.nodes import array_of, constant_tensor, made_by, operand
from opweld.onnx.graph.rewriting import Rule, need
from opweld.onnx.model import OnnxModel
from opweld.onnx.passes.kernels import fuse
from opweld.passes import PassContext
from opweld.plans.recurrent import Cell, Direction, Lengths, Operand, Order, Recurrence
from opweld.plans.sizes import new_size

_ACTIVATIONS = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# ONNX orders an LSTM's gates as i, o, f, g, and plans as i, f, o, g.
_LSTM_GATES = [0, 2, 1, 3]


def run(model: OnnxModel, context: PassContext) -> None:
    fuse(model, context, FuseLayers, only_with=_ACTIVATIONS)


def _weights(node: ir.Node, position: int, direction: int) -> NDArray[Any] | None:
    if (value := operand(node, position)) is None:
        return None
    tensor = constant_tensor(value)
    need(
        tensor is not None and tensor.dtype == ir.DataType.FLOAT,
        "its weights are no float32 constants",
    )
    assert tensor is not None
    return np.asarray(array_of(tensor)[direction])


def _cell(node: ir.Node, direction: int) -> Cell:
    w, r, given = (_weights(node, position, direction) for position in (1, 2, 3))
    assert w is not None and r is not None
    units = r.shape[1]
    first, second = np.zeros((2, len(r)), np.float32) if given is None else given.reshape(2, -1)
    if node.op_type == "GRU":
        bias, reset_bias = first + second, None
        if node.attributes.get_int("linear_before_reset"):
            bias[-units:], reset_bias = first[-units:], second[-units:]
        parameters = {"state_weights": r.T, "reset_bias": reset_bias, "takes_candidate": False}
        return Cell("gru", (units,), w.T, bias, parameters)

    def reordered(array: NDArray[Any]) -> NDArray[Any]:
        return array.reshape(4, units, -1)[_LSTM_GATES].reshape(array.shape).T

    peepholes = _weights(node, 7, direction)
    parameters = {
        "state_weights": reordered(r),
        "peepholes": None if peepholes is None else peepholes.reshape(3, units)[_LSTM_GATES[:3]],
        **dict.fromkeys(("projection", "cell_clip", "output_clip")),
    }
    return Cell("lstm", (units, units), reordered(w), reordered(first + second), parameters)


def _swaps(node: ir.Node | None, *order: int) -> bool:
    return bool(
        node
        and node.op_type == "Transpose"
        and tuple(node.attributes.get_ints("perm") or ()) == order
    )


class FuseLayers(Rule):
    def rewrite(self, node: ir.Node) -> None:
        if node.op_type not in _ACTIVATIONS or not any(
            made_by(v, node.op_type) for v in node.outputs
        ):
            return
        editor, settings = self.editor, node.attributes
        backward = _BACKWARD[settings.get_string("direction") or "forward"]
        usual = _ACTIVATIONS[node.op_type] * len(backward)
        named = [name.lower() for name in settings.get_strings("activations") or usual]
        need(named == usual and "clip" not in settings, "it clips, or has other activations")
        need(
            not settings.get_int("layout") and not settings.get_int("input_forget"),
            "it is a rare kind",
        )
        cells = [_cell(node, direction) for direction in range(len(backward))]
        x, lengths = node.inputs[0], operand(node, 4)
        states = [operand(node, 5 + n) for n in range(len(cells[0].states))]
        starts_at_zero = all(self._is_zero(state, x) for state in states)
        need(starts_at_zero or None not in states, "only one of its states is given")
        need(starts_at_zero or lengths is None, "the runtime drops the given state of an empty row")
        if not editor.claim(node, "recurrent layers fused"):
            return

        b = Builder(editor, node)
        sequence, axes = self._read_as(node, len(cells))
        reverse: Order = "backward_within_length" if lengths else "backward"
        directions = tuple(
            Direction(
                cell,
                () if starts_at_zero else tuple(b.Gather(state, n) for state in states),
                reads=reverse if is_backward else "forward",
                writes=reverse if is_backward else "forward",
                pads="state" if axes == "bf" else "zeros",
            )
            for n, (cell, is_backward) in enumerate(zip(cells, backward, strict=True))
        )
        transpose = made_by(x, "Transpose")
        source = (
            Operand(transpose.inputs[0], "btf")
            if transpose and _swaps(transpose, 1, 0, 2)
            else Operand(x, "tbf")
        )
        layer = Recurrence(
            directions,
            source,
            axes,
            lengths=Lengths(lengths, "b", checked=True) if lengths else None,
        )
        plan, inputs = layer.numbered()
        dims = [
            tuple(new_size() if d is None else d for d in s)
            for s in layer.output_dims(editor.shapes.dims)
        ]
        result, *finals = add_plan(b, plan, inputs, dims)
        if sequence is node.outputs[0]:
            result = b.Transpose(b.Reshape(result, [0, 0, len(cells), -1]), perm=[0, 2, 1, 3])
        if sequence:
            editor.redirect(sequence, result)
        for n, final in enumerate(node.outputs[1:]):
            stacked = [b.Unsqueeze(state, axes=[0]) for state in finals[n :: len(states)]]
            editor.redirect(final, b.concat(stacked))

    def _is_zero(self, state: ir.Value | None, x: ir.Value | None) -> bool:
        """Also that it has a row for each of x's, which the runtime would check."""
        dims = self.editor.shapes.dims
        if state is None:
            return True
        if (dims(state) or ())[1:2] != (dims(x) or [None] * 2)[1:2]:
            return False
        while node := made_by(state, "Expand", "Slice", "Identity", "Tile"):
            state = node.inputs[0]
        filled = made_by(state, "ConstantOfShape")
        tensor = filled.attributes.get_tensor("value") if filled else constant_tensor(state)
        return bool(filled) if tensor is None else not array_of(tensor).any()

    def _only_reader(self, value: ir.Value) -> ir.Node | None:
        readers = self.editor.readers(value)
        return readers[0] if len(readers) == 1 else None

    def _read_as(self, node: ir.Node, directions: int) -> tuple[ir.Value | None, str]:
        """The last value that is still the layer's sequence with its directions joined."""
        y, dims = node.outputs[0], self.editor.shapes.dims
        if not self.editor.readers(y):
            return None, "bf"
        steps, _, rows, units = dims(y) or (None,) * 4
        view = self._only_reader(y)
        if view and _swaps(view, 0, 2, 1, 3):
            view = self._only_reader(view.outputs[0])
        elif directions > 1:
            view = None
        wanted = (steps, rows, directions * units) if isinstance(units, int) else None
        if (
            not view
            or view.op_type not in ("Reshape", "Squeeze")
            or not wanted
            or dims(view.outputs[0]) != wanted
        ):
            return y, "tbf"
        last = self._only_reader(view.outputs[0])
        return (
            (last.outputs[0], "btf") if last and _swaps(last, 1, 0, 2) else (view.outputs[0], "tbf")
        )
