"""Serialized `tf.Example`s that fit the graph's own parser."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.patterns import skip_identities
from opweld.tf.sampling.domains import Domain
from opweld.tf.sampling.values import Style, draw, draw_lengths

_LISTS = {tf.string: "bytes_list", tf.int64: "int64_list", tf.float32: "float_list"}


@dataclass(frozen=True)
class Feature:
    key: bytes
    values: Tensor  # The parser's output.
    size: int = 1
    is_list: bool = True  # Any multiple of `size` will do.
    is_required: bool = False


def draw_examples(
    rng: np.random.Generator,
    parser: Node,
    domain_of: Callable[[Tensor], Domain],
    count: int,
    style: Style,
) -> list[bytes]:
    examples = [tf.train.Example() for _ in range(count)]
    # Ids and their weights must be equally many, so a row's lists share one length.
    lengths = draw_lengths(rng, count, style)
    for feature in _features(parser):
        dtype = feature.values.dtype
        present = feature.is_required | (rng.random(count) >= style.missing)
        sizes = feature.size * (lengths if feature.is_list else present)
        values = draw(rng, domain_of(feature.values), dtype, (int(sizes.sum()),), style)
        for example, row in zip(examples, np.split(values, sizes.cumsum()), strict=False):
            if len(row):
                entry = example.features.feature[feature.key.decode(errors="replace")]
                getattr(entry, _LISTS[dtype]).value.extend(row.tolist())
    return [example.SerializeToString(deterministic=True) for example in examples]


def _features(parser: Node) -> Iterator[Feature]:
    sparse, dense = len(parser.attr("sparse_types")), len(parser.attr("Tdense"))
    keys = _keys(parser, sparse + dense)
    defaults = parser.inputs[len(parser.inputs) - dense :]
    # Outputs: sparse indices, sparse values, sparse shapes, dense values, ragged values.
    for key, values in zip(keys[:sparse], parser.outputs[sparse:], strict=False):
        yield Feature(key, values)
    outputs = parser.outputs[3 * sparse :]
    specs = zip(keys[sparse:], outputs, parser.attr("dense_shapes"), defaults, strict=False)
    for key, values, shape, default in specs:
        size = math.prod(dim or 1 for dim in shape or ())
        yield Feature(key, values, size, None in (shape or ()), 0 in (default.shape or ()))
    for key, values in zip(keys[sparse + dense :], outputs[dense:], strict=False):
        yield Feature(key, values)


def _keys(parser: Node, count: int) -> list[bytes]:
    """The sparse, dense and ragged keys, in that order."""
    if parser.op == "ParseSingleExample":
        return [*parser.attr("sparse_keys"), *parser.attr("dense_keys")]
    tensors = parser.inputs[2:5] if parser.op == "ParseExampleV2" else parser.inputs[2 : 2 + count]
    values = [skip_identities(tensor).value for tensor in tensors]
    return [key for value in values if value is not None for key in value.ravel().tolist()]
