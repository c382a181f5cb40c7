"""Makes up requests in which equal symbols get equal sizes, and indices stay inside tables."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opweld.backend import Arrays, Hints, Sample, TensorSpec
from opweld.errors import LimitError
from opweld.onnx.model import OnnxModel
from opweld.onnx.sampling.ranges import Range, Ranges

MAX_ELEMENTS = 2**26
# Batch size, size of the other symbols, and how much each further symbol adds to that. Unequal
# sizes expose mixed-up axes; equal ones suit models that need them equal without saying so.
_CHECKS = ((1, 1, 0), (2, 3, 2), (3, 3, 0), (5, 8, 0), (1, 32, 0), (4, 7, 2), (2, 64, 0), (7, 2, 0))
_TYPICAL_LENGTH = 16
_TYPICAL_IMAGE_SIDE = 64
_WORDS = (b"a", b"b", b"the quick fox", b"", "é".encode(), b"1")


class OnnxSampler:
    warnings = ()

    def __init__(self, model: OnnxModel) -> None:
        self._specs = model.signature.inputs
        self._values = {str(value.name): value for value in model.ir_model.graph.inputs}
        self._ranges = Ranges(model.ir_model)
        self._axes = {name: _axes(self._values[name], spec) for name, spec in self._specs.items()}
        symbols = [s for axes in self._axes.values() for s in axes if isinstance(s, str)]
        self._symbols = list(dict.fromkeys(symbols))
        self._batches = _batch_symbols(self._axes)

    def checks(self, signature: str) -> list[Sample]:
        samples = []
        for seed, (batch, length, spread) in enumerate(_CHECKS):
            sizes = self._sizes(batch, length, spread)
            # Every other request overrides the defaults, to show that it still can.
            names = [name for name, spec in self._specs.items() if seed % 2 or not spec.optional]
            if self._elements(names, sizes) <= MAX_ELEMENTS:
                feeds = self._feeds(names, sizes, seed, varied=seed not in (0, 3, 4))
                samples.append(Sample(signature, feeds, "generated"))
        return samples

    def hints(self, signature: str) -> dict[str, Hints]:
        return {name: Hints(rows=self._ranges.of_values(name).limit) for name in self._specs}

    def typical(self, signature: str, batch: int) -> Arrays:
        is_image = any(len(axes) == 4 and axes[1::2].count(3) for axes in self._axes.values())
        sizes = self._sizes(batch, _TYPICAL_IMAGE_SIDE if is_image else _TYPICAL_LENGTH, 0)
        names = [name for name, spec in self._specs.items() if not spec.optional]
        if (count := self._elements(names, sizes)) > MAX_ELEMENTS:
            raise LimitError(f"a request would hold {count} values; the limit is {MAX_ELEMENTS}")
        return self._feeds(names, sizes, seed=0, varied=False)

    def _sizes(self, batch: int, length: int, spread: int) -> dict[str, int]:
        others = [symbol for symbol in self._symbols if symbol not in self._batches]
        batches = [symbol for symbol in self._symbols if symbol in self._batches]
        sizes = {symbol: batch + spread * (index % 4) for index, symbol in enumerate(batches)}
        sizes |= {symbol: length + spread * (index % 4) for index, symbol in enumerate(others)}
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
        random = np.random.default_rng(seed)
        shortest = min(sizes.values(), default=1)
        feeds = {}
        for name in names:
            spec, default = self._specs[name], self._values[name].const_value
            if default is not None and not default.dtype.is_floating_point():
                # Other numbers would rarely be valid as a shape or as axes.
                feeds[name] = _default_array(default)
            else:
                shape = self._shape(name, sizes)
                feeds[name] = _draw(
                    random, spec, shape, self._ranges.of_values(name), shortest, varied
                )
        return feeds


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


def _draw(
    random: np.random.Generator,
    spec: TensorSpec,
    shape: tuple[int, ...],
    allowed: Range,
    shortest: int,
    varied: bool,
) -> NDArray[Any]:
    if spec.dtype == "string":
        words = [key.encode() for key in allowed.keys if isinstance(key, str)]
        pool = np.array([*words, *_WORDS] if varied or not words else words, object)
        return np.asarray(pool[random.integers(len(pool), size=shape)], object)
    dtype = np.dtype(spec.dtype)
    values: Any
    if keys := [key for key in allowed.keys if isinstance(key, int)]:
        values = random.choice(keys, shape)
    elif allowed.limit is not None:
        limit = min(allowed.limit, np.iinfo(dtype).max if dtype.kind in "iu" else 2**11)
        values = random.integers(limit, size=shape)
    elif allowed.is_length:
        values = random.integers(1, shortest + 1, shape)
    elif dtype.kind == "b":
        values = random.integers(2, size=shape) if varied else np.ones(shape)
    elif dtype.kind in "iu":
        # Ones are valid as a mask, a length, a count and a divisor.
        top = 128 if dtype.itemsize == 1 else random.choice([2, 2, 5])
        values = random.integers(top, size=shape) if varied else np.ones(shape)
    else:
        values = random.standard_normal(shape) if varied else random.uniform(0.05, 1, shape)
    return np.asarray(values).astype(dtype)
