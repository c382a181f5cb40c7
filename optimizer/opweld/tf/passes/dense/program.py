"""Builds the steps of one `OpweldDense`. docs/kernels.md says what each step computes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.weights import Weight

# Beyond this many values an example does not fit the cache, and is worth several threads.
MAX_WIDTH = 1 << 18
_MAX_RUNS = 1 << 14
_MAX_GROUPS = 64


class UnsupportedError(Exception):
    """An op cannot be part of a program. The message says why."""


def need(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


@dataclass(eq=False)
class Step:
    name: str
    operands: tuple["Step", ...]
    parameters: tuple[int, ...]
    width: int
    # For a constant: a row for each group, or one for all. A weight is read where it lies.
    source: NDArray[np.float32] | Weight | None = None

    @property
    def multiply_adds(self) -> int:
        depth_at = {"matmul": 0, "product": 1}.get(self.name)
        return 0 if depth_at is None else self.width * self.parameters[depth_at]


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that a step holds. `index` has the tensor's shape, with 1 for each batch dimension,
    and says where in the step's row each element is. So rearranging a value costs nothing."""

    step: Step
    index: NDArray[np.int64]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape

    def viewed(self, rearrange: Callable[[NDArray[np.int64]], Any]) -> "Value":
        return Value(self.step, rearrange(self.index))

    def reshaped(self, shape: Sequence[int]) -> "Value":
        return Value(self.step, self.index.reshape(shape))


Operand = Value | Weight | NDArray[Any] | float


@dataclass(frozen=True)
class Lowering:
    """How to compute a tensor. `apply` takes a `Program`, and a value or weight per operand."""

    operands: Sequence[Tensor]
    apply: Callable[..., Value]
    # The shape that the op demands of its first operand, where inference may know less.
    first_shape: tuple[int | None, ...] | None = None


class Program:
    """The first `batch_rank` axes of each value count examples. The other axes have fixed sizes."""

    def __init__(self, batch_rank: int) -> None:
        self.batch_rank = batch_rank
        self.inputs: list[Tensor] = []
        # How many slices along the first axis have constants of their own.
        self.groups = 1
        self._steps: dict[object, Step] = {}

    @property
    def steps(self) -> list[Step]:
        return list(self._steps.values())

    def input(self, tensor: Tensor, inner: Sequence[int]) -> Value:
        self.inputs.append(tensor)
        shape = (*[1] * self.batch_rank, *inner)
        return self.emit("input", [], [len(self.inputs) - 1, *inner], shape)

    def emit(
        self,
        name: str,
        operands: Sequence[Value | Step],
        parameters: Sequence[int],
        shape: Sequence[int],
    ) -> Value:
        width = math.prod(shape)
        need(0 < width <= MAX_WIDTH, f"an example has {width} values")
        steps = tuple(self.stored(o) if isinstance(o, Value) else o for o in operands)
        key = (name, steps, tuple(map(int, parameters)))
        step = self._steps.setdefault(key, Step(*key, width))
        return Value(step, np.arange(width).reshape(shape))

    def stored(self, value: Value) -> Step:
        """A step whose row is the value's elements, in order."""
        index = value.index.ravel()
        if np.array_equal(index, np.arange(value.step.width)):
            return value.step
        length, stride = _runs(index)
        need(index.size // length <= _MAX_RUNS, "a rearrangement is too irregular")
        parameters = [length, stride, *index[::length]]
        return self.emit("gather", [value.step], parameters, value.shape).step

    def constant(self, source: NDArray[Any] | Weight, groups: int = 1) -> Step:
        if groups > 1:
            need(groups <= _MAX_GROUPS, "a constant differs from example to example")
            self.groups = groups
        width = math.prod(source.shape) // groups
        if isinstance(source, Weight):
            key: object = (source.source, groups)
        else:
            source = source.astype(np.float32).reshape(groups, width)
            key = (source.tobytes(), groups)
        return self._steps.setdefault(key, Step("constant", (), (groups,), width, source))

    def map(self, name: str, *operands: Operand) -> Value:
        """An element-wise function, which broadcasts as TensorFlow does."""
        ranks = {len(o.shape) for o in operands if isinstance(o, Value)}
        shapes = [getattr(o, "shape", ()) for o in operands]
        need(ranks == {max(map(len, shapes))}, "it broadcasts across the batch")
        full = np.broadcast_shapes(*shapes)
        need(math.prod(full[1 : self.batch_rank]) == 1, "it broadcasts across the batch")
        need(0 < full[0] <= _MAX_GROUPS, "a constant differs from example to example")
        shape = (1, *full[1:])
        need(math.prod(shape) <= MAX_WIDTH, f"an example has {math.prod(shape)} values")
        aligned = [
            o.viewed(lambda index: np.broadcast_to(index, shape))
            if isinstance(o, Value)
            else self._repeating(o.load() if isinstance(o, Weight) else np.asarray(o), shape)
            for o in operands
        ]
        return self.emit(name, aligned, [], shape)

    def same_batch(self, values: Sequence[Value]) -> None:
        """Fails a request in which the batch dimensions of these values would broadcast."""
        steps = list(dict.fromkeys(value.step for value in values))
        if len(steps) > 1:
            self.emit("same_batch", steps, [], [1])

    def inner_axis(self, axis: int, rank: int) -> int:
        need(-rank <= axis < rank and axis % rank >= self.batch_rank, "it works across the batch")
        return axis % rank

    def _repeating(self, array: NDArray[Any], shape: tuple[int, ...]) -> Step:
        """The constant's shortest part that, repeated, fills an example of `shape`."""
        array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
        first = next((axis for axis in range(1, len(shape)) if array.shape[axis] > 1), len(shape))
        period = (len(array), *array.shape[1:first], *shape[first:])
        return self.constant(np.broadcast_to(array, period), groups=len(array))


def values_only(*operands: Operand) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    need(len(values) == len(operands), "an operand is constant")
    return values


def _runs(index: NDArray[np.int64]) -> tuple[int, int]:
    """The length and stride of the longest equal runs into which `index` falls."""
    strides = np.diff(index)
    if not strides.size or strides[0] < 0:
        return 1, 1
    breaks = np.flatnonzero(strides != strides[0]) + 1
    return math.gcd(index.size, *breaks.tolist()), int(strides[0])
