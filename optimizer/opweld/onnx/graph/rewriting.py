"""One sweep over all graphs of a model, in time linear in its size. Every edit goes through here.

Nodes are visited after those they read from. A rule replaces a node by naming the values that
stand for its outputs; readers are rewired when their turn comes, so whole chains collapse at once.
"""

import itertools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from opweld.onnx.graph.nodes import (
    FIRST_IR_WITH_DEFAULTS,
    nested_graphs,
    prune,
    root_graphs,
    standard_op,
    subgraphs,
)
from opweld.onnx.graph.shapes import Shapes
from opweld.passes import PassContext

# onnx-ir copies all of a node's inputs to change one.
_MAX_REWIRED_IN_PLACE = 8


class Rule:
    def __init__(self, editor: "Editor") -> None:
        self.editor = editor

    def enter(self, graph: ir.Graph) -> None:
        """Called before a graph's nodes."""

    def leave(self) -> None:
        """Called after them."""

    def rewrite(self, node: ir.Node) -> None:
        raise NotImplementedError


class Editor:
    def __init__(self, model: ir.Model, context: PassContext) -> None:
        self.model = model
        self.context = context
        self.shapes = Shapes(model)
        # The main graph or the function that is being visited.
        self.root = model.graph
        self._replacements: dict[ir.Value | None, ir.Value] = {}
        self._names = {
            value.name
            for root in root_graphs(model)
            for graph in nested_graphs(root)
            for group in (graph.inputs, graph.initializers.values(), *(n.outputs for n in graph))
            for value in group
        }
        self._numbers = itertools.count()

    def sweep(self, rules: Sequence[Callable[["Editor"], Rule]]) -> bool:
        """Says whether anything changed."""
        before = self.context.rewrites.total()
        active = [rule(self) for rule in rules]
        for root in root_graphs(self.model):
            # An edit may need a `Constant` or an `Identity`, and the opsets must stay as they are.
            if "" in root.opset_imports:
                self.root = root
                self._visit(root, active)
        return self.context.rewrites.total() > before

    def claim(self, site: ir.Node | ir.Value, what: str) -> bool:
        """Whether a rule may rewrite this place. If so, the rewrite is counted as one of `what`."""
        if allowed := self.context.claim(site_name(site)):
            self.context.rewrote(what)
        return allowed

    def replace(self, node: ir.Node, values: Sequence[ir.Value]) -> None:
        """`values` must be visible where the node is."""
        self._replacements.update(zip(node.outputs, values, strict=True))
        _graph_of(node).remove(node)

    def redirect(self, old: ir.Value, new: ir.Value) -> None:
        self._replacements[old] = new

    def can_become_output(self, value: ir.Value, graph: ir.Graph | None) -> bool:
        """Whether a value is free to take over the name of one of `graph`'s outputs."""
        producer = value.producer()
        return producer is not None and producer.graph is graph and not value.is_graph_output()

    def takes_initializers(self) -> bool:
        """Functions have none, and in old models each would have to become an input."""
        return self.root is self.model.graph and self.model.ir_version >= FIRST_IR_WITH_DEFAULTS

    def add_constant(self, tensor: ir.TensorProtocol, node: ir.Node, like: ir.Value) -> ir.Value:
        """A constant that `node`, and whatever follows it, can read in place of `like`."""
        names = (f"constant_{number}" for number in self._numbers)
        value = ir.Value(
            name=next(name for name in names if name not in self._names),
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
        )
        if self.takes_initializers() and not like.is_graph_output():
            value.const_value = tensor
            _graph_of(node).register_initializer(value)
        else:
            node.prepend(self._node("Constant", [], [ir.AttrTensor("value", tensor)], value))
        return value

    def _node(
        self, op: str, inputs: list[ir.Value], attributes: list[ir.Attr], output: ir.Value
    ) -> ir.Node:
        # Node names must be unique too, and are optional.
        return ir.Node("", op, inputs, attributes, outputs=[output], name="")

    def _visit(self, graph: ir.Graph, rules: Sequence[Rule]) -> None:
        for rule in rules:
            rule.enter(graph)
        for original in list(graph):
            node = self._rewire(original)
            for body in subgraphs(node):
                self._visit(body, rules)
            for rule in rules:
                if node.graph is not None:
                    rule.rewrite(node)
        self._rewire_outputs(graph)
        for rule in rules:
            rule.leave()

    def _current(self, value: ir.Value) -> ir.Value:
        while value in self._replacements:
            value = self._replacements[value]
        return value

    def _rewire(self, node: ir.Node) -> ir.Node:
        inputs = [None if value is None else self._current(value) for value in node.inputs]
        changed = [index for index, value in enumerate(node.inputs) if value is not inputs[index]]
        if len(changed) <= _MAX_REWIRED_IN_PLACE:
            for index in changed:
                node.replace_input_with(index, inputs[index])
            return node
        outputs = [ir.Value(name=v.name, type=v.type, shape=v.shape) for v in node.outputs]
        rebuilt = ir.Node(
            node.domain,
            node.op_type,
            inputs,
            node.attributes.values(),
            overload=node.overload,
            outputs=outputs,
            name=node.name,
            doc_string=node.doc_string,
            metadata_props=node.metadata_props,
        )
        for new, old in zip(outputs, node.outputs, strict=True):
            self.shapes.inherit(new, old)
        node.prepend(rebuilt)
        self.replace(node, outputs)
        return rebuilt

    def _rewire_outputs(self, graph: ir.Graph) -> None:
        """Each replaced output hands its name and its declaration to its successor."""
        successors: dict[ir.Value, ir.Value] = {}
        for index, old in enumerate(list(graph.outputs)):
            if old not in self._replacements:
                continue
            if old not in successors:
                successors[old] = self._succeed(old, graph)
            graph.outputs[index] = successors[old]

    def _succeed(self, old: ir.Value, graph: ir.Graph) -> ir.Value:
        new = self._current(old)
        if not self.can_become_output(new, graph):
            source, new = new, ir.Value(name=old.name)
            graph.append(self._node("Identity", [source], [], new))
        new.name, new.type, new.shape = old.name, old.type, old.shape
        new.doc_string = old.doc_string
        new.metadata_props.update(old.metadata_props)
        return new


def rewrite(model: ir.Model, context: PassContext, *rules: Callable[[Editor], Rule]) -> None:
    """Sweeps until nothing changes."""
    prune(model)
    while Editor(model, context).sweep(rules):
        prune(model)


def site_name(site: ir.Node | ir.Value) -> str:
    """A node need not have a name, but its results do."""
    return site.name or str(site.outputs[0].name if isinstance(site, ir.Node) else site)


def names_an_output(node: ir.Node) -> bool:
    """Whether the node is all that is left to give an output its name and its value."""
    return standard_op(node) in ("Identity", "Constant") and node.outputs[0].is_graph_output()


def _graph_of(node: ir.Node) -> ir.Graph:
    assert isinstance(node.graph, ir.Graph)
    return node.graph
