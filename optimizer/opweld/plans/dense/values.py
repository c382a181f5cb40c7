"""Tensors as views of steps, so that rearranging one costs nothing until a step reads it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.plans.dense.program import BATCH, KEYS, MAX_WIDTH, ROWS, Load, Program, Step
from opweld.plans.dense.terms import need
from opweld.plans.sizes import Dim, Symbolic

ACROSS = "it works across the examples of a batch"
ALONG = "it rearranges a sequence of unknown length"
_MAX_RUNS = 1 << 14
_SWAPPED = {BATCH: BATCH, ROWS: KEYS, KEYS: ROWS}

Index = NDArray[np.int64]


@dataclass(frozen=True)
class Axis:
    """What an axis counts besides its fixed size. `[B, 26, 16]` reshaped to `[26 B, 16]` has BATCH
    and 26 on one axis. The fixed part varies fastest, unless it is `outer`, or but for a factor
    that lies `between` two roles."""

    roles: tuple[int, ...] = ()
    outer: bool = False
    between: int = 1

    def layout(self, size: int) -> tuple[int, ...]:
        """Its roles and fixed sizes, the slowest first."""
        if self.outer:
            return (size, *self.roles)
        return (*self.roles[:1], self.between, *self.roles[1:], size // self.between)


FIXED = Axis()


@dataclass(frozen=True, eq=False)
class Value:
    """`index` has each axis's fixed size, and says where in the step's width each element is.
    A value may count a sequence that its step does not: it is then the same all along it."""

    step: Step
    index: Index
    axes: tuple[Axis, ...]
    rows: int = 0
    keys: int = 0
    # The loads that decide its batch size.
    batch: frozenset[int] = frozenset()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def roles(self) -> list[int]:
        return [role for axis in self.axes for role in axis.roles]

    @property
    def is_constant(self) -> bool:
        return self.step.name == "constant"

    @property
    def array(self) -> NDArray[Any]:
        """A constant's elements."""
        return np.asarray(self.step.source[self.index])

    def sequence(self, role: int) -> int:
        return {BATCH: 0, ROWS: self.rows, KEYS: self.keys}[role]

    def dims(self) -> list[Dim]:
        """The shape. An unknown is the number of a sequence, or 0 for the batch."""
        return [
            Symbolic(tuple(sorted(map(self.sequence, axis.roles))), size) if axis.roles else size
            for axis, size in zip(self.axes, self.shape, strict=True)
        ]

    def at(self, axis: int) -> int:
        need(-self.rank <= axis < self.rank, "an axis is out of range")
        return axis % self.rank

    def fixed_axis(self, axis: int) -> int:
        roles = self.axes[self.at(axis)].roles
        need(not roles, ACROSS if BATCH in roles else ALONG)
        return self.at(axis)

    def viewed(self, index: Any, axes: Sequence[Axis] | None = None) -> "Value":
        index = np.asarray(index)
        kept = (self.axes if axes is None else axes, index.shape)
        axes = [replace(a, outer=a.outer and size > 1) for a, size in zip(*kept, strict=True)]
        roles = [role for axis in axes for role in axis.roles]
        rows, keys = self.rows * (ROWS in roles), self.keys * (KEYS in roles)
        return Value(self.step, index, tuple(axes), rows, keys, self.batch)

    def transposed(self, order: Sequence[int]) -> "Value":
        return self.viewed(self.index.transpose(order), [self.axes[at] for at in order])

    def expanded(self, at: int) -> "Value":
        return self.viewed(
            np.expand_dims(self.index, at), [*self.axes[:at], FIXED, *self.axes[at:]]
        )

    def holding(self, step: Step, shape: Sequence[int] | None = None) -> "Value":
        """A value with these axes, whose elements are the step's, in order."""
        index = np.arange(step.width).reshape(self.shape if shape is None else shape)
        return replace(self, step=step).viewed(index)


def constant(p: Program, array: Any) -> Value:
    array = np.asarray(array)
    return Value(
        p.constant(array), np.arange(array.size).reshape(array.shape), (FIXED,) * array.ndim
    )


