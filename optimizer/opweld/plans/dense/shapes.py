"""Terms that compute shapes and positions. Nearly all of that work is done here, ahead of time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opweld.plans.dense.program import BATCH, KEYS, MAX_WIDTH, ROWS, Program, Step
from opweld.plans.dense.terms import Term, need
from opweld.plans.dense.values import ACROSS, ALONG, FIXED, Axis, Value, broadcast, constant
from opweld.plans.sizes import Dim


def unknowns_of(dim: Dim) -> tuple[int, ...]:
    return () if isinstance(dim, int) else dim.unknowns


def factor_of(dim: Dim) -> int:
    return dim if isinstance(dim, int) else dim.factor


def sizes_value(p: Program, dims: Sequence[Dim]) -> Value:
    step = Step("sizes", (), (), len(dims), source=tuple(dims))
    return settled(p, Value(step, np.arange(len(dims)), (FIXED,)))


def settled(p: Program, x: Value) -> Value:
    """Sizes that are all fixed are a constant."""
    if x.step.name != "sizes" or any(map(unknowns_of, dims_in(x))):
        return x
    return constant(p, np.array(dims_in(x), int).reshape(x.shape))


def dims_in(x: Value) -> list[Dim]:
    """The elements of a shape."""
    known = x.step.name in ("sizes", "constant") and not x.roles
    need(known, "its sizes depend on the values in the request")
    if x.is_constant:
        return [int(number) for number in x.array.ravel()]
    return [x.step.source[at] for at in x.index.ravel()]


def as_numbers(p: Program, x: Value) -> Value:
    """A sequence's length as a value that steps can compute with."""
    if x.step.name != "sizes":
        return x
    dim, *others = dims_in(x)
    unknowns = unknowns_of(dim)
    is_length = not others and len(unknowns) == factor_of(dim) == 1 and unknowns[0]
    need(is_length, "it computes with the size of the batch")
    return x.holding(p.emit("length", [], [p.root(unknowns[0])], 1))


def spanning(p: Program, dims: Sequence[Dim], sizes: Value) -> Value:
    """Zeros of that shape, which `sizes` gave."""
    sequences: list[int] = []
    axes = []
    for dim in dims:
        roles = []
        for unknown in unknowns_of(dim):
            need(not unknown or len(sequences) < 2, ALONG)
            roles.append((ROWS, KEYS)[len(sequences)] if unknown else BATCH)
            sequences += [unknown] * bool(unknown)
        axes.append(Axis(tuple(roles)))
    rows, keys = [*sequences, 0, 0][:2]
    zero = constant(p, np.zeros([1] * len(dims), int))
    value = Value(zero.step, zero.index, tuple(axes), rows, keys)
    value = replace(value, batch=sizes.batch) if BATCH in value.roles else value
    return broadcast(value, list(map(factor_of, dims)))


def positions(p: Program, sequence: int, rank: int = 1, at: int = 0) -> Value:
    """0, 1, 2 and so on, along one axis."""
    axes = tuple(Axis((ROWS,)) if axis == at else FIXED for axis in range(rank))
    step = p.emit("position", [], [], 1, sequence)
    return Value(step, np.zeros([1] * rank, int), axes, sequence)


def _range(p: Program, term: Term, *bounds: Value) -> Value:
    need(term.kind == "int", "it counts in floats")
    (start,), (limit,), (delta,) = map(dims_in, bounds)
    if isinstance(start, int) and isinstance(limit, int) and isinstance(delta, int):
        need(delta and 0 < (limit - start) / delta <= MAX_WIDTH, "its range is empty or too long")
        return constant(p, np.arange(start, limit, delta))
    unknowns = unknowns_of(limit)
    need(0 not in unknowns, ACROSS)
    need((start, delta, factor_of(limit), len(unknowns)) == (0, 1, 1, 1), ALONG)
    return positions(p, unknowns[0])


def _nonzero(p: Program, _: Term, x: Value) -> Value:
    """With one mask for all examples, as in a pairwise interaction, each keeps the same offsets."""
    need(x.is_constant and x.axes == (Axis((BATCH,)),), "its mask depends on the request")
    offsets = np.flatnonzero(x.array)
    step = Step("offsets", (), x.shape, offsets.size, source=offsets)
    return x.holding(step, offsets.shape).expanded(1)


RULES: dict[str, Callable[..., Value]] = {
    "nonzero": _nonzero,
    "range": _range,
    "shape": lambda p, _, x: sizes_value(p, x.dims()),
}
