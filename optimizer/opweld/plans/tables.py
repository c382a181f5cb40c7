"""Embedding tables in fewer bits, for any model format.

A chosen table is marked before the fusions, which treat it as the float32 that it still is and
merge it only with its like. After them, each marked tensor is stored narrow, and its readers widen
the rows that they take.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from opweld.plans.columns.column import Column, Group, Part, Shard, Table
from opweld.plans.columns.expressions import Feature
from opweld.plans.columns.pieces import walk
from opweld.plans.columns.script import Columns

Storage = Literal["float16", "int8"]
Shape = tuple[int, ...]
Load = Callable[[], NDArray[Any]]
# Rows, and their scales.
_Narrow = tuple[NDArray[Any], NDArray[Any]]

# int8 leaves room for a scale that was rounded up.
LARGEST_VALUE: Mapping[Storage, float] = {"float16": 65504.0, "int8": 1e38}
_STEP_COUNTS = (127, 128, 126, 125)
# Trying them all takes several times as long, so a larger table gets the first.
_LARGEST_FITTED_BYTES = 16 << 20
# A store is put together in memory.
_LARGEST_STORE_BYTES = 128 << 20
_CACHE_LINE_BYTES = 64
_VALUES_AT_ONCE = 1 << 16
# A shorter vector is more likely a list of thresholds or class values than of weights.
_SHORTEST_VECTOR = 256


@dataclass(frozen=True)
class Found:
    """A table of the cleaned model. The shards of a partitioned one count as one."""

    name: str
    shape: Shape
    shards: Sequence[Load]
    # The signatures and keys of the outputs that depend on it.
    outputs: frozenset[tuple[str, str]]
    # Why it cannot be stored in fewer bits.
    obstacle: str | None = None

    def largest(self) -> float:
        """The largest magnitude in it, or NaN."""
        ends = [(values.max(), -values.min()) for values in (load() for load in self.shards)]
        return float(np.max(ends))


def is_table(shape: Shape) -> bool:
    return math.prod(shape) >= (1 if len(shape) > 1 else _SHORTEST_VECTOR)


def stored_bytes(shape: Shape, storage: str) -> int:
    return math.prod(shape) * np.dtype(storage).itemsize + 4 * shape[0] * (storage == "int8")


@dataclass(frozen=True)
class Mark:
    """How a tensor is to be stored, and which of the found tables it holds."""

    storage: Storage
    tables: tuple[str, ...]

    def __str__(self) -> str:
        return json.dumps([self.storage, *self.tables])

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        storage, *tables = json.loads(text)
        return cls(storage, tuple(tables))

    @classmethod
    def merged(cls, marks: Iterable[Self | None]) -> Self | None:
        """For a tensor that holds all of these, if they are to be stored alike."""
        given = list(marks)
        known = [mark for mark in given if mark]
        if len(known) < len(given) or len({mark.storage for mark in known}) != 1:
            return None
        return cls(known[0].storage, tuple(dict.fromkeys(t for m in known for t in m.tables)))


@dataclass(frozen=True)
class Marked:
    tensor: Hashable
    mark: Mark
    shape: Shape
    load: Load
    # Whether a stock op reads it, and so needs a tensor of its own shape.
    is_gathered: bool


@dataclass(frozen=True)
class Place:
    """Where a marked tensor's values and scales now begin."""

    storage: Storage
    values: Any
    scales: Any | None
    offset: int = 0
    first_scale: int = 0


def lay_out(marked: Iterable[Marked], add: Callable[[str, Shape, Load], Any]) -> dict[Any, Place]:
    """`add` makes a tensor of a dtype and shape. Tables that only plans read share tensors."""
    places = {}
    for run in _runs(marked):
        first, storage = run[0], run[0].mark.storage
        line = _CACHE_LINE_BYTES // np.dtype(storage).itemsize
        sizes = [math.prod(table.shape) for table in run]
        offsets = np.cumsum([0, *(size + -size % line for size in sizes[:-1])]).tolist()
        firsts = np.cumsum([0, *(table.shape[0] for table in run)]).tolist()
        shape = first.shape if first.is_gathered else (offsets[-1] + sizes[-1],)
        values, scales = add(storage, shape, partial(_values, run, offsets, shape)), None
        if storage == "int8":
            shape = (firsts[-1], *[1] * (len(shape) - 1))
            scales = add("float32", shape, partial(_scales, run, shape))
        for table, offset, first_scale in zip(run, offsets, firsts, strict=False):
            places[table.tensor] = Place(storage, values, scales, offset, first_scale)
    return places


def _runs(marked: Iterable[Marked]) -> list[list[Marked]]:
    runs: list[list[Marked]] = []
    shared: dict[Storage, list[Marked]] = {}
    room: dict[Storage, int] = {}
    for table in marked:
        storage = table.mark.storage
        size = stored_bytes(table.shape, storage)
        if table.is_gathered:
            runs.append([table])
            continue
        if size > room.get(storage, 0):
            shared[storage], room[storage] = [], _LARGEST_STORE_BYTES
            runs.append(shared[storage])
        shared[storage].append(table)
        room[storage] -= size
    return runs


