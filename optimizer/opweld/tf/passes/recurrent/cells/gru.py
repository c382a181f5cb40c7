"""The GRU. `kernels/core/recurrent/cells/gru.simd.cc` has its formulas and its parameters."""

from collections.abc import Mapping

import numpy as np

from opweld.plans.recurrent import Cell
from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.patterns import OneOf, variables
from opweld.tf.graph.rewriting import need
from opweld.tf.passes.recurrent.algebra import Algebra
from opweld.tf.passes.recurrent.cells import Reading

FORMULA = "a GRU's z * h + (1 - z) * c"


def read(algebra: Algebra, h: Tensor, updates: Mapping[Tensor, Tensor]) -> Reading | None:
    z, c, one = variables("z c one")
    keeps = OneOf(z * h + (one - z) * c, c + z * (h - c))
    takes = OneOf((one - z) * h + z * c, h + z * (c - h))
    if not (found := algebra.loop.match(OneOf(keeps, takes), updates[h])):
        return None
    is_one = one not in found or algebra.loop.match(OneOf(1, [1], [[1]]), found[one])
    need(is_one, "the update gate is subtracted from something other than 1")

    units = algebra.widths[h]
    update = algebra.before("Sigmoid", found[z], "update gate")
    candidate = algebra.before("Tanh", found[c], "candidate")
    gated = [source for source in candidate.sources if source in algebra.gated]
    inputs = [source for source in candidate.sources if source not in (h, *gated)]
    need(gated and inputs, "the candidate lacks an input or a reset gate")
    x, (reset, value) = inputs[0], algebra.gated[gated[0]]

    wz, uz = update.weights([x, h], units, "update gate")
    wr, ur = reset.weights([x, h], units, "reset gate")
    wc, after_gate = candidate.weights([x, gated[0]], units, "candidate")
    [before_gate] = value.weights([h], units, "value under the reset gate")
    reset_after = before_gate is not None
    uc, unused = (before_gate, after_gate) if reset_after else (after_gate, before_gate)
    weighted = all(matrix is not None for matrix in (wz, wr, wc, uz, ur, uc))
    need(weighted, "a gate takes the input or the state without weights")
    once = unused is None and (reset_after or not value.bias.any())
    need(once, "the state is transformed both before and after the reset gate")
    parameters = {
        "state_weights": np.hstack([uz, ur, uc]),
        "reset_bias": value.bias if reset_after else None,
        "takes_candidate": takes in found,
    }
    bias = np.hstack([update.bias, reset.bias, candidate.bias])
    return Reading("GRU", Cell("gru", (units,), np.hstack([wz, wr, wc]), bias, parameters), x, (h,))
