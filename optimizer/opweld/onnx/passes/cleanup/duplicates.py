"""Merges pure nodes that compute the same thing, and constants that hold the same bits.

Each node gets a key of its op, attributes and inputs, and is looked up among the nodes before it
in its own graph and in those around it.
"""

import functools
import hashlib
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence

import onnx_ir as ir

from opweld.onnx.graph.nodes import array_of, constant_tensor, standard_op
from opweld.onnx.graph.purity import Purity
from opweld.onnx.graph.rewriting import Editor, Rule, names_an_output, rewrite
from opweld.onnx.model import OnnxModel
from opweld.passes import PassContext

_GLANCE = 1024

# Values that a body defines go by their position in it, so that its names do not matter.
_Numbering = dict[ir.Value | None, int]


def run(model: OnnxModel, context: PassContext) -> None:
    rewrite(model.ir_model, context, MergeDuplicates)


class MergeDuplicates(Rule):
    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._purity = Purity(editor.model)
        self._seen: ChainMap[Hashable, Sequence[ir.Value]] = ChainMap()

    def enter(self, graph: ir.Graph) -> None:
        self._seen = self._seen.new_child()
        for value in graph.initializers.values():
            if (tensor := constant_tensor(value)) is None or value.is_graph_output():
                continue
            (first,) = self._seen.setdefault(_Bits(tensor), [value])
            if first is not value and self.editor.claim(value, "equal constants merged"):
                self.editor.redirect(value, first)

    def leave(self) -> None:
        self._seen = self._seen.parents

    def rewrite(self, node: ir.Node) -> None:
        if names_an_output(node) or not self._purity.holds_for(node, self.editor.root):
            return
        keys = list(self._keys(node))
        twin = next((self._seen[key] for key in keys if key in self._seen), None)
        what = "equal constants merged" if standard_op(node) == "Constant" else "duplicates merged"
        if twin is None:
            self._seen.update(dict.fromkeys(keys, node.outputs))
        elif self.editor.claim(node, what):
            self.editor.replace(node, twin)

    def _keys(self, node: ir.Node) -> Iterator[Hashable]:
        op = standard_op(node)
        if op == "Constant" and (tensor := constant_tensor(node.outputs[0])) is not None:
            yield _Bits(tensor)
            return
        yield _node_key(node, {})
        if op in ("Reshape", "Expand"):
            dims = self.editor.shapes.dims(node.outputs[0])
            if dims is not None:
                yield op, node.inputs[0], dims


class _Bits:
    """A tensor as a key. A large one is read in full only if another begins like it."""

    def __init__(self, tensor: ir.TensorProtocol) -> None:
        self._tensor = tensor
        self._glance = (tensor.dtype, tuple(tensor.shape.numpy()), self._bytes(_GLANCE))

    def _bytes(self, count: int) -> bytes:
        if self._tensor.dtype == ir.DataType.STRING:
            return repr(ir.serde.serialize_tensor(self._tensor).string_data[:count]).encode()
        return array_of(self._tensor).reshape(-1)[:count].tobytes()

    @functools.cached_property
    def _digest(self) -> bytes:
        return hashlib.sha256(self._bytes(self._tensor.size)).digest()

    def __hash__(self) -> int:
        return hash(self._glance)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Bits)
            and self._glance == other._glance
            and self._digest == other._digest
        )


def _node_key(node: ir.Node, numbering: _Numbering) -> Hashable:
    return (
        node.op_identifier(),
        tuple(numbering.get(value, value) for value in node.inputs),
        tuple((name, _attribute_key(a, numbering)) for name, a in sorted(node.attributes.items())),
        tuple(bool(value.name) for value in node.outputs),
    )


def _attribute_key(attribute: ir.Attr, numbering: _Numbering) -> Hashable:
    if attribute.is_ref():
        return "reference", attribute.ref_attr_name
    match attribute.type:
        case ir.AttributeType.TENSOR:
            return _Bits(attribute.as_tensor())
        case ir.AttributeType.TENSORS:
            return tuple(map(_Bits, attribute.as_tensors()))
        case ir.AttributeType.GRAPH:
            return _graph_key(attribute.as_graph(), numbering)
        case ir.AttributeType.GRAPHS:
            return tuple(_graph_key(graph, numbering) for graph in attribute.as_graphs())
    # As bytes, 0.0 and -0.0 differ.
    return ir.serde.serialize_attribute(attribute).SerializeToString()


def _graph_key(graph: ir.Graph, numbering: _Numbering) -> Hashable:
    outputs = (value for node in graph for value in node.outputs)
    for value in (*graph.inputs, *graph.initializers.values(), *outputs):
        numbering.setdefault(value, len(numbering))
    held = [value.const_value for value in graph.initializers.values()]
    return (
        len(graph.inputs),
        tuple(_Bits(tensor) for tensor in held if tensor is not None),
        tuple(_node_key(node, numbering) for node in graph),
        tuple(numbering.get(value, value) for value in graph.outputs),
    )