def as_int8(rows: NDArray[Any], counts: Sequence[int] = _STEP_COUNTS) -> _Narrow:
    """Each row's largest magnitude is minus one of `counts` steps: whichever errs the least."""
    tops = np.take_along_axis(rows, np.abs(rows).argmax(axis=1, keepdims=True), 1)
    scales = -tops / np.array(counts, np.float32)[:, None, None]
    # A server flushes a subnormal scale to zero.
    scales[np.abs(scales) < np.finfo(np.float32).tiny] = 0
    steps = np.minimum(np.rint(rows / np.where(scales, scales, np.float32(1))), 127)
    if len(counts) == 1:
        return steps[0].astype(np.int8), scales[0]
    errors = np.square(steps * scales - rows, dtype=np.float64).sum(axis=2)
    best = errors.argmin(axis=0), np.arange(len(rows))
    return steps[best].astype(np.int8), scales[best]


def _blocks(table: Marked) -> Iterator[_Narrow]:
    rows = table.load().reshape(table.shape[0], -1)
    counts = _STEP_COUNTS if rows.nbytes <= _LARGEST_FITTED_BYTES else _STEP_COUNTS[:1]
    step = max(1, _VALUES_AT_ONCE // rows.shape[1])
    for start in range(0, len(rows), step):
        block = rows[start : start + step]
        yield as_int8(block, counts) if table.mark.storage == "int8" else (block, np.empty(0))


def _scales(run: Sequence[Marked], shape: Shape) -> NDArray[Any]:
    return np.concatenate([scales for t in run for _, scales in _blocks(t)]).reshape(shape)


def _values(run: Sequence[Marked], offsets: Sequence[int], shape: Shape) -> NDArray[Any]:
    store = np.zeros(math.prod(shape), run[0].mark.storage)
    for table, offset in zip(run, offsets, strict=True):
        at = offset
        for rows, _ in _blocks(table):
            store[at : at + rows.size] = rows.ravel()
            at += rows.size
    return store.reshape(shape)


def float_inputs(plan: Columns, marks: Sequence[Mark | None]) -> set[int]:
    """The inputs that the plan must have as they are. `marks` are those of its inputs."""
    inputs = {n: step.tensor for n, step in enumerate(plan.steps) if isinstance(step, Feature)}
    computed = tuple(step for step in plan.steps if not isinstance(step, Feature))
    pieces = list(walk((computed, plan.outputs, plan.exports)))
    uses = Counter(piece for piece in pieces if isinstance(piece, int))
    for table in (piece for piece in pieces if isinstance(piece, Table)):
        slots = [shard.tensor for shard in table.shards]
        if Mark.merged(marks[inputs[slot]] if slot in inputs else None for slot in slots):
            uses.subtract(slots)
    return {position for slot, position in inputs.items() if uses[slot]}


def with_narrow_tables(
    plan: Columns, inputs: Sequence[Any], places: Sequence[Place | None]
) -> tuple[Columns, list[Any]]:
    """The plan and its inputs, once each input that has a place is read from there."""
    positions: dict[Any, int] = {}
    steps, moved = list(plan.steps), {}

    def feature(tensor: Any, dtype: str) -> Feature:
        return Feature(positions.setdefault(tensor, len(positions)), dtype)

    for slot, step in enumerate(plan.steps):
        if isinstance(step, Feature) and (place := places[step.tensor]):
            steps[slot], moved[slot] = feature(place.values, place.storage), place
        elif isinstance(step, Feature):
            steps[slot] = feature(inputs[step.tensor], step.dtype)
    scales = dict.fromkeys(place.scales for place in moved.values() if place.scales is not None)
    scale_slots = {tensor: slot for slot, tensor in enumerate(scales, len(steps))}
    steps += [feature(tensor, "float32") for tensor in scales]

    def shard(old: Shard) -> Shard:
        place = moved[old.tensor]
        scaled = scale_slots.get(place.scales)
        return replace(old, offset=place.offset, scales=scaled, first_scale=place.first_scale)

    def part(old: Part) -> Part:
        column = old.value
        if not (isinstance(column, Column) and isinstance(table := column.table, Table)):
            return old
        if not (place := moved.get(table.shards[0].tensor)):
            return old
        table = replace(table, shards=tuple(map(shard, table.shards)), dtype=place.storage)
        return replace(old, value=replace(column, table=table))

    def group(old: Group) -> Group:
        members = (group(m) if isinstance(m, Group) else part(m) for m in old.members)
        return replace(old, members=tuple(members))

    return replace(plan, steps=tuple(steps), outputs=tuple(map(group, plan.outputs))), [*positions]
