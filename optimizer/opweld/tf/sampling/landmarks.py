"""The input values at which an output jumps, or at which a constant cancels.

They are found at the op that has them, and taken back through the arithmetic in front of it:
`Bucketize((x - 18) / 82)` with a boundary at 0.5 has one at x = 59.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.weights import weight_of
from opweld.tf.sampling.flow import carried, picked_columns, readers

_Values = NDArray[np.float64]
_Inverse = Callable[[_Values], _Values]

_DEEPEST = 48
_MOST_MARKS = 64
_WIDEST = 4096
_COMPARISONS = ("Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual")
_WHOLE_NUMBERS = (-1, 0, 1, 2, 3, 5, 7, 10)
_JUMPS = {
    "Ceil": _WHOLE_NUMBERS,
    "Floor": _WHOLE_NUMBERS,
    "Rint": (-0.5, 0.5, 1.5, 2.5, 6.5),
    "Round": (-0.5, 0.5, 1.5, 2.5, 6.5),
    "Sign": (0,),
}
_UNARY_INVERSES: dict[str, _Inverse] = {
    "Abs": np.positive,
    "Exp": np.log,
    "Log": np.exp,
    "Log1p": np.expm1,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Relu": np.positive,
    "Sigmoid": lambda y: np.log(y / (1 - y)),
    "Sqrt": np.square,
    "Square": np.sqrt,
    "Tanh": np.arctanh,
}


@dataclass(frozen=True)
class Mark:
    # A scalar, or one for each column with NaN where a column has none.
    values: _Values
    # Whether it is known to cancel a constant in just these columns.
    cancels: bool = False


class Landmarks:
    def __init__(self) -> None:
        self._known: dict[Tensor, list[Mark]] = {}

    def of(self, tensor: Tensor, depth: int = 0) -> list[Mark]:
        if depth > _DEEPEST:
            return []
        if tensor not in self._known:
            with np.errstate(all="ignore"):
                found = [m for use in readers(tensor) for m in self._at(*use, depth + 1)]
            usable = (mark for mark in found if np.isfinite(mark.values).any())
            marks = list({(m.values.tobytes(), m.cancels): m for m in usable}.values())
            self._known[tensor] = marks[:: 1 + len(marks) // _MOST_MARKS]
        return self._known[tensor]

    def _at(self, user: Node, position: int, depth: int) -> Iterator[Mark]:
        yield from (Mark(np.asarray(jump, float)) for jump in _jumps(user, position))
        for onward in carried(user, position):
            yield from (_realigned(m, user, position, onward) for m in self.of(onward, depth))
        if user.inputs[position].dtype.is_floating and (inverse := _inverse(user, position)):
            zero = [Mark(np.zeros(()), True)] * (user.op in ("Add", "AddV2", "Sub"))
            width = _width(user.inputs[position])
            for mark in [*zero, *self.of(user[0], depth)]:
                values = np.asarray(inverse(mark.values))
                yield Mark(values, mark.cancels and values.size in (1, width))


def _width(tensor: Tensor) -> int | None:
    return (tensor.shape or (None,))[-1]


def _constant(tensor: Tensor) -> _Values | None:
    weight = weight_of(tensor)
    if not weight or not (weight.dtype.is_floating or weight.dtype.is_integer):
        return None
    size = math.prod(weight.shape)
    if not 0 < size <= _WIDEST or (weight.shape and size != weight.shape[-1]):
        return None
    return weight.load().astype(float).reshape(-1 if size > 1 else ())


def _jumps(user: Node, position: int) -> Any:
    if user.op == "Bucketize":
        return user.attr("boundaries")
    if user.op == "Cast" and user.inputs[0].dtype.is_floating and not user[0].dtype.is_floating:
        return _WHOLE_NUMBERS
    if user.op in ("LowerBound", "UpperBound") and position == 1:
        boundaries = _constant(user.inputs[0])
        return () if boundaries is None else boundaries.ravel()
    if user.op in (*_COMPARISONS, "FloorDiv", "FloorMod"):
        other = _constant(user.inputs[1 - position])
        multiples = (1,) if user.op in _COMPARISONS else (1, 2, 3, 7)
        return () if other is None else [other * multiple for multiple in multiples]
    return _JUMPS.get(user.op, ())


def _inverse(user: Node, position: int) -> _Inverse | None:
    if user.op not in ("Add", "AddV2", "Sub", "Mul", "RealDiv", "DivNoNan"):
        return _UNARY_INVERSES.get(user.op)
    constant = _constant(user.inputs[1 - position])
    if constant is None:
        return None
    match user.op, position:
        case (("Add" | "AddV2"), _):
            return lambda y: _fitted(y, constant) - constant
        case "Sub", _:
            return lambda y: constant + _fitted(y, constant) * (-1 if position else 1)
        case "Mul", _:
            return lambda y: _fitted(y, constant) / constant
    return lambda y: (
        constant / _fitted(y, constant) if position else _fitted(y, constant) * constant
    )


def _fitted(values: _Values, constant: _Values) -> _Values:
    return values if 1 in (values.size, constant.size) else np.resize(values, constant.shape)


def _realigned(mark: Mark, user: Node, position: int, onward: Tensor) -> Mark:
    """The mark of `onward`, for the columns of the input that it comes from."""
    width, values = _width(user.inputs[position]), mark.values
    if user.op in ("ConcatV2", "Pack") and values.size > 1:
        parts = user.inputs[:-1] if user.op == "ConcatV2" else user.inputs
        widths = [(_width(part) or 0) if user.op == "ConcatV2" else 1 for part in parts]
        if sum(widths) == values.size:
            return replace(mark, values=values[sum(widths[:position]) :][: widths[position]])
    columns = picked_columns(onward, width) if width and width <= _WIDEST else None
    if width and columns and values.size in (1, len(columns)):
        spread = np.full(width, np.nan)
        spread[columns] = values
        return replace(mark, values=spread)
    picks = user.op in ("Gather", "GatherV2", "Slice", "StridedSlice") and (width or 1) > 1
    return replace(mark, cancels=mark.cancels and values.size in (1, width) and not picks)
