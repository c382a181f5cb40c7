// The GRU, with x the step's input and h its one state:
//
//   z = sigmoid(x Wz + bz + h Uz)        c = tanh(x Wc + bc + (r * h) Uc)        without bu
//   r = sigmoid(x Wr + br + h Ur)        c = tanh(x Wc + bc + r * (h Uc + bu))   with it
//   h' = z * h + (1 - z) * c
//
// The input's weights are [Wz Wr Wc]. The parameters are `state_weights` [Uz Ur Uc], `reset_bias`
// (bu, or None), and `takes_candidate`, with which h and c change places in the last line.
#include "core/recurrent/units.h"

namespace opweld {

struct Gru : Cell {
  explicit Gru(const Field& plan) : Cell(plan), units(columns / 3) {
    plan.require(states == Shape{units} && columns == 3 * units, "does not have a GRU's sizes");
    const Field& given = plan["parameters"];
    const std::vector<float> u = floats(given["state_weights"], {units, columns});
    gates = PackedMatrix({u.data(), columns}, units, 2 * units);
    candidate = PackedMatrix({u.data() + 2 * units, columns}, units, units);
    resets_after = !given["reset_bias"].is_none();
    if (resets_after) reset_bias = floats(given["reset_bias"], {units});
    takes_candidate = given["takes_candidate"].flag();
  }

  int64_t units;
  PackedMatrix gates, candidate;
  std::vector<float> reset_bias;
  bool resets_after, takes_candidate;
};

template <>
void advance<kIsa>(const Gru& cell, const Step& step) {
  const int64_t rows = step.rows, units = cell.units;
  const Rows z = step.projected, r = from_column(z, units), c = from_column(r, units);
  const Rows h = step.states, other = step.scratch;

  multiply<kIsa>(h, rows, cell.gates, z, z);
  for_each_unit(rows, 2 * units, [=](Units at) { at.set(z, sigmoid(at(z))); });
  if (cell.resets_after) {
    multiply<kIsa>(h, rows, cell.candidate, {cell.reset_bias.data(), 0}, other);
    for_each_unit(rows, units, [=](Units at) { at.set(c, fma(at(r), at(other), at(c))); });
  } else {
    for_each_unit(rows, units, [=](Units at) { at.set(other, at(r) * at(h)); });
    multiply<kIsa>(other, rows, cell.candidate, c, c);
  }
  for_each_unit(rows, units, [=, takes = cell.takes_candidate](Units at) {
    const Vec weight = at(z), old = at(h), fresh = tanh(at(c));
    at.set(h, fma(weight, takes ? fresh : old, (1.0f - weight) * (takes ? old : fresh)));
  });
}

const OfferCell<Gru, kIsa> gru("gru");

}  // namespace opweld
