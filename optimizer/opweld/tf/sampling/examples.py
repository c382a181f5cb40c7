"""Serialized `tf.Example`s and `tf.SequenceExample`s that fit the graph's own parser."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from opweld.tf.graph import opdefs
from opweld.tf.graph.nodes import Node, Tensor, skip_identities
from opweld.tf.sampling.values import Drawer

VALUE_LISTS = {tf.string: "bytes_list", tf.int64: "int64_list", tf.float32: "float_list"}


@dataclass(frozen=True)
class Feature:
    key: str
    values: Tensor  # The parser's output.
    size: int = 1
    is_list: bool = True  # Any multiple of `size` will do.
    is_required: bool = False


def examples(drawer: Drawer, parser: Node, count: int) -> list[bytes]:
    messages = [tf.train.Example() for _ in range(count)]
    _fill(drawer, parsed_features(parser, ""), [message.features for message in messages])
    return [message.SerializeToString(deterministic=True) for message in messages]


def sequence_examples(drawer: Drawer, parser: Node, count: int) -> list[bytes]:
    messages = [tf.train.SequenceExample() for _ in range(count)]
    _fill(drawer, parsed_features(parser, "context_"), [message.context for message in messages])
    steps = drawer.lengths(count, drawer.style.steps)
    for feature in parsed_features(parser, "feature_list_"):
        # A list of floats in a step is a numeric column, which takes exactly one.
        varies = feature.is_list and not feature.values.dtype.is_floating
        total = int(steps.sum())
        sizes = drawer.lengths(total).clip(1) if varies else np.full(total, feature.size)
        cells = iter(_rows(drawer, feature, sizes))
        for message, length in zip(messages, steps, strict=True):
            entries = message.feature_lists.feature_list[feature.key]
            entries.SetInParent()
            for cell in islice(cells, length):
                getattr(entries.feature.add(), VALUE_LISTS[feature.values.dtype]).value.extend(cell)
    return [message.SerializeToString(deterministic=True) for message in messages]


def _fill(drawer: Drawer, features: Iterator[Feature], holders: Sequence[Any]) -> None:
    lengths = drawer.lengths(len(holders))
    for feature in features:
        present = feature.is_required | (drawer.rng.random(len(holders)) >= drawer.style.missing)
        sizes = feature.size * (lengths if feature.is_list else present)
        for holder, row in zip(holders, _rows(drawer, feature, sizes), strict=True):
            if row:
                getattr(
                    holder.feature[feature.key], VALUE_LISTS[feature.values.dtype]
                ).value.extend(row)


def _rows(drawer: Drawer, feature: Feature, sizes: NDArray[Any]) -> list[list[Any]]:
    shape = (int(sizes.sum()) // max(feature.size, 1), feature.size)
    values = iter(drawer.draw(feature.values, shape).ravel().tolist())
    return [list(islice(values, size)) for size in sizes]


def parsed_features(parser: Node, prefix: str) -> Iterator[Feature]:
    """Every parser op names its arguments alike: `context_dense_keys`, `sparse_values`."""
    definition = opdefs.definition(parser.op)
    inputs = _by_argument(parser, definition.input_arg, parser.inputs)
    outputs = _by_argument(parser, definition.output_arg, parser.outputs)
    for kind in ("sparse", "dense", "ragged"):
        name = prefix + kind
        keys = parser.attr(f"{name}_keys") if f"{name}_keys" in parser.attrs else []
        constants = (skip_identities(tensor).value for tensor in inputs.get(f"{name}_keys", ()))
        keys += [key for value in constants if value is not None for key in value.ravel().tolist()]
        defaults = inputs.get(f"{name}_defaults")
        for at, (key, values) in enumerate(
            zip(keys, outputs.get(f"{name}_values", ()), strict=False)
        ):
            text = key.decode(errors="replace")
            if kind != "dense":
                yield Feature(text, values)
                continue
            shape = (parser.attr(f"{name}_shapes")[at:] or [()])[0] or ()
            required = not defaults or 0 in (defaults[at].shape or ())
            yield Feature(text, values, math.prod(n or 1 for n in shape), None in shape, required)


def _by_argument(node: Node, arguments: Any, tensors: Sequence[Tensor]) -> dict[str, list[Tensor]]:
    rest = iter(tensors)
    return {a.name: list(islice(rest, len(opdefs.arg_dtypes(a, node.attrs)))) for a in arguments}
