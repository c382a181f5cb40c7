"""Reads a SavedModel or a frozen graph as it was exported. Nothing here runs it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from opweld.backend import Source
from opweld.config import Config
from opweld.errors import ConfigError, ModelError, unknown
from opweld.tf.io import frozen
from opweld.tf.io.indicator import respell_indicator_products
from opweld.tf.io.signatures import INIT_SIGNATURE, MAIN_OP_COLLECTION


@dataclass
class Export:
    """A meta graph that holds only the signatures to keep."""

    meta: Any
    folder: Path | None  # None for a frozen graph.
    initializers: list[str]
    notes: list[str] = field(default_factory=list)

    @property
    def initializer_collection(self) -> str:
        return _initializer_collection(self.meta)

    @property
    def assets(self) -> list[Any]:
        if self.meta.asset_file_def or "saved_model_assets" not in self.meta.collection_def:
            return list(self.meta.asset_file_def)
        packed = self.meta.collection_def["saved_model_assets"].any_list.value
        return [AssetFileDef.FromString(asset.value) for asset in packed]


def read_export(source: Source, config: Config) -> Export:
    if source.kind == "frozen_graph":
        outputs = source.outputs or config.outputs
        respelled = respell_indicator_products(graph_def := _parse(source.path, GraphDef()))
        meta, initializers, notes = frozen.wrap(graph_def, outputs)
        export = Export(meta, None, initializers, notes + respelled)
    else:
        export = _read_saved_model(source.path, config)
        export.notes += respell_indicator_products(export.meta.graph_def)
    _keep_signatures(export.meta, config.signatures)
    return export


def _parse(path: Path, message: Any) -> Any:
    data = path.read_bytes()
    try:
        message.ParseFromString(data)
        if message.ListFields():
            return message
    except DecodeError:
        message.Clear()
    try:
        return text_format.Parse(data.decode("utf-8-sig"), message)
    except UnicodeDecodeError:
        problem = "it is truncated or damaged"
    except (text_format.ParseError, RecursionError) as error:
        problem = str(error)[:300]
    raise ModelError(f"{path.name} is not a TensorFlow {type(message).__name__}: {problem}")


def _read_saved_model(folder: Path, config: Config) -> Export:
    if config.outputs:
        raise ConfigError("`outputs` is for frozen graphs; for a SavedModel, name `signatures`")
    file = folder / "saved_model.pb"
    metas = _parse(file if file.exists() else file.with_suffix(".pbtxt"), SavedModel()).meta_graphs
    by_tags = {frozenset(meta.meta_info_def.tags): meta for meta in metas}
    only = next(iter(by_tags)) if len(by_tags) == 1 else ["serve"]
    tags = frozenset(only if config.tags is None else config.tags)
    if tags not in by_tags:
        offered = " and ".join(str(sorted(tags)) for tags in by_tags) or "none"
        raise ModelError(f"no meta graph has the tags {sorted(tags)}; set `tags`. It has {offered}")
    export = Export(by_tags[tags], folder, _initializers(by_tags[tags]))
    if len(metas) > 1:
        export.notes.append(f"Only the meta graph tagged {sorted(tags)} was kept.")
    return export


def _initializers(meta: Any) -> list[str]:
    """The op that a server runs after restoring, wherever this exporter recorded it."""
    if INIT_SIGNATURE in meta.signature_def:
        names = [info.name for info in meta.signature_def[INIT_SIGNATURE].outputs.values()]
    else:
        key = _initializer_collection(meta)
        names = meta.collection_def[key].node_list.value if key in meta.collection_def else []
    return [name.partition(":")[0] for name in names]


def _initializer_collection(meta: Any) -> str:
    # tf.Transform records no single op: its loader runs each table's initializer.
    keys = (MAIN_OP_COLLECTION, "legacy_init_op", "table_initializer")
    found = (key for key in keys if key in meta.collection_def)
    return keys[0] if INIT_SIGNATURE in meta.signature_def else next(found, keys[0])


def _keep_signatures(meta: Any, wanted: list[str] | None) -> None:
    offered = [name for name in meta.signature_def if not name.startswith("__saved_model_")]
    for name in wanted or ():
        if name not in offered:
            raise ConfigError(unknown("signature", name, offered))
    kept = wanted or offered
    if not any(meta.signature_def[name].outputs for name in kept):
        raise ModelError(
            "the model has no signature with outputs, so nothing can be served"
            f" (its signatures: {', '.join(sorted(offered)) or 'none'})."
            " Export it with `signatures=`, or with Keras's `model.export`"
        )
    for name in set(meta.signature_def) - {*kept, INIT_SIGNATURE}:
        del meta.signature_def[name]
