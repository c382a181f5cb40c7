"""The kinds of input that columns feed: dense, sparse or ragged, and serialized `Example`s."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from opweld.backend import Arrays, Feature, Lists, TensorSpec
from opweld.traffic.lists import Cells, partition, refuse
from opweld.traffic.records import messages


@dataclass(frozen=True, eq=False)
class Need:
    """What an input, or one feature of it, takes from each row."""

    # What its column may be called, best first.
    names: Sequence[str]
    dtype: str
    # A cell holds a multiple of `step` values, up to `most`.
    step: int = 1
    most: int | None = None
    may_be_empty: bool = True
    is_required: bool = True
    # Whether text stands for a list. None leaves it to the text.
    is_list: bool | None = True

    def check(self, cells: Cells) -> None:
        lengths, step, most = cells.lengths, self.step, self.most
        if not self.may_be_empty:
            refuse(lengths == 0, "it is empty")
        if most is not None:
            refuse(lengths > most, f"it has {{}} values, and the model takes {most}", lengths)
        takes = step if step == most else f"a multiple of {step}"
        refuse(lengths % step > 0, f"it has {{}} values, and the model takes {takes}", lengths)


Found = Mapping[Need, Cells]


class Input(Protocol):
    @property
    def needs(self) -> Sequence[Need]: ...

    def feeds(self, found: Found, rows: int) -> Arrays: ...


@dataclass(frozen=True)
class Rows:
    """Where the rows lie in an input."""

    # The shape of one, if it is known. None in it is a free size.
    shape: tuple[int | None, ...] | None
    # None where the input has one value for the whole request.
    axis: int | None

    @classmethod
    def of(cls, shape: tuple[int | None, ...] | None, fixed: int | None) -> "Rows":
        """`fixed` is the batch size of a model that takes only one."""
        if shape is None:
            return cls(None, 0)
        if shape and shape[0] in (None, fixed):
            return cls(shape[1:], 0)
        if None in shape and shape[0] != 1:
            axis = shape.index(None)
            return cls(shape[:axis] + shape[axis + 1 :], axis)
        return cls(shape, None)

    def place(self, rows: NDArray[Any]) -> NDArray[Any]:
        if self.axis is None:
            return rows[0, ...]
        return np.ascontiguousarray(np.moveaxis(rows, 0, self.axis))


class Dense:
    """Lists are padded at their end, to the declared width or to the batch's longest."""

    def __init__(self, key: str, spec: TensorSpec, rows: Rows, padding: int) -> None:
        self._key, self.rows = key, rows
        self._padding = b"" if spec.dtype == "string" else padding
        shape = rows.shape
        self._size = math.prod(size for size in shape or () if size is not None)
        is_free = shape is None or None in shape
        longer = [size for size in shape or () if size != 1]
        self.need = Need(
            [key, key.removesuffix(":0"), f"{key}:0"],
            spec.dtype,
            step=max(self._size if is_free else math.prod(n or 1 for n in longer[1:]), 1),
            most=None if is_free else self._size,
            may_be_empty=spec.dtype == "string" or bool(longer),
            is_required=not spec.optional,
            is_list=None if shape is None else bool(longer),
        )
        self.needs = [self.need]

    def feeds(self, found: Found, rows: int) -> Arrays:
        if (cells := found.get(self.need)) is None:
            return {}
        width = self.need.most or max(int(cells.lengths.max()), self._size)
        shape = self._shape(cells, width)
        array = cells.padded(width, self._padding).reshape(rows, *shape)
        return {self._key: self.rows.place(array)}

    def _shape(self, cells: Cells, width: int) -> tuple[int, ...]:
        declared = self.rows.shape
        if declared is None:
            return cells.shape if cells.shape is not None else (width,) * (width > 1)
        if cells.shape is not None and TensorSpec("", "", declared).fits(cells.shape):
            return cells.shape
        free = iter([width // max(self._size, 1)])
        return tuple(next(free, 1) if size is None else size for size in declared)


class Listed:
    """A sparse or ragged value, or ids with their offsets."""

    def __init__(
        self, lists: Lists, specs: Mapping[str, TensorSpec], names: Sequence[list[str]]
    ) -> None:
        self._lists, self._specs = lists, specs
        self._inner = [[n or 1 for n in (specs[key].shape or ())[1:]] for key in lists.values]
        self.needs = [
            Need(spellings, specs[key].dtype, step=math.prod(inner))
            for key, spellings, inner in zip(lists.values, names, self._inner, strict=True)
        ]

    def lengths(self, found: Found, need: Need) -> NDArray[Any]:
        return np.asarray(found[need].lengths // need.step)

    def feeds(self, found: Found, rows: int) -> Arrays:
        lengths = self.lengths(found, self.needs[0])
        feeds = {
            key: partition(role, lengths).astype(self._specs[key].dtype)
            for key, role in self._lists.parts.items()
        }
        for key, need, inner in zip(self._lists.values, self.needs, self._inner, strict=True):
            feeds[key] = found[need].values.reshape(-1, *inner)
        return feeds


class Serialized:
    """Each row becomes an `Example`. An empty cell leaves its feature out."""

    def __init__(self, key: str, features: Sequence[Feature], rows: Rows) -> None:
        self._key, self.rows = key, rows
        self._features = {
            Need(
                [feature.name],
                feature.dtype,
                step=max(feature.size, 1),
                most=None if feature.is_list else feature.size,
                may_be_empty=feature.is_list or not feature.is_required or self._is_word(feature),
                is_required=feature.is_required and not feature.is_list,
                is_list=feature.is_list or feature.size > 1,
            ): feature
            for feature in features
        }
        self.needs = list(self._features)

    @staticmethod
    def _is_word(feature: Feature) -> bool:
        return feature.dtype == "string" and feature.size == 1 and not feature.is_list

    def feeds(self, found: Found, rows: int) -> Arrays:
        columns = []
        for need, feature in self._features.items():
            if need in found:
                cells = found[need].rows()
                if self._is_word(feature):
                    # An empty string takes the default where there is one.
                    empty = [b""] * feature.is_required
                    cells = [cell if any(cell) else empty for cell in cells]
                columns.append((feature, cells))
        shape = (rows, *(size or 1 for size in self.rows.shape or ()))
        serialized = np.array(messages().serialize(columns, rows), object)
        return {self._key: self.rows.place(serialized.reshape(shape))}
