"""Whole requests for a signature: dense, sparse and ragged inputs, and strings that are parsed."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.backend import Arrays, Hints, Probe, Sample, TensorSpec
from opweld.errors import LimitError
from opweld.measure.extremes import Edit, value_probes
from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.protos import tensor_named
from opweld.tf.model import Model
from opweld.tf.sampling.domains import domain_of
from opweld.tf.sampling.encodings import ENCODERS
from opweld.tf.sampling.landmarks import Landmarks
from opweld.tf.sampling.partitions import input_lists
from opweld.tf.sampling.values import Drawer, Style
from opweld.tf.sampling.warmup import read_warmup
from opweld.traffic.lists import partition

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
_SMALL, _LARGE = Style(batch=5, steps=2), Style(batch=32, steps=2)
_WILD_SHARES = (0.8, 0.1, 0.02)
_MOST_VALUES = 200_000_000


class GraphSampler:
    """Reads the graph as it is now; later passes on `model` do not affect it."""

    def __init__(self, model: Model) -> None:
        self._model = model.copy()
        assets, folder = self._model.assets, model.export.folder
        self._domain = cache(partial(domain_of, assets=assets, parsers=ENCODERS, marks=Landmarks()))
        self._roles = cache(self._find_roles)
        self._warmup, self.warnings = read_warmup(folder, model.signatures) if folder else ([], [])

    def hints(self, signature: str) -> dict[str, Hints]:
        inputs = self._model.signatures[signature].inputs
        hints = {key: self._domain(self._tensor(spec)).hints for key, spec in inputs.items()}
        sizes = [key for key, role in self._roles(signature).items() if role != "values"]
        return hints | dict.fromkeys(sizes, Hints(is_size=True))

    def checks(self, signature: str) -> list[Sample]:
        warmup = [sample for sample in self._warmup if sample.signature == signature]
        generated = []
        for seed, style in enumerate(_CHECKS):
            draw = partial(self._request, signature, style)
            # More requests in which all is missing would show nothing new.
            redraw = draw if style.missing < 1 else None
            generated.append(Sample(signature, draw(seed), "generated", redraw=redraw))
        return [*warmup, *generated, *self._probes_inside_strings(signature)]

    def typical(self, signature: str, batch: int) -> Arrays:
        return self._request(signature, Style(batch), batch)

    def _probes_inside_strings(self, signature: str) -> Iterator[Sample]:
        """The verifier makes its own probes, but cannot reach values that are serialized."""
        inputs = self._model.signatures[signature].inputs
        if not any(self._domain(self._tensor(spec)).parser for spec in inputs.values()):
            return

        def build(style: Style, edit: Edit) -> Arrays:
            return self._request(signature, replace(style, edit=edit), 0)

        yield from value_probes(signature, partial(build, _SMALL), partial(build, _LARGE))
        for seed, share in enumerate(_WILD_SHARES):
            feeds = self._request(signature, replace(_SMALL, edges=share, wild=True), seed)
            yield Sample(signature, feeds, "generated", Probe("ids outside their tables"))

    def _tensor(self, spec: TensorSpec) -> Tensor:
        return tensor_named(self._model.graph, spec.name)

    def _find_roles(self, signature: str) -> dict[str, str]:
        """The inputs that are parts of a sparse or ragged value."""
        roles: dict[str, str] = {}
        for lists in input_lists(self._model.graph, self._model.signatures[signature]):
            roles |= {**dict.fromkeys(lists.values, "values"), **lists.parts}
        return roles

    def _request(self, signature: str, style: Style, seed: int) -> Arrays:
        drawer = Drawer(np.random.default_rng(seed), style, self._domain, ENCODERS)
        roles = self._roles(signature)
        return {
            key: self._part(drawer, spec, roles[key]) if key in roles else self._dense(drawer, spec)
            for key, spec in self._model.signatures[signature].inputs.items()
            if key in roles or not (spec.optional and (spec.shape == () or style.missing))
        }

    def _dense(self, drawer: Drawer, spec: TensorSpec) -> NDArray[Any]:
        style, domain = drawer.style, self._domain(self._tensor(spec))
        rank = 0 if domain.may_be_scalar and style.steps > 1 else style.rank
        declared = spec.shape if spec.shape is not None else (None,) * rank
        if domain.parser and spec.shape is None:
            declared = () if "Single" in domain.parser.op else (None,)
        sizes = iter([style.batch, *[domain.width or style.steps] * len(declared)])
        shape = tuple(next(sizes) if size is None else size for size in declared)
        if math.prod(shape) > _MOST_VALUES:
            raise LimitError(f"a request for {spec.name!r} has more than {_MOST_VALUES:,} values")
        return drawer.draw(self._tensor(spec), shape)

    def _part(self, drawer: Drawer, spec: TensorSpec, role: str) -> NDArray[Any]:
        lengths = drawer.lengths(drawer.style.batch)
        if role == "values":
            inner = (size or 1 for size in (spec.shape or ())[1:])
            return drawer.draw(self._tensor(spec), (int(lengths.sum()), *inner))
        return partition(role, lengths).astype(spec.dtype)
