"""Writes a model, and holds it to `onnx.checker`."""

from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from opweld.onnx.graph.nodes import nested_graphs, root_graphs
from opweld.onnx.io.map_types import MapTypes, put_back
from opweld.sources.limits import PROTOBUF_BYTES, graph_too_large

# A protobuf ends at 2 GiB. The rest of that is left for the graph.
MAX_INLINE_BYTES = 2**31 - 2**27
# Shape inference reads small tensors, such as a `Reshape`'s target, and only from the main file.
MIN_EXTERNAL_BYTES = 1024
# ONNX Runtime maps aligned tensors into memory instead of copying them.
_ALIGNMENT = 65536


def write_model(model: ir.Model, folder: Path, external_data: bool, maps: MapTypes) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "model.onnx"
    try:
        _save(model, path, external_data)
    except EncodeError:
        raise graph_too_large("the rewritten graph") from None
    if maps:
        proto = onnx.load(path, load_external_data=False)
        put_back(proto.graph, maps)
        path.write_bytes(proto.SerializeToString())
    return path


def _save(model: ir.Model, path: Path, external_data: bool) -> None:
    if external_data or sum(tensor.nbytes for tensor in _tensors(model)) > MAX_INLINE_BYTES:
        ir.save(
            model,
            path,
            external_data="model.onnx.data",
            size_threshold_bytes=MIN_EXTERNAL_BYTES,
            alignment=_ALIGNMENT,
            convert_attributes=True,
        )
    else:
        ir.save(model, path)
    if path.stat().st_size >= PROTOBUF_BYTES:
        raise graph_too_large("the rewritten graph")


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for root in root_graphs(model):
        for graph in nested_graphs(root):
            held = (value.const_value for value in graph.initializers.values())
            yield from (tensor for tensor in held if tensor is not None)
        for node in root.all_nodes():
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield attribute.as_tensor()


def checker_complaint(model: Path | onnx.ModelProto) -> str | None:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return " ".join(str(error).split())[:1000]
    return None
