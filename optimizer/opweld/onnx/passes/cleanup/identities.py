"""Removes nodes whose output is one of their inputs."""

import onnx_ir as ir

from opweld.onnx.graph.building import Builder
from opweld.onnx.graph.facts import slice_spans
from opweld.onnx.graph.nodes import (
    array_of,
    constant_tensor,
    has_open_attributes,
    made_by,
    operand,
    standard_op,
)
from opweld.onnx.graph.rewriting import Editor, Rule, rewrite
from opweld.onnx.model import OnnxModel
from opweld.passes import PassContext
from opweld.plans.sizes import fits_into

# Op -> its neutral element, and the sides on which that may stand.
_NEUTRAL = {
    "Add": (0, (1, 0)),
    "Sub": (0, (1,)),
    "Mul": (1, (1, 0)),
    "Div": (1, (1,)),
    "And": (1, (1, 0)),
    "Or": (0, (1, 0)),
}
# All zeros stay all zeros through these, and all ones all ones.
_KEEP_FILL = {"Identity", "Cast", "CastLike", "Expand", "Tile", "Reshape", "Squeeze", "Unsqueeze"}
_MERGED_VIEWS = ("Reshape", "Squeeze", "Unsqueeze")
# Before it, an attribute could align operands at another axis than the last.
_FIRST_OPSET_WITH_NUMPY_BROADCASTING = 7


def run(model: OnnxModel, context: PassContext) -> None:
    rewrite(model.ir_model, context, RemoveIdentities)


class RemoveIdentities(Rule):
    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._fills: dict[ir.Value | None, int | None] = {}

    def rewrite(self, node: ir.Node) -> None:
        if has_open_attributes(node):
            return
        shapes = self.editor.shapes
        # The runtime computes a chain of float16 ops in float32, and rounds only where it ends.
        if shapes[node.outputs[0]].dtype == ir.DataType.FLOAT16 and standard_op(node) != "Identity":
            return
        source = self._neutral_source(node) if node.op_type in _NEUTRAL else self._unmoved(node)
        if source is None:
            self._record_fill(node)
            return
        is_view = made_by(node.outputs[0], *_MERGED_VIEWS)
        if is_view and shapes.is_stale(node.outputs[0]) and self._follows_stale_shape(node):
            return
        is_needed = standard_op(node) == "Identity" and node.outputs[0].is_graph_output()
        can_go = not is_needed or self.editor.can_become_output(source, node.graph)
        if can_go and self.editor.claim(node, "identities removed"):
            self.editor.replace(node, [source])

    def _follows_stale_shape(self, view: ir.Node) -> bool:
        """The runtime makes one `Reshape` of several, to the shape that is noted on the last.

        That refuses other sizes. Merges them in the same way, or says that `view` has to stay.
        """
        editor, noted = self.editor, view.outputs[0].shape or ()
        target = [size if isinstance(size, int) else -1 for size in noted]
        first = made_by(view.inputs[0], *_MERGED_VIEWS)
        if first and len(editor.readers(view.inputs[0])) == 1 and target.count(-1) < 2:
            if editor.claim(view, "identities removed"):
                editor.replace(view, [Builder(editor, view).Reshape(first.inputs[0], target)])
            return True
        return any(r and r.op_type in _MERGED_VIEWS for r in editor.readers(view.outputs[0]))

    def _neutral_source(self, node: ir.Node) -> ir.Value | None:
        """x + 0, x * 1 and the like, unless the constant's shape makes the result grow."""
        opset = self.editor.root.opset_imports[""]
        if standard_op(node) is None or opset < _FIRST_OPSET_WITH_NUMPY_BROADCASTING:
            return None
        element, sides = _NEUTRAL[node.op_type]
        dims = self.editor.shapes.dims
        for side in sides:
            constant, other = node.inputs[side], node.inputs[1 - side]
            if fits_into(dims(constant), dims(other)) and self._fill(constant) == element:
                return other
        return None

    def _unmoved(self, node: ir.Node) -> ir.Value | None:
        return node.inputs[0] if self._changes_nothing(node) else None

    def _changes_nothing(self, node: ir.Node) -> bool:
        shapes = self.editor.shapes
        source = shapes[operand(node, 0)]
        match standard_op(node):
            case "Identity":
                return True
            case "Cast":
                return node.attributes.get_int("to") == source.dtype
            case "Transpose":
                # Without `perm`, the axes are reversed.
                order = node.attributes.get_ints("perm")
                return order is not None and list(order) == list(range(len(order)))
            case "Reshape" | "Expand":
                same = source.dims is not None and source.dims == shapes.dims(node.outputs[0])
                return same or (_targets_own_shape(node) and not shapes.is_stale(node.inputs[0]))
            case "Slice":
                spans = slice_spans(node, shapes.of_inputs(node))
                sizes = dict(enumerate(source.dims or ()))
                sizes |= {axis - len(sizes): size for axis, size in sizes.items()}
                return spans is not None and all(s.covers(sizes.get(s.axis)) for s in spans)
        return False

    def _record_fill(self, node: ir.Node) -> None:
        if standard_op(node) == "ConstantOfShape":
            tensor = node.attributes.get_tensor("value")
            self._fills[node.outputs[0]] = 0 if tensor is None else _fill_of(tensor)
        elif standard_op(node) in _KEEP_FILL:
            self._fills[node.outputs[0]] = self._fill(node.inputs[0])

    def _fill(self, value: ir.Value | None) -> int | None:
        """0 or 1, if that is exactly what every element is."""
        if value not in self._fills:
            tensor = constant_tensor(value)
            self._fills[value] = None if tensor is None else _fill_of(tensor)
        return self._fills[value]


def _fill_of(tensor: ir.TensorProtocol) -> int | None:
    if tensor.dtype == ir.DataType.STRING or tensor.size == 0:
        return None
    array = array_of(tensor)
    return next((n for n in (0, 1) if array.flat[0] == n and (array == n).all()), None)


def _targets_own_shape(node: ir.Node) -> bool:
    """Reshape(x, Shape(x)), which needs no knowledge of x's rank."""
    target = operand(node, 1)
    shape = None if target is None else target.producer()
    return (
        shape is not None
        and standard_op(shape) == "Shape"
        and shape.inputs[0] is node.inputs[0]
        and {name: a.value for name, a in shape.attributes.items()} in ({}, {"start": 0})
    )
