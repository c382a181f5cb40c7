"""Sizes that are unknown until a request comes, but can still be proved equal."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

_serials = itertools.count()


@dataclass(frozen=True)
class Symbolic:
    """A constant factor times one or more unknown sizes."""

    unknowns: tuple[int, ...]
    factor: int = 1

    def __repr__(self) -> str:
        factors = [str(self.factor)] * (self.factor != 1) + [f"n{n}" for n in self.unknowns]
        return "*".join(factors)


Dim = int | Symbolic


def new_size() -> Symbolic:
    return Symbolic((next(_serials),))


def product(dims: Iterable[Dim]) -> Dim:
    factor = 1
    unknowns: list[int] = []
    for dim in dims:
        factor *= dim if isinstance(dim, int) else dim.factor
        unknowns += () if isinstance(dim, int) else dim.unknowns
    return Symbolic(tuple(sorted(unknowns)), factor) if unknowns and factor else factor


def quotient(total: Dim, part: Dim) -> Dim | None:
    """`total / part`, where that is exact for all values of the unknowns."""
    top, bottom = (Symbolic((), d) if isinstance(d, int) else d for d in (total, part))
    if bottom.factor == 0 or top.factor % bottom.factor:
        return None
    if Counter(bottom.unknowns) - Counter(top.unknowns):
        return None
    left = Counter(top.unknowns) - Counter(bottom.unknowns)
    return product([top.factor // bottom.factor, *(Symbolic((n,)) for n in left.elements())])
