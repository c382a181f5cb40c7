"""An ONNX model's inputs and outputs as the pipeline sees them: plain arrays by name.

A sequence of tensors is fed as one array, with the items along its first axis. A map, such as
the class probabilities from scikit-learn's `ZipMap`, comes out as "name/keys" and "name/values".
"""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from opweld.backend import Arrays, Signature, TensorSpec
from opweld.errors import ModelError
from opweld.onnx.graph.nodes import FIRST_IR_WITH_DEFAULTS

SIGNATURE = "serving_default"


def read_signature(proto: onnx.ModelProto) -> Signature:
    defaults = {tensor.name for tensor in proto.graph.initializer}
    hidden = defaults if proto.ir_version < FIRST_IR_WITH_DEFAULTS else set()
    inputs = [
        _input_spec(info.name, info.type, optional=info.name in defaults)
        for info in proto.graph.input
        if info.name not in hidden
    ]
    outputs = [spec for info in proto.graph.output for spec in _specs(info.name, info.type)]
    return Signature({spec.name: spec for spec in inputs}, {spec.name: spec for spec in outputs})


def _input_spec(name: str, kind: onnx.TypeProto, optional: bool) -> TensorSpec:
    spec, *others = _specs(name, kind)
    if others:
        raise ModelError(f"input {name!r} is a map; only tensors and their sequences can be fed")
    return TensorSpec(name, spec.dtype, spec.shape, optional or kind.HasField("optional_type"))


def _specs(name: str, kind: onnx.TypeProto) -> list[TensorSpec]:
    match kind.WhichOneof("value"):
        case "tensor_type":
            return [TensorSpec(name, _dtype_name(kind.tensor_type.elem_type), _shape(kind))]
        case "optional_type":
            return _specs(name, kind.optional_type.elem_type)
        case "sequence_type":
            return [
                TensorSpec(item.name, item.dtype, item.shape and (None, *item.shape))
                for item in _specs(name, kind.sequence_type.elem_type)
            ]
        case "map_type":
            values = kind.map_type.value_type.tensor_type.elem_type
            return [
                TensorSpec(f"{name}/keys", _dtype_name(kind.map_type.key_type), (None,)),
                TensorSpec(f"{name}/values", _dtype_name(values), (None,)),
            ]
    raise ModelError(f"{name!r} is not declared as a tensor, a sequence or a map")


def _dtype_name(element: int) -> str:
    if element == onnx.TensorProto.STRING:
        return "string"
    return onnx.helper.tensor_dtype_to_np_dtype(element).name


def _shape(kind: onnx.TypeProto) -> tuple[int | None, ...] | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
        for dim in kind.tensor_type.shape.dim
    )


def to_runtime(array: NDArray[Any], is_sequence: bool) -> Any:
    if array.dtype == object:
        array = np.array([text.decode() for text in array.flat], object).reshape(array.shape)
    return [np.asarray(item) for item in array] if is_sequence else array


def from_runtime(name: str, result: Any) -> Arrays:
    if result is None:
        return {}
    if isinstance(result, dict):
        return {
            f"{name}/keys": _with_bytes(np.array(list(result))),
            f"{name}/values": _with_bytes(np.array(list(result.values()), np.float32)),
        }
    if isinstance(result, list):
        return _join([from_runtime(name, item) for item in result])
    return {name: _with_bytes(result)}


def _join(items: list[Arrays]) -> Arrays:
    joined: Arrays = {}
    for key in items[0] if items else ():
        parts = [item[key] for item in items]
        if len({part.shape for part in parts}) == 1:
            joined[key] = np.stack(parts)
        else:
            joined[key] = np.concatenate([part.ravel() for part in parts])
            joined[f"{key}/shapes"] = np.array([n for p in parts for n in (p.ndim, *p.shape)])
    return joined


def _with_bytes(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind not in "OU":
        return array
    return np.array([text.encode() for text in array.flat], object).reshape(array.shape)
