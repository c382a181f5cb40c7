"""Gives a frozen graph what a SavedModel states: inputs, outputs and initializers."""

from collections.abc import Sequence
from typing import Any

from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from opweld.errors import ConfigError, ModelError, unknown
from opweld.tf.graph.effects import gives_reference, is_check
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import FLOW_OPS, PLACEHOLDERS, Node, Tensor, ancestors, skip_identities
from opweld.tf.graph.opdefs import encode_shape
from opweld.tf.graph.protos import read_graph
from opweld.tf.graph.tables import TABLE_INITIALIZERS
from opweld.tf.io.signatures import MAIN_OP_COLLECTION

_LAST_PRODUCER_WITHOUT_SCALAR_PLACEHOLDERS = 21


def wrap(graph_def: Any, outputs: Sequence[str] | None) -> tuple[Any, list[str], list[str]]:
    """A meta graph with one signature, the initializers' names, and notes for the report."""
    meta = MetaGraphDef(graph_def=graph_def)
    if graph_def.versions.producer <= _LAST_PRODUCER_WITHOUT_SCALAR_PLACEHOLDERS:
        for proto in meta.graph_def.node:
            if proto.op == "Placeholder" and not proto.attr["shape"].shape.dim:
                proto.attr["shape"].shape.unknown_rank = True
    graph = read_graph(meta.graph_def)
    results = [_output(graph, name) for name in outputs] if outputs else _infer_outputs(graph)
    signature = meta.signature_def["serving_default"]
    for tensor in results:
        _describe(signature.outputs[tensor.name], tensor)
    for node in ancestors(tensor.node for tensor in results):
        if node.op in PLACEHOLDERS:
            _describe(signature.inputs[node[0].name], node[0])
    initializers = sorted(node.name for node in _initializers(graph))
    meta.collection_def[MAIN_OP_COLLECTION].node_list.value.extend(initializers)
    inferred = f"The outputs were inferred: {', '.join(t.name for t in results)}."
    return meta, initializers, [] if outputs else [f"{inferred} Set `outputs` to keep others."]


def _describe(info: Any, tensor: Tensor) -> None:
    info.name, info.dtype = tensor.name, tensor.dtype.as_datatype_enum
    info.tensor_shape.CopyFrom(encode_shape(tensor.shape).shape)


def _output(graph: Graph, name: str) -> Tensor:
    node_name, _, index = name.strip().partition(":")
    if node_name not in graph.nodes:
        raise ConfigError(unknown("output", node_name, graph.nodes))
    outputs = {str(tensor.index): tensor for tensor in graph.nodes[node_name].outputs}
    if (index or "0") not in outputs:
        raise ConfigError(f"there is no output {name!r}: that node has {len(outputs)} outputs")
    return outputs[index or "0"]


def _infer_outputs(graph: Graph) -> list[Tensor]:
    """The results that nothing uses, without the leftovers of training and control flow."""
    ends = [n for _, n in sorted(graph.nodes.items()) if not n.users and _may_be_output(n)]
    if not ends:
        raise ModelError("cannot tell the frozen graph's outputs; name them with `outputs`")
    return [tensor for node in ends for tensor in node.outputs]


def _may_be_output(node: Node) -> bool:
    if not node.dtypes or node.op in PLACEHOLDERS or gives_reference(node) or is_check(node):
        return False
    source = skip_identities(node[0])
    if node.op in FLOW_OPS - {"Merge"} or source.op == "Switch" or node.graph.guards.in_loop(node):
        return False
    needed = ancestors([node])
    saves = any(ancestor.op in ("SaveV2", "RestoreV2") for ancestor in needed)
    return not saves and any(ancestor.op in PLACEHOLDERS for ancestor in needed)


def _initializers(graph: Graph) -> list[Node]:
    """The table initializers, and the groups of them, such as `init_all_tables`."""
    found = {
        node
        for node in graph.nodes.values()
        if node.op in TABLE_INITIALIZERS and all(t.op != "RestoreV2" for t in node.inputs)
    }
    for node in ancestors(n for n in graph.nodes.values() if n.op == "NoOp"):
        # Callers run the customary name even when there are no tables.
        wanted = node.controls or node.name == "init_all_tables"
        if node.op == "NoOp" and wanted and set(node.controls) <= found:
            found.add(node)
    return [node for node in found if node.op == "NoOp" or not found & set(node.users)]
