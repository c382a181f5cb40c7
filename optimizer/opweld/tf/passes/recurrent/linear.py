"""Linear forms: sums of tensors times fixed weights, and a bias."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from opweld.plans.recurrent import Floats
from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.rewriting import need

_MOST_TERMS = 16


@dataclass(frozen=True, eq=False)
class Term:
    """`source` times a matrix, a vector or nothing, in the columns from `start` to `stop`."""

    source: Tensor
    start: int
    stop: int
    weights: Any = None

    def within(self, start: int, stop: int) -> "Term":
        """The part in these columns, which are then counted from `start`."""
        first, last = max(start, self.start), min(stop, self.stop)
        whole = (first, last) == (self.start, self.stop)
        need(
            whole or np.ndim(self.weights) == 2, f"it uses only some columns of {self.source.node}"
        )
        weights = self.weights if whole else self.weights[:, first - self.start : last - self.start]
        return Term(self.source, first - start, last - start, weights)


@dataclass(frozen=True, eq=False)
class Linear:
    terms: tuple[Term, ...]
    bias: Floats

    def __post_init__(self) -> None:
        need(len(self.terms) <= _MOST_TERMS, f"a gate adds up more than {_MOST_TERMS} products")

    @staticmethod
    def of(source: Tensor, width: int) -> "Linear":
        return Linear((Term(source, 0, width),), np.zeros(width, np.float32))

    @staticmethod
    def side_by_side(parts: Sequence["Linear"]) -> "Linear":
        placed = zip(parts, accumulate((part.width for part in parts), initial=0), strict=False)
        terms = (
            replace(t, start=t.start + at, stop=t.stop + at) for p, at in placed for t in p.terms
        )
        return Linear(tuple(terms), np.concatenate([part.bias for part in parts]))

    @property
    def width(self) -> int:
        return len(self.bias)

    @property
    def sources(self) -> list[Tensor]:
        return [term.source for term in self.terms]

    def columns(self, start: int, stop: int) -> "Linear":
        kept = (t for t in self.terms if max(start, t.start) < min(stop, t.stop))
        return Linear(tuple(term.within(start, stop) for term in kept), self.bias[start:stop])

    def plus(self, other: "Linear") -> "Linear":
        need(other.width == self.width, f"it adds {other.width} columns to {self.width}")
        return Linear(self.terms + other.terms, self.bias + other.bias)

    def biased(self, bias: Any) -> "Linear":
        fits = bias.shape in ((), (1,), (self.width,), (1, self.width))
        need(fits, f"it adds a bias of shape {bias.shape} to {self.width} columns")
        return Linear(self.terms, self.bias + bias.ravel())

    def scaled(self, vector: Any) -> "Linear":
        [term] = self.terms
        need(vector.shape in ((self.width,), (1, self.width)), "it scales a state by a constant")
        return Linear((replace(term, weights=vector.ravel()),), self.bias)

    def times(self, matrix: Floats) -> "Linear":
        plain = not self.bias.any() and all(term.weights is None for term in self.terms)
        need(plain, "a gate applies more than one layer to its input")
        fits = matrix.ndim == 2 and len(matrix) == self.width
        need(fits, f"it multiplies {self.width} columns by a {matrix.shape} matrix")
        terms = (Term(t.source, 0, matrix.shape[1], matrix[t.start : t.stop]) for t in self.terms)
        return Linear(tuple(terms), np.zeros(matrix.shape[1], np.float32))

    def weights(self, sources: Sequence[Tensor], width: int, role: str) -> list[Any]:
        """The weights of each source, where the form has one full term for each and no other."""
        terms = {term.source: term for term in self.terms}
        same = len(self.terms) == len(sources) and set(terms) == set(sources)
        need(same, f"the {role} has other terms than one for each input and state")
        full = self.width == width and all((t.start, t.stop) == (0, width) for t in self.terms)
        need(full, f"the {role} is not as wide as the state")
        return [terms[source].weights for source in sources]


@dataclass(frozen=True)
class Gates:
    """A cell's gates side by side: what they take from the step's inputs, and from the cell."""

    inputs: tuple[Tensor, ...]
    # None where each gate adds an input as it is, as after a product outside the loop.
    input_weights: Floats | None
    bias: Floats
    # For each gate, the weights of its own sources.
    own: list[list[Any]]


def read_gates(units: int, gates: Mapping[str, tuple[Linear, Sequence[Tensor]]]) -> Gates:
    """`gates` has each one's form under its role, with the sources that are the cell's own."""
    taken, own = [], []
    for role, (form, sources) in gates.items():
        inputs = [source for source in dict.fromkeys(form.sources) if source not in sources]
        need(inputs, f"the {role} does not depend on the step's input")
        weights = form.weights([*inputs, *sources], units, role)
        taken.append(dict(zip(inputs, weights, strict=False)))
        own.append(weights[len(inputs) :])
    bias = np.hstack([form.bias for form, _ in gates.values()])
    if all([np.ndim(weights) for weights in gate.values()] == [0] for gate in taken):
        return Gates(tuple(source for gate in taken for source in gate), None, bias, own)
    need(all(gate.keys() == taken[0].keys() for gate in taken), "its gates take different inputs")
    rows = [matrices([gate[source] for gate in taken]) for source in taken[0]]
    return Gates(tuple(taken[0]), np.vstack(rows), bias, own)


def matrices(weights: Sequence[Any]) -> Floats:
    """The gates' matrices for one source, side by side."""
    weighted = all(np.ndim(matrix) == 2 for matrix in weights)
    need(weighted, "a gate takes the input or the state without a matrix of weights")
    return np.hstack(weights)
