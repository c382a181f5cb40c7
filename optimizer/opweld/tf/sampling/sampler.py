"""Whole requests for a signature: dense, sparse and ragged inputs, and `tf.Example`s."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from opweld.backend import Arrays, Sample, TensorSpec
from opweld.errors import LimitError
from opweld.tf.graph.protos import tensor_named
from opweld.tf.model import Model
from opweld.tf.sampling.composites import components
from opweld.tf.sampling.domains import Domain, domain_of
from opweld.tf.sampling.examples import draw_examples
from opweld.tf.sampling.values import Style, draw, draw_lengths
from opweld.tf.sampling.warmup import read_warmup

# Sizes and ranks vary because the graph rarely says which it can take.
_CHECKS = (
    Style(batch=1),
    Style(batch=1, steps=1, rank=0),
    Style(batch=3, steps=1, rank=1),
    Style(batch=7, steps=7, longest_list=7, missing=0.3),
    Style(batch=16, steps=1, edges=0.5),
    Style(batch=9, steps=3, longest_list=3, edges=0.4, missing=0.2),
    Style(batch=4, steps=2, missing=1.0),
    Style(batch=128, missing=0.1),
    Style(batch=131, steps=4, longest_list=4),
)
_WILD = Style(batch=5, steps=2, edges=0.8, wild=True)
_MOST_WILD_INPUTS = 8
_MOST_VALUES = 200_000_000


class GraphSampler:
    """Reads the graph as it is now; later passes on `model` do not affect it."""

    def __init__(self, model: Model) -> None:
        self._model = model.copy()
        self._domain = cache(lambda tensor: domain_of(tensor, self._model.assets))
        folder = model.export.folder
        self._warmup = read_warmup(folder, model.signatures) if folder else []

    def checks(self, signature: str) -> list[Sample]:
        inputs = self._model.signatures[signature].inputs
        rng = np.random.default_rng(0)
        requests = [self._request(rng, inputs, style) for style in _CHECKS]
        requests += self._out_of_range(rng, inputs)
        warmup = [sample for sample in self._warmup if sample.signature == signature]
        return warmup + [Sample(signature, feeds, "generated") for feeds in requests]

    def typical(self, signature: str, batch: int) -> Arrays:
        inputs = self._model.signatures[signature].inputs
        return self._request(np.random.default_rng(batch), inputs, Style(batch))

    def _out_of_range(
        self, rng: np.random.Generator, inputs: Mapping[str, TensorSpec]
    ) -> Iterator[Arrays]:
        """One input at a time, or the first refusal would hide the others."""
        keys = [k for k, spec in inputs.items() if "int" in spec.dtype or self._of(spec).parser]
        for key in keys[:: 1 + len(keys) // _MOST_WILD_INPUTS]:
            tame = self._request(rng, inputs, replace(_WILD, edges=0.0))
            if key in tame and not components(self._model.graph, key, inputs):
                yield tame | {key: self._dense(rng, inputs[key], _WILD)}

    def _of(self, spec: TensorSpec) -> Domain:
        return self._domain(tensor_named(self._model.graph, spec.name))

    def _request(
        self, rng: np.random.Generator, inputs: Mapping[str, TensorSpec], style: Style
    ) -> Arrays:
        # All lists in a request share their lengths, so that ids and weights line up.
        lengths = draw_lengths(rng, style.batch, style)
        feeds: Arrays = {}
        for key, spec in inputs.items():
            if key not in feeds:
                feeds |= self._list_input(rng, key, inputs, lengths, style)
            if key not in feeds and not (spec.optional and (spec.shape == () or style.missing)):
                feeds[key] = self._dense(rng, spec, style)
        return {key: feeds[key] for key in inputs if key in feeds}

    def _dense(self, rng: np.random.Generator, spec: TensorSpec, style: Style) -> NDArray[Any]:
        domain = self._of(spec)
        rank = 0 if domain.may_be_scalar and style.steps > 1 else style.rank
        declared = spec.shape if spec.shape is not None else (None,) * rank
        if domain.parser and spec.shape is None:
            declared = () if domain.parser.op == "ParseSingleExample" else (None,)
        sizes = iter([style.batch, *[domain.width or style.steps] * len(declared)])
        shape = tuple(next(sizes) if size is None else size for size in declared)
        if math.prod(shape) > _MOST_VALUES:
            raise LimitError(f"a request for {spec.name!r} has more than {_MOST_VALUES:,} values")
        if domain.parser:
            examples = draw_examples(rng, domain.parser, self._domain, math.prod(shape), style)
            return np.array(examples, object).reshape(shape)
        return draw(rng, domain, tf.as_dtype(spec.dtype), shape, style)

    def _list_input(
        self,
        rng: np.random.Generator,
        key: str,
        inputs: Mapping[str, TensorSpec],
        lengths: NDArray[Any],
        style: Style,
    ) -> Arrays:
        """All components of the sparse or ragged input that `key` belongs to, if it does."""
        parts = components(self._model.graph, key, inputs)
        if not parts:
            return {}
        spec = inputs[parts["values"]]
        shape = (int(lengths.sum()), *(size or 1 for size in (spec.shape or ())[1:]))
        splits = np.concatenate([[0], lengths.cumsum()])
        rows = np.repeat(np.arange(len(lengths)), lengths)
        arrays = {
            "values": draw(rng, self._of(spec), tf.as_dtype(spec.dtype), shape, style),
            "row_splits": splits,
            "indices": np.stack([rows, np.arange(len(rows)) - splits[rows]], axis=1),
            "dense_shape": np.array([len(lengths), max(1, lengths.max())]),
        }
        return {
            name: arrays[role] if role == "values" else arrays[role].astype(inputs[name].dtype)
            for role, name in parts.items()
        }
