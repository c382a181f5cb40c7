"""A model is a program: refuses one that could touch files, run Python or use the network.

Every SavedModel holds ops that save and restore, so an op is judged only if a server would run
it: from a signature, an initializer or the restore op. This reads the raw protos, before
TensorFlow has seen them.
"""

from collections.abc import Collection, Iterable, Iterator
from pathlib import PurePosixPath

from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef, MetaGraphDef, TensorInfo
from tensorflow.python.framework import op_def_registry

from opweld.errors import ModelError, UnsafeModelError
from opweld.sources import Limits
from opweld.tf.graph.retired import RETIRED
from opweld.tf.io.screening import ops
from opweld.tf.io.screening.origins import Origin, Origins
from opweld.tf.io.screening.reach import Program, Run, Site, explore, parse_tensor

__all__ = ["screen"]

_ASSET, _CHECKPOINT, _REQUEST = "an asset", "the model's checkpoint", "a request input"
_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")


def screen(
    meta_graph: MetaGraphDef, limits: Limits | None = None, trusted_ops: Collection[str] = ()
) -> None:
    """Raises `UnsafeModelError`, naming the op and its node, unless all that can run is harmless.

    `trusted_ops` are those of libraries that the user chose to load.
    """
    limits = limits or Limits()
    graph = meta_graph.graph_def
    nodes = len(graph.node) + sum(len(function.node_def) for function in graph.library.function)
    limits.check("graph_nodes", nodes, "the graph")
    program = Program(graph)
    runs = [explore(program, run, fetches, limits) for run, fetches in _runs(meta_graph)]
    origins = Origins(program, runs)
    unknown = set()
    for run in runs:
        for site in run.sites:
            op = site.node.op
            if (definition := op_def_registry.get(op) or RETIRED.get(op)) is None:
                unknown |= {op} - program.functions.keys()
            elif op in ops.CHECKPOINT_READERS:
                _check_file(run, site, origins.of_value(run, site, 0), _CHECKPOINT)
            elif op in ops.ASSET_READERS:
                _check_file(run, site, origins.of_value(run, site, ops.ASSET_READERS[op]), _ASSET)
            elif op not in trusted_ops and (harm := ops.objection(site.node, definition)):
                raise _refusal(run, site, harm)
    if unknown:
        listed = ", ".join(repr(op[:200]) for op in sorted(unknown)[:20])
        raise ModelError(
            f"the model uses ops that this TensorFlow does not have: {listed}. "
            "A library that comes with a model is never loaded"
        )


def _runs(meta_graph: MetaGraphDef) -> Iterator[tuple[Run, list[str]]]:
    """Each way in which a server runs the graph, with what it fetches."""
    saver = meta_graph.saver_def
    feeds = {parse_tensor(saver.filename_tensor_name): _CHECKPOINT}
    yield Run("the restore op", feeds), [f"^{saver.restore_op_name}"]

    signatures = dict(meta_graph.signature_def)
    init_ops = [op for name in _INIT_COLLECTIONS for op in _collected_nodes(meta_graph, name)]
    if init := signatures.pop(_INIT_SIGNATURE, None):
        init_ops += _tensor_names(init.outputs.values())
    feeds = {parse_tensor(asset.tensor_info.name): _ASSET for asset in _assets(meta_graph)}
    yield Run("the initializer", feeds), [f"^{op}" for op in init_ops]

    for key, signature in sorted(signatures.items()):
        feeds = {parse_tensor(name): _REQUEST for name in _tensor_names(signature.inputs.values())}
        fetches = list(_tensor_names(signature.outputs.values()))
        yield Run(f"the signature {key[:200]!r}", feeds), fetches


def _collected_nodes(meta_graph: MetaGraphDef, name: str) -> list[str]:
    collection = meta_graph.collection_def.get(name)
    return list(collection.node_list.value) if collection else []


def _tensor_names(tensors: Iterable[TensorInfo]) -> Iterator[str]:
    for tensor in tensors:
        sparse = tensor.coo_sparse
        parts = (sparse.values_tensor_name, sparse.indices_tensor_name)
        yield from filter(None, (tensor.name, *parts, sparse.dense_shape_tensor_name))
        yield from _tensor_names(tensor.composite_tensor.components)


def _assets(meta_graph: MetaGraphDef) -> list[AssetFileDef]:
    """The assets whose paths a loader feeds. It looks in the collection only as a last resort."""
    assets = list(meta_graph.asset_file_def)
    if not assets and (collection := meta_graph.collection_def.get("saved_model_assets")):
        try:
            assets = [AssetFileDef.FromString(entry.value) for entry in collection.any_list.value]
        except DecodeError:
            raise ModelError("the model's list of assets is damaged") from None
    for asset in assets:
        path = PurePosixPath(asset.filename)
        if path.is_absolute() or ".." in path.parts or "\0" in asset.filename:
            raise UnsafeModelError(f"the asset {asset.filename[:300]!r} lies outside assets/")
    return assets


def _check_file(run: Run, reader: Site, origins: Iterable[Origin], allowed: str) -> None:
    for origin in origins:
        if origin == allowed:
            continue
        own = "in the model's assets/" if allowed == _ASSET else allowed
        if isinstance(origin, str):
            raise _refusal(run, reader, f"reads a file whose name comes from {origin}")
        if origin.node.op == "Const" and "value" in origin.node.attr:
            paths = origin.node.attr["value"].tensor.string_val[:3]
            listed = ", ".join(repr(path[:300].decode(errors="replace")) for path in paths)
            raise _refusal(run, reader, f"reads {listed or 'a file'}, which is not {own}")
        raise _refusal(run, reader, f"reads a file that is named by {origin}, and is not {own}")


def _refusal(run: Run, site: Site, harm: str) -> UnsafeModelError:
    return UnsafeModelError(f"the model is refused: {run.title} reaches {site}, which {harm}")
