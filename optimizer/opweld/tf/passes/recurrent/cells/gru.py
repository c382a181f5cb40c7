"""The GRU, and its forms in which an attention score scales the update gate or takes its place.

`kernels/core/recurrent/cells/gru.simd.cc` has the formulas and the parameters.
"""

from collections.abc import Mapping

from opweld.plans.recurrent import Cell
from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.patterns import OneOf, Var, filled_like, variables
from opweld.tf.graph.rewriting import need
from opweld.tf.passes.recurrent.algebra import Algebra
from opweld.tf.passes.recurrent.cells import Reading
from opweld.tf.passes.recurrent.linear import matrices, read_gates

FORMULA = "a GRU's z * h + (1 - z) * c"


def read(algebra: Algebra, h: Tensor, updates: Mapping[Tensor, Tensor]) -> Reading | None:
    loop, (w, c, one) = algebra.loop, variables("w c one")
    keeps = OneOf(w * h + (one - w) * c, c + w * (h - c))
    takes = OneOf((one - w) * h + w * c, h + w * (c - h))
    if not (found := loop.match(OneOf(keeps, takes), updates[h])):
        return None
    is_one = one not in found or loop.match(
        OneOf(1, [1], [[1]], filled_like(found[w], 1)), found[one]
    )
    need(is_one, "the update gate is subtracted from something other than 1")

    z, a = Var(), Var(where=lambda tensor: (read := algebra.read(tensor)) and read.width == 1)
    complement = 1 - a
    score = OneOf(complement, a)
    weight = loop.match(OneOf(score * z, score, z), found[w])
    assert weight
    gates = {"update gate": (algebra.gate(weight[z], "update gate"), [h])} if z in weight else {}

    candidate = algebra.candidate(found[c])
    gated = [source for source in candidate.sources if source in algebra.gated][:1]
    need(gated, "the candidate has no reset gate")
    reset, value = algebra.gated[gated[0]]
    units = algebra.widths[h]
    read = read_gates(units, gates | {"reset gate": (reset, [h]), "candidate": (candidate, gated)})
    *gate_weights, after_gate = (weights for [weights] in read.own)
    [before_gate] = value.weights([h], units, "value under the reset gate")
    reset_after = before_gate is not None
    once = after_gate is None if reset_after else not value.bias.any()
    need(once, "the state is transformed both before and after the reset gate")
    parameters = {
        "state_weights": matrices([*gate_weights, before_gate if reset_after else after_gate]),
        "reset_bias": value.bias if reset_after else None,
        "takes_candidate": takes in found,
    }
    name, scores = "GRU", None
    if score in weight:
        name, scores = "AUGRU" if z in weight else "AGRU", algebra.read(weight[a])
        parameters |= {"has_update_gate": z in weight, "complements_score": complement in weight}
    cell = Cell(
        "attention_gru" if scores else "gru",
        (units,),
        read.input_weights,
        read.bias,
        parameters,
        algebra.gate_slope,
    )
    return Reading(name, cell, read.inputs, (h,), scores)
