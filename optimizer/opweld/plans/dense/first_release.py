"""Reads the first release's `OpweldDense`, whose steps were text, as terms."""

import functools
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from opweld.plans.dense import formulas, terms
from opweld.plans.dense.graph import KINDS
from opweld.plans.dense.lowering import Lowering
from opweld.plans.dense.plan import Dense, Draft, plan_of_terms
from opweld.plans.dense.program import FUNCTIONS
from opweld.plans.dense.terms import Term, UnsupportedError


@dataclass(frozen=True)
class _Matrix:
    """A whole input, read in place."""

    position: int
    shape: tuple[int, ...]

    def load(self) -> NDArray[Any]:
        raise UnsupportedError("a weight's values are not at hand")


def upgrade(attrs: Mapping[str, Any]) -> Dense:
    with suppress(UnsupportedError):
        reader = _Reader(attrs, Lowering())
        return Draft(reader.lowering, [(reader.result(), "float32")]).plan(reader.inputs)
    reader = _Reader(attrs, None)
    return plan_of_terms([(reader.result(), "float32")], reader.inputs)


class _Reader:
    """Each step gave a flat row after the batch axes. With groups, constants had one for each."""

    def __init__(self, attrs: Mapping[str, Any], lowering: Lowering | None) -> None:
        self.attrs, self._lowers, self.lowering = attrs, bool(lowering), lowering or Lowering()
        self.rank, self.groups = attrs["batch_rank"], attrs["groups"]
        self.first_weight = len(attrs["Tinputs"])
        self.inputs: list[Hashable] = list(range(self.first_weight + len(attrs["Tweights"])))
        self.steps: list[tuple[str, list[int], list[int]]] = []
        self.terms: list[Term] = []
        self.checks: list[Term] = []

    def result(self) -> Term:
        for text in self.attrs["steps"]:
            head, _, tail = text.decode().partition(":")
            name, *operands = head.split()
            self.steps.append((name, list(map(int, operands)), list(map(int, tail.split()))))
            self.terms.append(self._step(*self.steps[-1]))
        last = self._shaped(self.terms[-1], *self.attrs["shape"])
        return functools.reduce(lambda x, check: terms.checked(x, check, 0), self.checks, last)

    def _shaped(self, x: Term, *sizes: int) -> Term:
        parts = [terms.shape(x)[: self.rank], *([terms.constant(sizes)] if sizes else [])]
        return terms.reshape(x, terms.concat(parts, 0))

    def _input(self, position: int, *inner: int) -> Term:
        kind = KINDS[self.attrs["Tinputs"][position]]
        x = terms.given(position, kind)
        if self._lowers:
            batch = [self.groups if self.groups > 1 else None, *[None] * (self.rank - 1)]
            x = self.lowering.input(position, kind, [*batch, *inner])
        return self._flat(terms.cast(terms.checked(x, self._shaped(x, *inner)), "float"))

    def _flat(self, x: Term) -> Term:
        width = terms.reduce("prod", terms.shape(x[..., None])[self.rank :], [0], keep=True)
        return terms.reshape(x, terms.concat([terms.shape(x)[: self.rank], width], 0))

    def _constant(self, weight: int, start: int, size: int, stride: int) -> Term:
        position, groups = self.first_weight + weight, self.groups if stride else 1
        shape = [groups, *[1] * (self.rank - 1), size]
        value = self.attrs["_values"][position]
        if self._lowers and value is not None:
            return terms.constant(value.ravel()[start : start + groups * size].reshape(shape))
        flat = terms.reshape(terms.given(position, "float"), [-1])
        return terms.reshape(terms.window(flat, [start], [groups * size]), shape)

    def _matrix(self, step: int, rows: int, columns: int) -> Term:
        weight, start, size, stride = self.steps[step][2]
        shape = (self.groups if stride else 1, *[1] * (self.rank - 1), rows, columns)
        if self._lowers and weight and not start and size == rows * columns:
            matrix = self.inputs[self.first_weight + weight] = _Matrix(
                self.first_weight + weight, shape
            )
            return terms.weight(matrix)
        return terms.reshape(self.terms[step], shape)

    def _step(self, name: str, numbers: list[int], p: list[int]) -> Term:
        if name in ("input", "constant"):
            return self._input(*p) if name == "input" else self._constant(*p)
        x, *others = operands = [self.terms[number] for number in numbers]
        if name in FUNCTIONS:
            return self._function(name, numbers)
        if name == "same_batch":
            self.checks += [terms.checked(x, other, self.rank) for other in others]
            return x
        if name == "matmul":
            matrix = self._matrix(numbers[1], *(p[1::-1] if p[2] else p[:2]))
            y = formulas.matmul(self._shaped(x, -1, p[0]), matrix, (False, bool(p[2])))
            y = y + others[1][..., None, :] if others[1:] else y
        elif name == "product":
            right = self._shaped(others[0], -1, *(p[2:0:-1] if p[3] else p[1:3]))
            y = formulas.matmul(self._shaped(x, -1, *p[:2]), right, (False, bool(p[3])))
        elif name == "gather":
            y = terms.gather(x, [at + i * p[1] for at in p[2:] for i in range(p[0])], -1)
        elif name == "concat":
            y = terms.concat([self._shaped(part, p[0], -1) for part in operands], -1)
        elif name == "sum":
            y = terms.reduce("sum", self._shaped(x, -1, *p), [-2])
        elif name == "softmax":
            y = terms.softmax(self._shaped(x, -1, *p))
        else:
            raise ValueError(f"it has a step named {name!r}")
        return self._flat(y)

    def _function(self, name: str, numbers: list[int]) -> Term:
        """A constant repeated along the row, so each operand is cut into rows as long as that."""
        sizes = [self.steps[n][2][2] for n in numbers if self.steps[n][0] == "constant"]
        period = max(sizes, default=1)
        operands = [
            terms.tile(x, [*[1] * self.rank, period // self.steps[n][2][2]])[..., None, :]
            if self.steps[n][0] == "constant"
            else self._shaped(x, -1, period)
            for n, x in zip(numbers, map(self.terms.__getitem__, numbers), strict=True)
        ]
        return self._flat(terms.cast(terms.apply(name, *operands), "float"))
