"""A meta graph's signatures, with sparse and ragged values spelled out as plain tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from opweld.backend import Signature, TensorSpec
from opweld.tf.graph.opdefs import decode_shape

INIT_SIGNATURE = "__saved_model_init_op"
MAIN_OP_COLLECTION = "saved_model_main_op"


def read_signatures(meta: Any) -> dict[str, Signature]:
    """By name, `serving_default` first."""
    defaulted = {node.name for node in meta.graph_def.node if node.op == "PlaceholderWithDefault"}
    names = sorted(meta.signature_def, key=lambda name: (name != "serving_default", name))
    return {
        name: Signature(
            dict(_specs(meta.signature_def[name].inputs, defaulted)),
            dict(_specs(meta.signature_def[name].outputs, set())),
        )
        for name in names
        if name != INIT_SIGNATURE
    }


def _specs(infos: Mapping[str, Any], defaulted: set[str]) -> Iterator[tuple[str, TensorSpec]]:
    for key, info in sorted(infos.items()):
        if info.HasField("composite_tensor"):
            parts = {f"{key}/{i}": part for i, part in enumerate(info.composite_tensor.components)}
            yield from _specs(parts, defaulted)
            continue
        dtype, shape = tf.as_dtype(info.dtype or tf.float32).base_dtype.name, None
        if info.HasField("tensor_shape"):
            shape = decode_shape(info.tensor_shape)
        if info.HasField("coo_sparse"):
            sparse, rank = info.coo_sparse, None if shape is None else len(shape)
            yield f"{key}/indices", _spec(sparse.indices_tensor_name, "int64", (None, rank))
            yield f"{key}/values", _spec(sparse.values_tensor_name, dtype, (None,))
            yield f"{key}/dense_shape", _spec(sparse.dense_shape_tensor_name, "int64", (rank,))
        else:
            yield key, _spec(info.name, dtype, shape, info.name.partition(":")[0] in defaulted)


def _spec(
    name: str, dtype: str, shape: tuple[int | None, ...] | None, optional: bool = False
) -> TensorSpec:
    return TensorSpec(name if ":" in name else f"{name}:0", dtype, shape, optional)
