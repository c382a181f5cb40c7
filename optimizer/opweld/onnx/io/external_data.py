"""Screens the data files that a model names, before any of them is opened."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from opweld.errors import LimitError, ModelError, UnsafeModelError
from opweld.onnx.io.saving import MAX_INLINE_BYTES, MIN_EXTERNAL_BYTES
from opweld.sources import Limits, formats

# They hold no tensors, and make up much of a model.
_LEAVES = (onnx.ValueInfoProto, onnx.StringStringEntryProto, onnx.TensorProto)


def descendants(message: Message) -> Iterator[Message]:
    """A message and all inside it. Going by reflection, this overlooks no place for a tensor."""
    yield message
    if isinstance(message, _LEAVES):
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from descendants(child)


def external_tensors(message: Message) -> list[onnx.TensorProto]:
    return [
        part
        for part in descendants(message)
        if isinstance(part, onnx.TensorProto) and part.data_location == onnx.TensorProto.EXTERNAL
    ]


def screen(proto: onnx.ModelProto, folder: Path, limits: Limits) -> bool:
    """Checks every reference, and says whether there are any.

    Small tensors are read into the model, as shape inference needs them. So are those of
    functions, which onnx-ir would save with their old location.
    """
    tensors = external_tensors(proto)
    total = sum(_check_reference(tensor, folder) for tensor in tensors)
    limits.check("unpacked_bytes", total, "the model's external data")
    inline = [t for t in external_tensors(proto.graph) if _size(t) < MIN_EXTERNAL_BYTES]
    inline += [t for function in proto.functions for t in external_tensors(function)]
    if sum(map(_size, inline)) > MAX_INLINE_BYTES:
        raise LimitError("the constants inside the model's functions must stay below 2 GB")
    for tensor in inline:
        tensor.raw_data = ir.serde.deserialize_tensor(tensor, folder).tobytes()
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return bool(tensors)


def _size(tensor: onnx.TensorProto) -> int:
    return -(-math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth // 8)


def _check_reference(tensor: onnx.TensorProto, folder: Path) -> int:
    """Returns the number of bytes that the tensor takes from its file."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    file = _data_file(location, folder)
    size = _size(tensor)
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0))
    if min([offset, *tensor.dims]) < 0 or length not in (0, size):
        raise ModelError(f"tensor {tensor.name!r} has a wrong offset or length in {location!r}")
    if offset + size > (available := file.stat().st_size):
        raise ModelError(
            f"external data file {location!r} is cut short: it has {available} bytes, and "
            f"tensor {tensor.name!r} ends at {offset + size}"
        )
    return size


def _data_file(location: str, folder: Path) -> Path:
    if Path(location).is_absolute() or ".." in Path(location).parts:
        raise UnsafeModelError(f"external data path {location!r} leaves the model's folder")
    file = Path(os.path.realpath(folder / location))
    if not file.is_relative_to(folder.resolve()):
        raise UnsafeModelError(
            f"external data path {location!r} leaves the model's folder through a symbolic link; "
            "put the file itself beside the model (`cp -L`)"
        )
    if not file.is_file():
        raise ModelError(
            f"external data file {location!r} is missing; keep it beside the model, or put "
            "both into one archive"
        )
    if formats.is_lfs_pointer(file):
        raise ModelError(f"external data file {location!r} is {formats.describe(file)}")
    if file.stat().st_nlink > 1:
        raise UnsafeModelError(
            f"external data file {location!r} is a hard link, which may lead out of the model's "
            "folder; put a copy beside the model"
        )
    return file
