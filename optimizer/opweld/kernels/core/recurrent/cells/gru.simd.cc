// The GRU, with x the step's input and h its one state:
//
//   z = sigmoid(x Wz + bz + h Uz)        c = tanh(x Wc + bc + (r * h) Uc)        without bu
//   r = sigmoid(x Wr + br + h Ur)        c = tanh(x Wc + bc + r * (h Uc + bu))   with it
//   h' = w * h + (1 - w) * c             w = z
//
// The input's weights are [Wz Wr Wc]. The parameters are `state_weights` [Uz Ur Uc], `reset_bias`
// (bu, or None), and `takes_candidate`, with which h and c change places in the last line.
//
// An "attention_gru" has a score a, and w = a * z (AUGRU), or without `has_update_gate` no z and
// w = a (AGRU). With `complements_score`, 1 - a stands for a.
#include "core/recurrent/units.h"

namespace opweld {

struct Gru : Cell {
  explicit Gru(const Field& plan) : Cell(plan) {
    const Field& given = plan["parameters"];
    attends = plan["kind"].text() != "gru";
    has_update_gate = !attends || given["has_update_gate"].flag();
    complements_score = attends && given["complements_score"].flag();
    takes_candidate = given["takes_candidate"].flag();
    units = columns / (2 + has_update_gate);
    plan.require(states == Shape{units} && columns == (2 + has_update_gate) * units,
                 "does not have a GRU's sizes");
    const std::vector<float> u = floats(given["state_weights"], {units, columns});
    gates = PackedMatrix({u.data(), columns}, units, columns - units);
    candidate = PackedMatrix({u.data() + columns - units, columns}, units, units);
    if (!given["reset_bias"].is_none()) reset_bias = floats(given["reset_bias"], {units});
  }

  int64_t units;
  PackedMatrix gates, candidate;
  std::vector<float> reset_bias;
  bool has_update_gate, complements_score, takes_candidate;
};

template <>
void advance<kIsa>(const Gru& cell, const Step& step) {
  const int64_t rows = step.rows, units = cell.units;
  const Rows z = step.projected, r = from_column(z, cell.has_update_gate ? units : 0),
             c = from_column(r, units);
  const Rows h = step.states, other = step.scratch;

  multiply<kIsa>(h, rows, cell.gates, z, z);
  open_gates(cell, rows, cell.columns - units, z);
  if (cell.reset_bias.data()) {
    multiply<kIsa>(h, rows, cell.candidate, {cell.reset_bias.data(), 0}, other);
    for_each_unit(rows, units, [=](Units at) { at.set(c, fma(at(r), at(other), at(c))); });
  } else {
    for_each_unit(rows, units, [=](Units at) { at.set(other, at(r) * at(h)); });
    multiply<kIsa>(other, rows, cell.candidate, c, c);
  }
  if (cell.attends) {
    for_each_unit(rows, units, [&](Units at) {
      const float a = cell.complements_score ? 1 - step.scores[at.row] : step.scores[at.row];
      at.set(z, cell.has_update_gate ? a * at(z) : splat(a));
    });
  }
  for_each_unit(rows, units, [=, takes = cell.takes_candidate](Units at) {
    const Vec weight = at(z), old = at(h), fresh = tanh(at(c));
    at.set(h, fma(weight, takes ? fresh : old, (1.0f - weight) * (takes ? old : fresh)));
  });
}

const OfferCell<Gru, kIsa> gru("gru"), attention_gru("attention_gru");

}  // namespace opweld
