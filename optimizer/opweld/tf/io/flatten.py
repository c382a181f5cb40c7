"""Turns an export into one flat graph: the signatures, the initializers and what they reach.

Calls are inlined by TensorFlow's own inliner. `If` and `While` keep their bodies as functions.
The restore ops leave the graph, and each variable remembers its checkpoint entry instead.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.python.grappler import tf_optimizer

from opweld.backend import Signature
from opweld.errors import ModelError
from opweld.tf.graph import opdefs
from opweld.tf.graph.branches import resolve_branches
from opweld.tf.graph.checkpoint import Restore, Stored, stored_at
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import FED, PLACEHOLDERS, Node, Tensor, ancestors
from opweld.tf.graph.protos import read_graph, split_name, tensor_named
from opweld.tf.io.loading import Export
from opweld.tf.io.variables import VARIABLE_OPS, mark_read_only

_LOWERING = "_lower_using_switch_merge"
_LOWERING_HIDDEN = "_opweld_lowering"
_ANONYMOUS = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # TensorFlow's "share with nothing".


def flatten(export: Export, signatures: Mapping[str, Signature]) -> Graph:
    inputs = {spec.name: spec.shape for s in signatures.values() for spec in s.inputs.values()}
    inputs |= {asset.tensor_info.name: () for asset in export.assets}
    outputs = dict.fromkeys(spec.name for s in signatures.values() for spec in s.outputs.values())
    if export.folder is None:
        # Callers may go on feeding a frozen graph's unused inputs.
        nodes = export.meta.graph_def.node
        inputs = {f"{node.name}:0": None for node in nodes if node.op == "Placeholder"} | inputs
    restore_op = export.meta.saver_def.restore_op_name if export.folder else ""
    roots = [*inputs, *outputs, *export.initializers, *filter(None, [restore_op])]
    graph = read_graph(_inline_calls(export.meta.graph_def, [split_name(n)[0] for n in roots]))

    _merge_variable_aliases(graph)
    for node_name, index in map(split_name, [*inputs, *outputs]):
        if index >= len(graph.nodes[node_name].dtypes):
            raise ModelError(f"a signature names output {index} of {node_name!r}, which it lacks")
    for name in outputs:
        graph.add_result(name, tensor_named(graph, name))
    for name in export.initializers:
        graph.add_target(name, [graph.nodes[name]])
    for name, shape in inputs.items():
        _mark_fed(tensor_named(graph, name), shape)
    if restore_op and export.folder:
        prefix = export.folder / "variables" / "variables"
        _record_restores(graph, graph.nodes[split_name(restore_op)[0]], prefix)
    graph.prune()
    _settle_training_switches(graph)
    mark_read_only(graph)
    return graph


def _settle_training_switches(graph: Graph) -> None:
    """A default that no signature can override is a constant, and its other branch never runs."""
    for node in graph.find("PlaceholderWithDefault"):
        if node not in graph.pinned:
            graph.respell(node, "Identity", {"T": node.attrs["dtype"]})
    resolve_branches(graph)


def _all_nodes(graph_def: Any) -> Iterator[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def _inline_calls(graph_def: Any, roots: Iterable[str]) -> Any:
    meta = MetaGraphDef(graph_def=graph_def)
    names = {node.name for node in graph_def.node}
    if missing := [root for root in roots if root not in names]:
        raise ModelError(f"the model refers to the node {missing[0]!r}, which its graph lacks")
    if not graph_def.library.function:
        return meta.graph_def
    meta.collection_def["train_op"].node_list.value.extend(dict.fromkeys(roots))
    # With these attributes, control flow would be lowered and Keras's RNN functions stay calls.
    for node in _all_nodes(meta.graph_def):
        node.ClearField("device")
        _rename_attr(node, _LOWERING, _LOWERING_HIDDEN)
    for function in meta.graph_def.library.function:
        function.attr.pop("api_implements", None)
        function.attr.pop("api_preferred_device", None)
    config = ConfigProto()
    options = config.graph_options.rewrite_options
    options.optimizers.append("function")
    options.min_graph_nodes = -1
    options.function_optimization = options.AGGRESSIVE
    options.fail_on_optimizer_errors = True
    try:
        flat = tf_optimizer.OptimizeGraph(config, meta)
    except (ValueError, tf.errors.OpError) as error:
        raise ModelError(f"TensorFlow cannot read the model's graph: {error}") from None
    for node in _all_nodes(flat):
        _rename_attr(node, _LOWERING_HIDDEN, _LOWERING)
    return flat


def _rename_attr(node: Any, old: str, new: str) -> None:
    if old in node.attr:
        node.attr[new].CopyFrom(node.attr[old])
        del node.attr[old]


def _merge_variable_aliases(graph: Graph) -> None:
    """Handles with one shared name are one variable, so a write through either must be seen."""
    first: dict[tuple[str, bytes, bytes], Node] = {}
    for node in list(graph.nodes.values()):
        if node.op in VARIABLE_OPS and node.attr("shared_name") not in (b"", _ANONYMOUS):
            key = (node.op, node.attr("container"), node.attr("shared_name"))
            if first.setdefault(key, node) is not node:
                graph.redirect(node[0], first[key][0])


def _mark_fed(tensor: Tensor, shape: tuple[int | None, ...] | None) -> None:
    node = tensor.node
    if node not in node.graph.pinned:
        node.graph.pinned.append(node)
    if node.op in PLACEHOLDERS:
        return
    if node.op != FED:
        node.op, node.fed_op = FED, node.op
    shapes = [opdefs.encode_shape(shape if t == tensor else None).shape for t in node.outputs]
    node.attrs = {**node.attrs, "_fed_shapes": AttrValue(list=AttrValue.ListValue(shape=shapes))}


def _record_restores(graph: Graph, restore_op: Node, prefix: Path) -> None:
    served = set(graph.ordered())
    for node in ancestors([restore_op]):
        if node in served or len(node.inputs) < 2 or node.op == "IdentityN":
            continue
        target, *values = (_origin(tensor) for tensor in node.inputs)
        is_state = target.dtype == tf.resource or target.op in VARIABLE_OPS
        if not is_state or target.node not in served:
            continue
        if target.node.restore or any(value.op != "RestoreV2" for value in values):
            raise ModelError(
                f"the checkpoint fills {target.node.name!r} through {node.op} in a way that is not"
                " supported; only plain restores of variables and tables are"
            )
        entries = tuple(_entry(value, prefix) for value in values)
        target.node.restore = Restore(node.op, node.attrs, entries)


def _origin(tensor: Tensor) -> Tensor:
    while tensor.op in ("Identity", "IdentityN"):
        tensor = tensor.node.inputs[tensor.index]
    return tensor


def _entry(restored: Tensor, prefix: Path) -> Stored:
    keys, slices = (_origin(tensor).value for tensor in restored.node.inputs[1:])
    if keys is None or slices is None:
        raise ModelError(f"{restored.node.name!r} computes the names that it restores")
    return stored_at(prefix, keys[restored.index], slices[restored.index], restored.dtype)
