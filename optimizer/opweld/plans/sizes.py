"""Sizes that are unknown until a request comes, but can still be proved equal."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

_serials = itertools.count()


@dataclass(frozen=True)
class Symbolic:
    """A constant factor times one or more unknown sizes. A size may be zero."""

    unknowns: tuple[int, ...]
    factor: int = 1

    def __repr__(self) -> str:
        factors = [str(self.factor)] * (self.factor != 1) + [f"n{n}" for n in self.unknowns]
        return "*".join(factors)


Dim = int | Symbolic
Dims = tuple[Dim, ...]


def new_size() -> Symbolic:
    return Symbolic((next(_serials),))


class Symbols(dict[Hashable, Symbolic]):
    """The same unknown size for the same key."""

    def __missing__(self, key: Hashable) -> Symbolic:
        return self.setdefault(key, new_size())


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


def vanishes_with(dim: Dim, other: Symbolic) -> bool:
    """Whether `dim` is zero whenever `other` is."""
    return dim == 0 if isinstance(dim, int) else set(other.unknowns) <= set(dim.unknowns)


def fits_into(small: Dims | None, large: Dims | None) -> bool:
    """Whether broadcasting against `small` provably leaves the shape `large` as it is."""
    if small == ():
        return True
    if small is None or large is None or len(small) > len(large):
        return False
    return all(a in (1, b) for a, b in zip(reversed(small), reversed(large), strict=False))
