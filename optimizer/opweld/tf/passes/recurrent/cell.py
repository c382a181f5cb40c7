"""Recognizes one GRU cell, and gathers its weights in the kernel's order.

z = sigmoid(x Wz + h Uz + bz)        c = tanh(x Wc + bc + (r * h) Uc)        reset before
r = sigmoid(x Wr + h Ur + br)        c = tanh(x Wc + bc + r * (h Uc + bu))   reset after
h' = z * h + (1 - z) * c
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.tf.graph.loops import Carried, Loop
from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.patterns import OneOf, Var, match, op
from opweld.tf.passes.recurrent.algebra import Algebra, Linear
from opweld.tf.passes.recurrent.reading import DiffersError, listed


@dataclass(frozen=True, eq=False)
class Cell:
    x: Tensor
    input_weights: NDArray[Any]  # [Wz Wr Wc]
    state_weights: NDArray[Any]  # [Uz Ur Uc]
    biases: NDArray[Any]  # [bz br bc bu]
    reset_after: bool

    @property
    def units(self) -> int:
        return len(self.state_weights)


@dataclass(frozen=True)
class Update:
    """The last line of a cell. `takes_candidate` if z weighs the candidate, not the state."""

    gate: Tensor
    candidate: Tensor
    takes_candidate: bool


def read_update(loop: Loop, state: Carried, new: Tensor) -> Update:
    z, a, b, one = Var(), Var(), Var(), Var()
    blend = OneOf(
        op.AddV2(op.Mul(op.Sub(one, z), b), op.Mul(z, a)),
        op.AddV2(op.Mul(op.Sub(a, b), z), b),
    )
    if not (found := match(blend, new)):
        raise DiffersError("the new state is not z * h + (1 - z) * c")
    if one in found and listed(loop, found[one]) not in (1, [1], [[1]]):
        raise DiffersError("the update gate is subtracted from something other than 1")
    for old, candidate in ((a, b), (b, a)):
        if loop.carried_as(found[old]) == state:
            return Update(found[z], found[candidate], takes_candidate=old is b)
    raise DiffersError("the new state does not blend the old one with a candidate")


def read_cell(loop: Loop, state: Carried, update: Update, widths: Mapping[Tensor, int]) -> Cell:
    """`widths` names the tensors that are, or may be, a cell's input or state."""
    h, units = state.current, widths[state.current]
    algebra = Algebra(loop, widths)
    z = algebra.before("Sigmoid", update.gate, "update gate")
    c = algebra.before("Tanh", update.candidate, "candidate")
    x = next((term.source for term in z.terms if term.source != h), None)
    reset = next((term.source for term in c.terms if term.source in algebra.gated), None)
    if x is None or reset is None:
        raise DiffersError("the cell has no input" if x is None else "the cell has no reset gate")
    r, value = algebra.gated[reset].gate, algebra.gated[reset].value

    wz, uz = _weights(z, [x, h], units, "update gate")
    wr, ur = _weights(r, [x, h], units, "reset gate")
    wc, after_gate = _weights(c, [x, reset], units, "candidate")
    [before_gate] = _weights(value, [h], units, "value under the reset gate")
    reset_after = before_gate is not None
    uc, unused = (before_gate, after_gate) if reset_after else (after_gate, before_gate)
    if wz is None or wr is None or wc is None or uz is None or ur is None or uc is None:
        raise DiffersError("a gate takes the input or the state without weights")
    if unused is not None or (not reset_after and value.bias.any()):
        raise DiffersError("the state is transformed both before and after the reset gate")
    # 1 - sigmoid(a) = sigmoid(-a)
    sign = -1 if update.takes_candidate else 1
    return Cell(
        x,
        np.hstack([sign * wz, wr, wc]),
        np.hstack([sign * uz, ur, uc]),
        np.hstack([sign * z.bias, r.bias, c.bias, value.bias]),
        reset_after,
    )


def _weights(
    form: Linear, sources: list[Tensor], units: int, role: str
) -> list[NDArray[Any] | None]:
    """The weights of each source, where the form has one full term for each and no other."""
    terms = {term.source: term for term in form.terms}
    if len(form.terms) != len(sources) or set(terms) != set(sources):
        raise DiffersError(f"the {role} has other terms than a GRU's")
    if form.width != units or any((term.start, term.stop) != (0, units) for term in form.terms):
        raise DiffersError(f"the {role} is not as wide as the state")
    return [terms[source].weights for source in sources]
