"""Attribute values as a file spells them: numbers, text, lists, and names of types."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from opweld.errors import RecipeError, unknown
from opweld.tf.graph import opdefs

MAX_CONSTANT_SIZE = 65_536
_MAX_LIST_LENGTH = 10_000


def dtype_named(name: Any) -> tf.DType:
    try:
        return tf.as_dtype(str(name)).base_dtype
    except TypeError:
        usual = ["bfloat16", "bool", "float16", "float32", "float64", "int32", "int64", "string"]
        raise RecipeError(unknown("type", str(name), usual)) from None


def to_plain(op: str, attrs: opdefs.Attrs) -> dict[str, Any]:
    """Without those that have their default, or follow from the inputs."""
    if op == "Const":
        return _tensor_to_plain(attrs["value"].tensor)
    args = opdefs.definition(op).input_arg
    # With several lists among the inputs, only the attributes tell where each ends.
    several = len({arg.number_attr or arg.type_list_attr for arg in args} - {""}) > 1
    implied = frozenset() if several else opdefs.implied_attrs(op)
    return {
        name: _value_to_plain(value)
        for name, value in sorted(attrs.items())
        if name[0] != "_" and name not in implied and opdefs.defaults(op).get(name) != value
    }


def from_plain(op: str, attrs: dict[str, Any]) -> dict[str, Any]:
    if op == "Const":
        tensor = _tensor_from_plain(attrs)
        return {"dtype": AttrValue(type=tensor.dtype), "value": AttrValue(tensor=tensor)}
    definition = opdefs.definition(op)
    kinds = {attr.name: attr.type for attr in definition.attr}
    lengths = {arg.number_attr for arg in (*definition.input_arg, *definition.output_arg)}
    encoded = {}
    for name, value in attrs.items():
        if name not in kinds:
            raise RecipeError(unknown(f"attribute of {op}", name, kinds))
        try:
            encoded[name] = opdefs.encode(op, name, _value_from_plain(kinds[name], value))
        except (TypeError, ValueError, OverflowError):
            raise RecipeError(f"{name} must be of type {kinds[name]}, not {value!r}") from None
        if name in lengths and not 0 <= value <= _MAX_LIST_LENGTH:
            raise RecipeError(f"{name} must be between 0 and {_MAX_LIST_LENGTH:,}")
    return encoded


def _value_to_plain(value: Any) -> Any:
    if value.HasField("tensor"):
        return _tensor_to_plain(value.tensor)
    return _item_to_plain(opdefs.decode(value), single=True)


def _item_to_plain(item: Any, single: bool) -> Any:
    """`single` says that floats have 32 bits, so that 0.1 is written as 0.1."""
    match item:
        case list() | tuple():
            return [_item_to_plain(inner, single) for inner in item]
        case tf.DType():
            return item.name
        case bytes() if item.decode(errors="ignore").encode() == item:
            return item.decode()
        case float() if single:
            return float(str(np.float32(item)))
        case complex():
            return str(item)
    return item


def _value_from_plain(kind: str, value: Any) -> Any:
    if kind.startswith("list("):
        if not isinstance(value, list):
            raise TypeError
        return [_value_from_plain(kind[5:-1], item) for item in value]
    if kind == "func":
        raise RecipeError("an op that calls a function cannot be part of a pattern or a recipe")
    if kind == "int" and not isinstance(value, int):
        raise TypeError
    if kind == "tensor":
        return _tensor_from_plain(value)
    return dtype_named(value) if kind == "type" else value


def _tensor_to_plain(tensor: Any) -> dict[str, Any]:
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    if (size := math.prod(shape)) > MAX_CONSTANT_SIZE:
        raise RecipeError(
            f"a constant of {size:,} values is past the limit of {MAX_CONSTANT_SIZE:,}; "
            "make it a barrier"
        )
    dtype = tf.as_dtype(tensor.dtype)
    value = _item_to_plain(tf.make_ndarray(tensor).tolist(), single=dtype != tf.float64)
    return {"dtype": dtype.name, "value": value} | ({} if size else {"shape": shape})


def _tensor_from_plain(fields: Any) -> Any:
    if not isinstance(fields, dict) or set(fields) - {"shape"} != {"dtype", "value"}:
        raise RecipeError("a constant has `dtype`, `value` and, optionally, `shape`")
    dtype = dtype_named(fields["dtype"])
    try:
        given = np.array(fields["value"], object)
        array = given.astype(dtype.as_numpy_dtype)
        exact = dtype.is_floating or dtype.is_complex or np.array_equal(given, array)
        if not exact or None in given.flat:
            raise ValueError("a value does not fit the type")
        return tf.make_tensor_proto(array.reshape(fields.get("shape", array.shape)), dtype)
    except (TypeError, ValueError, OverflowError, KeyError) as error:
        raise RecipeError(f"the value is not a tensor of {dtype.name}: {error}") from None
