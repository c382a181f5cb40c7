"""Steps that stand for the ops between a request and its columns. Each fails where its op does."""

from __future__ import annotations

from dataclasses import dataclass

from opweld.plans.columns.pieces import Operand, Step
from opweld.plans.columns.shapes import Moves


@dataclass(frozen=True)
class View(Step):
    tensor: Operand
    moves: Moves


@dataclass(frozen=True)
class Slice(Step):
    """`start:stop` of one axis, as in Python."""

    tensor: Operand
    axis: int
    start: int | None = None
    stop: int | None = None


@dataclass(frozen=True)
class Real(Step):
    """Integers cast to floats."""

    number: Operand
