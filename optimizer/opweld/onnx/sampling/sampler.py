"""Makes up requests in which equal symbols get equal sizes, and indices stay inside tables."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opweld.backend import Arrays, Hints, Sample, TensorSpec
from opweld.errors import LimitError
from opweld.onnx.model import OnnxModel
from opweld.onnx.sampling.drawing import Drawing
from opweld.onnx.sampling.ranges import Ranges

MAX_ELEMENTS = 2**26
# Batch size, size of the other symbols, and how much each further symbol adds to that. Unequal
# sizes expose mixed-up axes; equal ones suit models that need them equal without saying so.
_CHECKS = ((1, 1, 0), (2, 3, 2), (3, 3, 0), (5, 8, 0), (1, 32, 0), (4, 7, 2), (2, 64, 0), (7, 2, 0))
_TYPICAL_LENGTH = 16
_TYPICAL_BAG = 3
_TYPICAL_IMAGE_SIDE = 64


class OnnxSampler:
    warnings = ()

    def __init__(self, model: OnnxModel) -> None:
        self._specs = model.signature.inputs
        self._values = {str(value.name): value for value in model.ir_model.graph.inputs}
        self._ranges = Ranges(model.ir_model)
        self._axes = {name: _axes(self._values[name], spec) for name, spec in self._specs.items()}
        for weights, ids in self._ranges.as_long_as.items():
            if len(self._axes[weights]) == len(self._axes[ids]):
                self._axes[weights] = self._axes[ids]
        symbols = [s for axes in self._axes.values() for s in axes if isinstance(s, str)]
        self._symbols = list(dict.fromkeys(symbols))
        cuts = self._ranges.offsets
        bags = {symbol for name in cuts for symbol in self._axes[name]}
        self._entries = {s for cut in cuts.values() for s in self._axes[cut.ids]} - bags
        self._batches = _batch_symbols(self._axes) - self._entries

    def checks(self, signature: str) -> list[Sample]:
        samples, checks = [], list(_CHECKS)
        if batch := self._ranges.stale_batch():
            # The runtime may refuse any other.
            checks += [(batch, length, 0) for _, length, _ in _CHECKS[:4]]
        for seed, (batch, length, spread) in enumerate(checks):
            sizes = self._sizes(batch, length, spread)
            # Every other request overrides the defaults, to show that it still can.
            names = [name for name, spec in self._specs.items() if seed % 2 or not spec.optional]
            if self._elements(names, sizes) <= MAX_ELEMENTS:
                feeds = self._feeds(names, sizes, seed, varied=seed not in (0, 3, 4))
                samples.append(Sample(signature, feeds, "generated"))
        return samples

    def hints(self, signature: str) -> dict[str, Hints]:
        return {name: self._hints(name) for name in self._specs}

    def typical(self, signature: str, batch: int) -> Arrays:
        is_image = any(len(axes) == 4 and axes[1::2].count(3) for axes in self._axes.values())
        sizes = self._sizes(batch, _TYPICAL_IMAGE_SIDE if is_image else _TYPICAL_LENGTH, 0)
        names = [name for name, spec in self._specs.items() if not spec.optional]
        if (count := self._elements(names, sizes)) > MAX_ELEMENTS:
            raise LimitError(f"a request would hold {count} values; the limit is {MAX_ELEMENTS}")
        return self._feeds(names, sizes, seed=0, varied=False)

    def _hints(self, name: str) -> Hints:
        parts, cut = self._ranges.of_values(name), self._ranges.offsets.get(name)

        def spread(columns: tuple[int, ...] | None, number: float) -> NDArray[Any]:
            """Other columns get a number that is valid as an id and as a length."""
            if columns is None:
                return np.array(number)
            return np.where(np.isin(np.arange(int(self._axes[name][1])), columns), number, 1)

        return Hints(
            thresholds=[spread(c, n) for c, found in parts.items() for n in found.thresholds],
            zeros=[spread(c, n) for c, found in parts.items() for n in found.zeros],
            rows=min((found.limit for found in parts.values() if found.limit), default=None),
            is_key=bool(parts[None].keys),
            # One closed offset makes no bag, and `Concat` then leaves its result unwritten.
            least_rows=2 if cut and cut.closed and not cut.are_lengths else 1,
            is_size=any(found.is_size for found in parts.values()),
        )

    def _sizes(self, batch: int, length: int, spread: int) -> dict[str, int]:
        others = [symbol for symbol in self._symbols if symbol not in self._batches]
        batches = [symbol for symbol in self._symbols if symbol in self._batches]
        sizes = {symbol: batch + spread * (index % 4) for index, symbol in enumerate(batches)}
        sizes |= {symbol: length + spread * (index % 4) for index, symbol in enumerate(others)}
        sizes |= {s: batch * _TYPICAL_BAG + spread for s in others if s in self._entries}
        for name, cut in self._ranges.offsets.items():
            users = sum(
                self._axes[name][0] in axes
                for n, axes in self._axes.items()
                if n not in self._ranges.offsets
            )
            if isinstance(own := self._axes[name][0], str) and not users:
                sizes[own] = batch + (cut.closed and not cut.are_lengths)
        for name, axes in self._axes.items():
            for axis, symbol in enumerate(axes):
                if isinstance(symbol, str):
                    least, most = self._ranges.of_size(self._values[name], axis)
                    sizes[symbol] = least or min(sizes[symbol], most or sizes[symbol])
        # Decoders declare sums, such as "past_length + 1".
        for symbol in others:
            if len(terms := [term.strip() for term in symbol.split("+")]) > 1:
                sizes[symbol] = sum(
                    int(t) if t.isdecimal() else sizes.get(t, length) for t in terms
                )
        return sizes

    def _shape(self, name: str, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self._axes[name])

    def _elements(self, names: list[str], sizes: Mapping[str, int]) -> int:
        return sum(math.prod(self._shape(name, sizes)) for name in names)

    def _feeds(self, names: list[str], sizes: Mapping[str, int], seed: int, varied: bool) -> Arrays:
        drawing = Drawing(seed, varied, shortest=min(sizes.values(), default=1))
        feeds = {}
        for name in names:
            default = self._values[name].const_value
            if default is not None and not default.dtype.is_floating_point():
                # Other numbers would rarely be valid as a shape or as axes.
                feeds[name] = _default_array(default)
            else:
                feeds[name] = self._draw(name, sizes, drawing)
        return feeds

    def _draw(self, name: str, sizes: Mapping[str, int], drawing: Drawing) -> NDArray[Any]:
        shape, dtype = self._shape(name, sizes), self._specs[name].dtype
        if (cut := self._ranges.offsets.get(name)) and len(shape) == 1:
            return drawing.offsets(cut, shape[0], math.prod(self._shape(cut.ids, sizes))).astype(
                dtype
            )
        (_, whole), *parts = self._ranges.of_values(name).items()
        values = drawing.values(dtype, shape, whole)
        # The narrowest range goes last, since columns may be in several parts.
        for columns, found in sorted(parts, key=lambda part: -(part[1].limit or 2**63)):
            if found.limit or found.keys or found.is_length:
                limits = [limit for limit in (found.limit, whole.limit) if limit]
                allowed = replace(found, limit=min(limits, default=None))
                values[:, columns] = drawing.values(dtype, (shape[0], len(columns or ())), allowed)
        return values


def _axes(value: ir.Value, spec: TensorSpec) -> list[int | str]:
    """An input's sizes and symbols. Unnamed dimensions go by their position."""
    if value.const_value is not None:
        return list(value.const_value.shape.numpy())
    shape = (None,) if spec.shape is None else spec.shape
    declared = list(value.shape or ())
    names = [None] * (len(shape) - len(declared)) + [getattr(d, "value", None) for d in declared]
    return [
        size if size is not None else name if name and name != "?" else f"axis {axis}"
        for axis, (size, name) in enumerate(zip(shape, names, strict=True))
    ]


def _batch_symbols(axes: Mapping[str, list[int | str]]) -> set[str]:
    """Those that say so, or else the leading ones."""
    symbols = {s for shape in axes.values() for s in shape if isinstance(s, str)}
    leading = {s for shape in axes.values() for s in shape[:1] if isinstance(s, str)}
    return {symbol for symbol in symbols if "batch" in symbol.lower()} or leading


def _default_array(default: ir.TensorProtocol) -> NDArray[Any]:
    return np.array(default.numpy(), object if default.dtype == ir.DataType.STRING else None)