def loaded(p: Program, load: Load, is_small: bool = False) -> Value:
    batch = frozenset([len(p.loads)] if BATCH in load.layout else [])
    step = p.load(load, is_small)
    index = np.arange(step.width).reshape([max(size, 1) for size in load.layout])
    axes = tuple(Axis((size,)) if size < 0 else FIXED for size in load.layout)
    return Value(step, index, axes, load.rows, load.keys, batch)


def flipped(p: Program, x: Value) -> Value:
    axes = tuple(replace(a, roles=tuple(_SWAPPED[role] for role in a.roles)) for a in x.axes)
    return Value(p.flipped(x.step), x.index, axes, x.keys, x.rows, x.batch)


def unkeyed(p: Program, x: Value) -> Value:
    """`x` with each position's values side by side, as most steps need them."""
    if x.keys and not x.rows:
        return flipped(p, x)
    need(not x.step.keys, "it mixes the heads of attention scores of unknown length")
    return x


def stored(p: Program, x: Value, rows: int | None = None, keys: int | None = None) -> Step:
    """A step whose width is the value's elements, in order, along its own or these sequences."""
    step, index = x.step, x.index.ravel()
    need(step.name not in ("sizes", "offsets"), "it computes with the size of the batch")
    if x.is_constant:
        step = p.constant(x.array)
    elif not np.array_equal(index, np.arange(step.width)):
        length, stride = _runs(index)
        need(index.size // length <= _MAX_RUNS, "it shuffles too many separate values")
        step = p.emit("gather", [step], [length, stride, *index[::length]], index.size)
    return p.spread(step, x.rows if rows is None else rows, x.keys if keys is None else keys)


def _runs(index: Index) -> tuple[int, int]:
    """The length and stride of the longest equal runs into which `index` falls."""
    strides = np.diff(index)
    if not strides.size or strides[0] < 0:
        return 1, 1
    breaks = np.flatnonzero(strides != strides[0]) + 1
    return math.gcd(index.size, *breaks.tolist()), int(strides[0])


def is_uniform(array: NDArray[Any], axis: int) -> bool:
    return array.shape[axis] == 1 or bool((array == array.take([0], axis)).all())


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    need(math.prod(shape) <= MAX_WIDTH, f"an example has {math.prod(shape):,} values here")
    return x.viewed(np.broadcast_to(x.index, shape))


def aligned(p: Program, values: Sequence[Value], key_axis: int | None = None) -> list[Value]:
    """The values with the same axes and sequences. Their fixed sizes are left to broadcast."""
    rank = max(value.rank for value in values)
    padded = []
    for value in values:
        while value.rank < rank:
            value = value.expanded(0)
        padded.append(value)
    values = _oriented(p, [_as_pairs(p, value, padded) for value in padded], key_axis)

    axes, sizes, sequences = [FIXED] * rank, [0] * rank, {ROWS: 0, KEYS: 0}
    for value in sorted(values, key=lambda value: value.is_constant):
        for at, axis in enumerate(value.axes):
            # A constant that is the same along an axis fits it in any order.
            adapts = axis.roles == axes[at].roles and value.is_constant
            if adapts and value.shape[at] == sizes[at] and is_uniform(value.array, at):
                continue
            if axis.roles:
                agrees = (axes[at], sizes[at]) in ((FIXED, 0), (axis, value.shape[at]))
                need(agrees, ACROSS if BATCH in axis.roles + axes[at].roles else ALONG)
                axes[at], sizes[at] = axis, value.shape[at]
        for role in (role for role in sequences if value.sequence(role)):
            sequences[role] = sequences[role] or value.sequence(role)
            p.same_length(sequences[role], value.sequence(role))
    roles = [role for axis in axes for role in axis.roles]
    need(len(set(roles)) == len(roles), ACROSS)
    if any(BATCH in a.roles and (n > 1 or a.roles[1:]) for a, n in zip(axes, sizes, strict=True)):
        # Only a batch that has an axis to itself can broadcast.
        for_each_pair(values, lambda x, y: p.same_batch(x.batch, y.batch))

    rows, keys = sequences[ROWS], sequences[KEYS]
    values = [_along(p, value, axes, sizes, rows, keys) for value in values]
    batch = frozenset[int]().union(*(value.batch for value in values))
    return [Value(value.step, value.index, tuple(axes), rows, keys, batch) for value in values]


def for_each_pair(values: Sequence[Value], relate: Callable[[Value, Value], None]) -> None:
    """Relates the first value that has a batch to each of the others that do."""
    batched = [value for value in values if value.batch]
    for other in batched[1:]:
        relate(batched[0], other)


def _as_pairs(p: Program, x: Value, others: Sequence[Value]) -> Value:
    """A square constant that meets a sequence's mask is a mask of pairs, such as a causal one."""
    square = [at for at, size in enumerate(x.shape) if size > 1]
    if not x.is_constant or x.roles or len(square) != 2:
        return x
    for mask in (other for other in others if other.rows and other.index.size == 1):
        sizes = {p.size_of(mask.rows), *(x.shape[at] for at in square)}
        if len(sizes) == 1 and any(mask.axes[at].roles == (ROWS,) for at in square):
            return table(p, x, dict(zip(square, (ROWS, KEYS), strict=True)), mask.rows, mask.rows)
    return x


def _oriented(p: Program, values: list[Value], key_axis: int | None) -> list[Value]:
    """Flips values until all agree on which axis counts keys."""

    def places(value: Value, *roles: int) -> list[int]:
        return [at for at, axis in enumerate(value.axes) for role in axis.roles if role in roles]

    counted = sorted({at for value in values for at in places(value, ROWS, KEYS)})
    need(len(counted) <= 2, "it has more than two axes of unknown length besides the batch")
    if key_axis is None and len(counted) == 2:
        pairs = [value for value in values if value.step.rows and value.step.keys]
        key_axis = places(pairs[0], KEYS)[0] if pairs else counted[1]
    return [
        flipped(p, value)
        if key_axis in places(value, ROWS) or set(places(value, KEYS)) - {key_axis}
        else value
        for value in values
    ]


def _along(p: Program, x: Value, axes: list[Axis], sizes: list[int], rows: int, keys: int) -> Value:
    """Has a fixed axis of `x` count what the others count there. The request must then agree."""
    roles = {}
    for at, axis in enumerate(axes):
        if axis.roles and not x.axes[at].roles and x.shape[at] > 1:
            reason = ACROSS if BATCH in axis.roles else ALONG
            need(len(axis.roles) == sizes[at] == 1, reason)
            need(x.is_constant or (axis.roles != (BATCH,) and is_uniform(x.index, at)), reason)
            roles[at] = axis.roles[0]
            if roles[at] != BATCH:
                p.limit(rows if roles[at] == ROWS else keys, x.shape[at], x.shape[at])
    return table(p, x, roles, rows, keys) if roles else x


def table(p: Program, x: Value, roles: dict[int, int], rows: int, keys: int) -> Value:
    """`x`, with the fixed axes that `roles` names counting examples or positions instead."""
    elements = x.array if x.is_constant else x.index
    varying = {at: r for at, r in roles.items() if r == BATCH or not is_uniform(elements, at)}
    firsts = tuple(slice(1 if at in roles.keys() - varying else None) for at in range(x.rank))
    step, index, batch = x.step, x.index[firsts], x.batch
    if varying:
        array = x.array[firsts]
        layout = tuple(varying.get(at, size) for at, size in enumerate(array.shape))
        declared = array.shape[layout.index(BATCH)] if BATCH in layout else None
        load = Load(array, layout, rows * (ROWS in layout), keys * (KEYS in layout), declared)
        value = loaded(p, load, x.step.is_small)
        step, index, batch = value.step, value.index, batch | value.batch
    axes = tuple(Axis((roles[at],)) if at in roles else axis for at, axis in enumerate(x.axes))
    return Value(step, index, axes, rows or x.rows, keys or x.keys, batch).viewed(index)
