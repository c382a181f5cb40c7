"""Ways around an onnx-ir model.

Nothing in this package relies on `Value.uses()`. onnx-ir keeps it current at a cost quadratic in
a node's inputs, so nodes are dropped without updating it.
"""

import copy
import graphlib
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

# Until this IR version every initializer had to be listed as an input, and none could be fed.
FIRST_IR_WITH_DEFAULTS = 4
OWN_DOMAIN = "ai.opweld"


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The bodies and branches that a node holds directly."""
    found: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.GRAPH:
            found.append(attribute.as_graph())
        elif attribute.type == ir.AttributeType.GRAPHS:
            found.extend(attribute.as_graphs())
    return found


def nested_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """A graph, then every graph inside it."""
    yield graph
    for node in graph:
        for body in subgraphs(node):
            yield from nested_graphs(body)


def root_graphs(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in model.functions.values())]


def functions_callees_first(model: ir.Model) -> list[ir.Function]:
    """Raises `graphlib.CycleError` if functions call each other in a circle."""
    callees = {
        name: [n.op_identifier() for n in function.all_nodes()]
        for name, function in model.functions.items()
    }
    order = graphlib.TopologicalSorter(callees).static_order()
    return [model.functions[name] for name in order if name in model.functions]


def standard_op(node: ir.Node) -> str | None:
    """The op type, if it is one of ONNX's own and not a namesake from another domain."""
    return node.op_type if node.domain == "" else None


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The value's producer, if that is one of these standard ops with all attributes known."""
    node = None if value is None else value.producer()
    return node if node and standard_op(node) in ops and not has_open_attributes(node) else None


def reads(node: ir.Node) -> Iterator[ir.Value | None]:
    """A node's inputs, then what its bodies take from outside."""
    yield from node.inputs
    inner = [graph for body in subgraphs(node) for graph in nested_graphs(body)]
    taken = dict.fromkeys(value for graph in inner for each in graph for value in each.inputs)
    yield from (value for value in taken if value is not None and value.graph not in inner)


def _sources(node: ir.Node, values: Iterable[ir.Value | None]) -> Iterator[ir.Node]:
    producers = (value.producer() for value in values if value is not None)
    return (source for source in producers if source and source.graph is node.graph)


def sort(graph: ir.Graph) -> None:
    """Moves each node that is read too early to just before its first reader."""
    order: dict[ir.Node, None] = {}
    for last in graph:
        path = {last: _sources(last, reads(last))}
        while path:
            node = next(reversed(path))
            source = next((s for s in path[node] if s not in order), None)
            if source is None:
                order[path.popitem()[0]] = None
            elif path.setdefault(source, pending := _sources(source, reads(source))) is not pending:
                raise ValueError(f"a rewrite made a cycle through {source.op_type}")
    graph.extend(order)


def stages(
    graph: ir.Graph,
    marked: Container[ir.Node],
    read_by: Callable[[ir.Node], Iterable[ir.Value | None]] = reads,
) -> dict[ir.Node, int]:
    """The most marked nodes on a path to each node. Marked nodes of one stage are independent."""
    found: dict[ir.Node, int] = {}
    for node in graph:
        found[node] = max(
            (found[s] + (s in marked) for s in _sources(node, read_by(node))), default=0
        )
    return found


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def has_open_attributes(node: ir.Node) -> bool:
    """Whether a node in a function takes an attribute's value from the caller."""
    return any(attribute.is_ref() for attribute in node.attributes.values())


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """What a value always holds. An initializer that is also an input is only a default."""
    if value is None or value.is_graph_input():
        return None
    return ir.convenience.get_const_tensor(value)


def array_of(tensor: ir.TensorProtocol) -> NDArray[Any]:
    # An external tensor that has been read keeps its file open, and a model may have thousands.
    return (copy.copy(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor).numpy()


def prune(model: ir.Model) -> None:
    for root in root_graphs(model):
        _prune(root, set())
    RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]


def _prune(graph: ir.Graph, live: set[ir.Value | None]) -> None:
    """Drops the nodes and initializers that no output needs, and adds the rest to `live`."""
    live.update(graph.inputs, graph.outputs)
    for node in reversed(graph):
        if live.isdisjoint(node.outputs):
            graph.remove(node)
            continue
        live.update(node.inputs)
        for body in subgraphs(node):
            _prune(body, live)
    for name, value in list(graph.initializers.items()):
        if value not in live:
            del graph.initializers[name]
