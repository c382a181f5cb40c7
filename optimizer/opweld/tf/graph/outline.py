"""Copies part of a graph into a function that XLA must compile."""

from collections.abc import Sequence

from tensorflow.core.framework.attr_value_pb2 import AttrValue, NameAttrList

from opweld.tf.graph import opdefs
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node, Tensor, post_order

MUST_COMPILE = "_XlaMustCompile"


def is_compiled(call: Node) -> bool:
    functions = (call.graph.functions[name].function_attrs for name in call.function_names)
    return any(MUST_COMPILE in a and a[MUST_COMPILE].b for a in (call.attrs, *functions))


def outline(inputs: Sequence[Tensor], results: Sequence[Tensor], named: str) -> list[Tensor]:
    """Adds a compiled call that computes `results` from `inputs`, and returns its outputs.

    Every node between them is copied, constants included; all must be pure. No input may depend
    on a result. Control edges stay outside: hand the outputs to `Graph.replace`.
    """
    graph = results[0].node.graph
    body = Graph(graph.functions)
    body.function_attrs = {MUST_COMPILE: AttrValue(b=True), "_noinline": AttrValue(b=True)}
    twins = {t: body.add_argument("input", t.dtype, t.shape) for t in dict.fromkeys(inputs)}
    arguments = list(twins)
    for position, result in enumerate(copy_nodes(body, twins, results)):
        body.add_result(f"result{position}", result)

    stateful = any(opdefs.definition(t.op).is_stateful for t in twins if t not in arguments)
    call = graph.add(
        "StatefulPartitionedCall" if stateful else "PartitionedCall",
        arguments,
        named=named,
        Tout=[result.dtype for result in results],
        f=add_function(graph, body, "opweld_xla"),
        **{MUST_COMPILE: AttrValue(b=True)},
    )
    return call.outputs


def copy_nodes(
    graph: Graph, twins: dict[Tensor, Tensor], results: Sequence[Tensor], prefix: str = ""
) -> list[Tensor]:
    """Copies `results` into `graph`, back to the keys of `twins`, which it extends."""

    def missing(tensors: Sequence[Tensor]) -> list[Node]:
        return [tensor.node for tensor in tensors if tensor not in twins]

    for node in list(post_order(missing(results), lambda node: missing(node.inputs))):
        inputs = [twins[tensor] for tensor in node.inputs]
        twin = graph.insert(node.op, inputs, node.attrs, prefix + node.name)
        for tensor in node.outputs:
            twins.setdefault(tensor, twin[tensor.index])
    return [twins[result] for result in results]


def add_function(graph: Graph, body: Graph, hint: str) -> AttrValue:
    """Puts `body` in the model's library, and returns the attribute that names it."""
    number = len(graph.functions)
    while (name := f"{hint}_{number}") in graph.functions:
        number += 1
    graph.functions[name] = body
    return AttrValue(func=NameAttrList(name=name))
