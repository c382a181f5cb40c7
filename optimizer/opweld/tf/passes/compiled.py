"""XLA cannot compile our native ops, so passes keep them out of the functions that it must."""

from opweld.tf.graph.effects import called_nodes
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node
from opweld.tf.graph.outline import MUST_COMPILE
from opweld.tf.model import Model


def uncompiled_graphs(model: Model) -> list[Graph]:
    graphs = model.graphs()
    calls = [node for graph in graphs for node in graph.ordered() if _is_compiled(node)]
    compiled = {inner.graph for call in calls for inner in called_nodes(call)}
    return [graph for graph in graphs if graph not in compiled]


def _is_compiled(node: Node) -> bool:
    functions = (node.graph.functions[name].function_attrs for name in node.function_names)
    return any(MUST_COMPILE in a and a[MUST_COMPILE].b for a in (node.attrs, *functions))
