"""Writes a graph as a SavedModel or a frozen graph, with all that a server needs."""

import hashlib
import shutil
from functools import cache
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import EncodeError
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from opweld.backend import Source
from opweld.sources.folders import root_files
from opweld.sources.limits import graph_too_large
from opweld.tf.graph.checkpoint import CheckpointWriter, Stored
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.protos import write_graph
from opweld.tf.io.in_place import read_in_place
from opweld.tf.io.loading import Export

_LARGEST_MESSAGE_BYTES = 2**31 - 1


def save(graph: Graph, export: Export, checkpoints: CheckpointWriter, folder: Path) -> Source:
    functions: dict[str, Graph] = {}
    functions.update({name: body.copy(functions) for name, body in graph.functions.items()})
    graph = graph.copy(functions)
    read_in_place(graph)
    if export.folder is None:
        graph_def = write_graph(graph)
        graph_def.versions.CopyFrom(export.meta.graph_def.versions)
        (folder / "model.pb").write_bytes(_serialized(graph_def))
        outputs = tuple(export.meta.signature_def["serving_default"].outputs)
        return Source("frozen_graph", folder / "model.pb", outputs)

    folder /= "model"
    (folder / "variables").mkdir(parents=True)
    saved = SavedModel(saved_model_schema_version=1)
    meta = saved.meta_graphs.add()
    if entries := _add_restore_ops(graph, meta, export.folder):
        checkpoints.write(entries, folder / "variables")
    meta.graph_def.CopyFrom(write_graph(graph))
    _describe(meta, export)
    (folder / "saved_model.pb").write_bytes(_serialized(saved))
    for name in ("assets", "assets.extra"):
        _copy_files(export.folder / name, folder / name)
    for file in root_files(export.folder):
        shutil.copyfile(file, folder / file.name)
    return Source("saved_model", folder)


def _serialized(message: Any) -> bytes:
    try:
        data: bytes = message.SerializeToString(deterministic=True)
    except EncodeError:
        raise graph_too_large("the rewritten graph") from None
    if len(data) >= _LARGEST_MESSAGE_BYTES:
        raise graph_too_large("the rewritten graph")
    return data


@cache
def _seal(digest: str) -> Stored:
    """An entry that other checkpoints lack. A loader's error quotes its key, which says why."""
    key = (
        "[opweld: this variables folder is not the one that the model was optimized with."
        f" Some weights are part of the graph, so optimize the retrained export instead. {digest}]"
    )
    return Stored(key.encode(), b"", tf.bool, lambda: True)


def _describe(meta: Any, export: Export) -> None:
    meta.graph_def.versions.CopyFrom(export.meta.graph_def.versions)
    meta.meta_info_def.tags.extend(export.meta.meta_info_def.tags)
    meta.meta_info_def.tensorflow_version = export.meta.meta_info_def.tensorflow_version
    meta.meta_info_def.stripped_default_attrs = True
    meta.asset_file_def.extend(export.assets)
    for name, signature in export.meta.signature_def.items():
        meta.signature_def[name].CopyFrom(signature)
    if export.initializers:
        meta.collection_def[export.initializer_collection].node_list.value.extend(
            export.initializers
        )


def _add_restore_ops(graph: Graph, meta: Any, original: Path) -> list[Stored]:
    """Builds the saver for what is still in the checkpoint, and returns those entries."""
    restores = {node: node.restore for node in graph.ordered() if node.restore}
    index = original / "variables/variables.index"
    if not restores and not index.exists():
        return []
    # The index holds a checksum of each tensor.
    seal = _seal(hashlib.sha256(index.read_bytes() if index.exists() else b"").hexdigest()[:16])
    entries = [entry for restore in restores.values() for entry in restore.entries]
    filename = graph.add("PlaceholderWithDefault", b"model", shape=(), named="save/filename")[0]
    assigns = [_add_read(graph, filename, [seal])]
    values = {}
    if entries:
        read = _add_read(graph, filename, entries)
        graph.connect(read, controls=assigns)
        values = dict(zip(entries, read.outputs, strict=True))
    for node, restore in restores.items():
        inputs = [node[0], *(values[entry] for entry in restore.entries)]
        assigns.append(graph.insert(restore.op, inputs, restore.attrs, "save/assign"))
        if node.op == "VarHandleOp":
            # `tf.saved_model.load` needs these to give each loaded copy its own variables.
            snapshot = graph.add("ReadVariableOp", node[0], dtype=node.attr("dtype"))
            graph.pinned.append(snapshot)
            variable = VariableDef(
                variable_name=node[0].name,
                initializer_name=assigns[-1].name,
                snapshot_name=snapshot[0].name,
                is_resource=True,
            )
            meta.collection_def["variables"].bytes_list.value.append(variable.SerializeToString())
    restore_all = graph.add("NoOp", named="save/restore_all")
    graph.connect(restore_all, controls=assigns)
    graph.pinned.append(restore_all)
    meta.saver_def.filename_tensor_name = meta.saver_def.save_tensor_name = filename.name
    meta.saver_def.restore_op_name = restore_all.name
    meta.saver_def.version = tf.compat.v1.train.SaverDef.V2
    return [*entries, seal]


def _add_read(graph: Graph, filename: Tensor, entries: list[Stored]) -> Node:
    keys, slices = [entry.key for entry in entries], [entry.slice_spec for entry in entries]
    dtypes = [entry.dtype for entry in entries]
    return graph.add("RestoreV2", filename, keys, slices, dtypes=dtypes, named="save/RestoreV2")


def _copy_files(source: Path, target: Path) -> None:
    """Copies contents only: `copytree` would carry over a read-only folder's permissions."""
    for file in source.rglob("*"):
        if file.is_file():
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
