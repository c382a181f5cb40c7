"""Recurrent cells over a batch of sequences: one direction, or several over one input.

    cell = Cell("gru", (units,), input_weights, bias, {...})
    plan, inputs = Recurrence((Direction(cell),), Operand(x, "btf"), result="bf").numbered()

Axes are letters: "b" for the rows of the batch, "t" for the steps and "f" for the features.
The op's first output is the `result`. Then come the final states of each direction in turn.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from opweld.plans.encoding import Plan
from opweld.plans.sizes import Dim

Floats = NDArray[np.float32]
# Where iteration i is on the time axis. Within a length, the steps past it stay in place.
Order = Literal["forward", "backward", "backward_within_length"]
# What a padded step puts out: zeros, the last real output or else zeros, or the carried state.
Pads = Literal["zeros", "previous", "state"]
OPERANDS = ("x", "mask", "lengths", "scores")


@dataclass(frozen=True, eq=False)
class Cell:
    """`kind` names a file in `kernels/core/recurrent/cells`, which describes its `parameters`."""

    kind: str
    # The width of each state. The first one is the cell's output.
    states: tuple[int, ...]
    # Each step starts from `x @ input_weights + bias`, or without weights from `x + bias`.
    input_weights: Floats | None
    bias: Floats
    parameters: Mapping[str, Any]
    # With a slope, gates are `clip(slope * a + 0.5, 0, 1)` instead of `sigmoid(a)`.
    gate_slope: float | None = None


@dataclass(frozen=True)
class Operand:
    """`source` is a graph's tensor, or its position among the op's inputs once `numbered`."""

    source: Any
    axes: str
    # Whether one row may stand for all. The initial states follow `x` in this.
    broadcasts: bool = False


@dataclass(frozen=True)
class Lengths(Operand):
    # Whether one length of rank 0 may stand for all rows.
    takes_scalar: bool = False
    # Whether a length below 0 or above the steps is refused, rather than clamped.
    checked: bool = False


@dataclass(frozen=True)
class Direction:
    cell: Cell
    # A source for each state, or none for zeros.
    initial: tuple[Any, ...] = ()
    reads: Order = "forward"
    writes: Order = "forward"
    pads: Pads = "zeros"


@dataclass(frozen=True, eq=False)
class Recurrence(Plan):
    op: ClassVar[str] = "OpweldRecurrent"

    directions: tuple[Direction, ...]
    x: Operand
    # The axes of the directions' outputs, which stand side by side. "bf" is the last output.
    result: str
    # A step is padding where a bool mask is false, or from an integer length on.
    mask: Operand | None = None
    lengths: Lengths | None = None
    # A number for each row and step, for cells that attend.
    scores: Operand | None = None
    # The number of steps that `x` must have, if it is fixed.
    steps: int | None = None
    # Whether the result has only the last iteration's step on its axis "t".
    only_last: bool = False
    needs_a_step: bool = False

    @property
    def operands(self) -> dict[str, Operand]:
        return {name: operand for name in OPERANDS if (operand := getattr(self, name))}

    def numbered(self) -> tuple[Self, list[Any]]:
        """The plan to encode, and the op's inputs."""
        positions: dict[Any, int] = {}
        return self.mapped(lambda s: positions.setdefault(s, len(positions))), list(positions)

    def mapped(self, change: Callable[[Any], Any]) -> Self:
        """The same plan over other sources."""
        new: dict[str, Any] = {
            name: replace(operand, source=change(operand.source))
            for name, operand in self.operands.items()
        }
        directions = (replace(d, initial=tuple(map(change, d.initial))) for d in self.directions)
        return replace(self, directions=tuple(directions), **new)

    def output_dims(self, dims_of: Callable[[Any], Sequence[Dim] | None]) -> list[list[Dim | None]]:
        def size(operand: Operand, axis: str) -> Dim | None:
            dims = dims_of(operand.source) or ()
            return dims[operand.axes.index(axis)] if len(dims) == len(operand.axes) else None

        given = [Operand(source, "bf") for d in self.directions for source in d.initial]
        counts = {size(operand, "b") for operand in [*self.operands.values(), *given]}
        rows = None if self.x.broadcasts and len(counts) > 1 else size(self.x, "b")
        sizes = {
            "b": rows,
            "t": 1 if self.only_last else self.steps or size(self.x, "t"),
            "f": sum(direction.cell.states[0] for direction in self.directions),
        }
        states = [[rows, width] for d in self.directions for width in d.cell.states]
        return [[sizes[axis] for axis in self.result], *states]
