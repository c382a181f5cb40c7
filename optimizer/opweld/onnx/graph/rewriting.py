"""The driver of all rewrites: sweeps over a model's graphs, each in time linear in its size.

Nodes are visited after those they read from. A rule claims a site, adds nodes, and names the values
that stand for the old ones. Readers are rewired when their turn comes, so whole chains collapse at
once. The driver keeps the outputs' names, restores the order, prunes, and reports misses.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir

from opweld.onnx.graph.nodes import (
    FIRST_IR_WITH_DEFAULTS,
    nested_graphs,
    prune,
    root_graphs,
    sort,
    standard_op,
    subgraphs,
)
from opweld.onnx.graph.shapes import Shapes
from opweld.passes import PassContext

# onnx-ir copies all of a node's inputs to change one.
_MAX_REWIRED_IN_PLACE = 8


class MissError(Exception):
    """A place nearly matched. The message says why it does not."""


def need(condition: object, reason: str) -> None:
    if not condition:
        raise MissError(reason)


class Rule:
    def __init__(self, editor: "Editor") -> None:
        self.editor = editor

    def enter(self, graph: ir.Graph) -> None:
        """Called before a graph's nodes. A rule that joins distant nodes does its work here."""

    def leave(self) -> None:
        """Called after them."""

    def rewrite(self, node: ir.Node) -> None:
        """Called for each node that is still there. May raise `MissError`."""


class Editor:
    def __init__(self, model: ir.Model, context: PassContext) -> None:
        self.model = model
        self.context = context
        self.shapes = Shapes(model)
        # The main graph or the function that is being visited.
        self.root = model.graph
        self._replacements: dict[ir.Value | None, ir.Value] = {}
        self._names: set[str | None] = set()
        self._readers: dict[ir.Value | None, list[ir.Node | None]] = defaultdict(list)
        for graph in (graph for root in root_graphs(model) for graph in nested_graphs(root)):
            defined = (graph.inputs, graph.initializers.values(), *(n.outputs for n in graph))
            self._names.update(value.name for group in defined for value in group)
            for reader, values in ((None, graph.outputs), *((n, n.inputs) for n in graph)):
                for value in dict.fromkeys(values):
                    self._readers[value].append(reader)
        self._numbers = itertools.count()

    @property
    def opset(self) -> int:
        return self.root.opset_imports[""]

    def readers(self, value: ir.Value | None) -> Sequence[ir.Node | None]:
        """As they were when the sweep began. None stands for a graph's list of outputs."""
        return self._readers.get(value, ())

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

    @contextmanager
    def attempt(self, site: ir.Node) -> Iterator[None]:
        """Turns a `MissError` into a line of the report."""
        try:
            yield
        except MissError as miss:
            self.context.missed(site_name(site), str(miss))

    def claim(self, site: ir.Node | ir.Value, what: str) -> bool:
        """Whether a rule may rewrite this place. If so, the rewrite is counted as one of `what`."""
        if allowed := self.context.claim(site_name(site)):
            self.context.rewrote(what)
        return allowed

    def replace(self, node: ir.Node, values: Sequence[ir.Value]) -> None:
        """`values` must be visible where the node is."""
        self._replacements.update(zip(node.outputs, values, strict=True))
        graph_of(node).remove(node)

    def inline(self, node: ir.Node, branch: ir.Graph) -> None:
        """Replaces a node with the nodes of a graph that it holds, and that has no inputs."""
        results, inner = list(branch.outputs), list(branch)
        branch.outputs.clear()
        for value in list(branch.initializers.values()):
            assert value.const_value is not None
            self.redirect(value, self.add_constant(value.const_value, node, value))
        branch.remove(inner)
        for moved in inner:
            moved.name = ""
            node.prepend(moved)
            self._rewire_within(moved)
        self.replace(node, results)

    def redirect(self, old: ir.Value, new: ir.Value) -> None:
        self._replacements[old] = new

    def can_become_output(self, value: ir.Value, graph: ir.Graph | None) -> bool:
        """Whether a value is free to take over the name of one of `graph`'s outputs."""
        producer = value.producer()
        return producer is not None and producer.graph is graph and not value.is_graph_output()

    def takes_initializers(self) -> bool:
        """Functions have none, and in old models each would have to become an input."""
        return self.root is self.model.graph and self.model.ir_version >= FIRST_IR_WITH_DEFAULTS

    def new_value(self, stem: str) -> ir.Value:
        names = (f"{stem}_{number}" for number in self._numbers)
        return ir.Value(name=next(name for name in names if name not in self._names))

    def add_constant(self, tensor: ir.TensorProtocol, node: ir.Node, like: ir.Value) -> ir.Value:
        """A constant that `node`, and whatever follows it, can read in place of `like`."""
        value = self.new_value("constant")
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        if self.takes_initializers() and not like.is_graph_output():
            value.const_value = tensor
            graph_of(node).register_initializer(value)
        else:
            node.prepend(self._node("Constant", [], [ir.AttrTensor("value", tensor)], value))
        return value

    def _node(
        self, op: str, inputs: list[ir.Value], attributes: list[ir.Attr], output: ir.Value
    ) -> ir.Node:
        # Node names must be unique too, and are optional.
        return ir.Node("", op, inputs, attributes, outputs=[output], name="")

    def _visit(self, graph: ir.Graph, rules: Sequence[Rule]) -> None:
        known = len(self._replacements)
        for rule in rules:
            rule.enter(graph)
        joined = len(self._replacements) > known
        for original in list(graph):
            node = self._rewire(original)
            for body in subgraphs(node):
                self._visit(body, rules)
            for rule in rules:
                if node.graph is not None:
                    with self.attempt(node):
                        rule.rewrite(node)
        self._rewire_outputs(graph)
        if joined:
            sort(graph)
        for rule in rules:
            rule.leave()

    def _current(self, value: ir.Value) -> ir.Value:
        while value in self._replacements:
            value = self._replacements[value]
        return value

    def _rewire_within(self, node: ir.Node) -> None:
        for body in subgraphs(self._rewire(node)):
            self._visit(body, [])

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


def rewrite(
    model: ir.Model,
    context: PassContext,
    *rules: Callable[[Editor], Rule],
    only_with: Collection[str] = (),
    once: bool = False,
    then: Sequence[Callable[[Editor], Rule]] = (),
) -> None:
    """Sweeps while that changes something, and one of the ops `only_with` is there.

    The rules `then` tidy up after the others. They are part of those sites, and are not counted.
    """
    prune(model)
    before = context.rewrites.total()
    while _has_any(model, only_with) and Editor(model, context).sweep(rules):
        prune(model)
        if once:
            break
    if then and context.rewrites.total() > before:
        rewrite(model, PassContext(context.target), *then)


def _has_any(model: ir.Model, ops: Collection[str]) -> bool:
    return not ops or any(n.op_type in ops for root in root_graphs(model) for n in root.all_nodes())


def site_name(site: ir.Node | ir.Value) -> str:
    """A node need not have a name, but its results do."""
    return site.name or str(site.outputs[0].name if isinstance(site, ir.Node) else site)


def names_an_output(node: ir.Node) -> bool:
    """Whether the node is all that is left to give an output its name and its value."""
    return standard_op(node) in ("Identity", "Constant") and node.outputs[0].is_graph_output()


def graph_of(node: ir.Node) -> ir.Graph:
    assert isinstance(node.graph, ir.Graph)
    return node.graph
