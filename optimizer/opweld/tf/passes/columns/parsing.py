"""Reads TensorFlow's parser of `tf.Example`s as a step."""

import math
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from opweld.plans.columns import expressions as ex
from opweld.plans.columns import tensors as te
from opweld.plans.columns.pieces import Step
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.rewriting import MissError, need

PARSERS = ("ParseExample", "ParseExampleV2")


@dataclass(frozen=True)
class Parser:
    step: te.Examples
    # For each output of the node, that of the step.
    outputs: tuple[int, ...]


def parser_of(node: Node) -> Parser:
    serialized, names = node.inputs[:2]
    need(serialized.rank == 1, "it parses one example at a time, and not a batch")
    need(names.shape == (0,), "it is given the examples' names")
    dense_types = node.attr("Tdense")
    cut = len(node.inputs) - len(dense_types)
    keys = [key for tensor in node.inputs[2:cut] for key in _value(tensor).ravel().tolist()]
    need(len(set(keys)) == len(keys), "it parses one feature in two ways")
    key, ragged_types = iter(keys), node.attr("ragged_value_types") if "V2" in node.op else []
    sparse = [te.Wanted(next(key), dtype.name, "sparse") for dtype in node.attr("sparse_types")]
    given = zip(node.inputs[cut:], node.attr("dense_shapes"), strict=True)
    dense = [_dense(next(key), default, shape) for default, shape in given]
    ragged = [te.Wanted(next(key), dtype.name, "ragged") for dtype in ragged_types]
    features = (*sparse, *dense, *ragged)
    # The node gives sparse indices, values and shapes; dense values; ragged values and splits.
    order = (sparse, 1), (sparse, 0), (sparse, 2), (dense, 0), (ragged, 0), (ragged, 1)
    places = {feature.key: 3 * at for at, feature in enumerate(features)}
    outputs = tuple(places[feature.key] + part for kind, part in order for feature in kind)
    return Parser(te.Examples(serialized, features), outputs)


def literal(tensor: Tensor) -> Step | None:
    """A constant of floats, or of one integer or string however often."""
    value = tensor.value
    if value is None or not value.size:
        return None
    if tensor.dtype == tf.float32:
        return te.Floats(tuple(value.ravel().tolist()), value.shape)
    if not (value == value.ravel()[:1]).all():
        return None
    return ex.Word(value.item(0)) if tensor.dtype == tf.string else ex.Literal(int(value.item(0)))


def _value(tensor: Tensor) -> Any:
    if (value := tensor.value) is None:
        raise MissError("its keys or defaults are computed")
    return value


def _dense(key: bytes, default: Tensor, shape: tuple[Any, ...]) -> te.Wanted:
    is_padded, value = shape[:1] == (None,), _value(default)
    sizes = shape[is_padded:]
    fits = value.size == 1 if is_padded else not value.size or value.shape == sizes
    need(all(sizes) and fits, f"the default of {key!r} does not have its shape")
    need(math.prod(sizes) < 2**31, f"{key!r} is too large")
    filler = (literal(default) or default) if value.size else None
    return te.Wanted(key, default.dtype.name, "padded" if is_padded else "fixed", sizes, filler)
