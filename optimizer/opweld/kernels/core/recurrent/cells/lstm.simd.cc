// The LSTM, with x the step's input, and the states h and c in that order:
//
//   i = sigmoid(x Wi + bi + h Ui + pi * c)        c' = clip(f * c + i * g)
//   f = sigmoid(x Wf + bf + h Uf + pf * c)        o = sigmoid(x Wo + bo + h Uo + po * c')
//   g = tanh(x Wg + bg + h Ug)                    h' = clip((o * tanh(c')) P)
//
// The input's weights are [Wi Wf Wo Wg], and the parameter `state_weights` is [Ui Uf Uo Ug]. The
// others may be None: `peepholes` [pi; pf; po], `projection` P, and the pairs of a lower and an
// upper limit, `cell_clip` and `output_clip`.
#include "core/recurrent/units.h"

namespace opweld {

struct Lstm : Cell {
  explicit Lstm(const Field& plan) : Cell(plan), units(columns / 4) {
    const Field& given = plan["parameters"];
    const bool projects = !given["projection"].is_none();
    plan.require(states.size() == 2 && states[1] == units && columns == 4 * units &&
                     (projects || states[0] == units),
                 "does not have an LSTM's sizes");
    const std::vector<float> u = floats(given["state_weights"], {states[0], columns});
    for (int half : {0, 1}) {
      halves[half] = PackedMatrix({u.data() + half * 2 * units, columns}, states[0], 2 * units);
    }
    if (projects) {
      const std::vector<float> p = floats(given["projection"], {units, states[0]});
      projection = PackedMatrix({p.data(), states[0]}, units, states[0]);
    }
    if (!given["peepholes"].is_none()) peepholes = floats(given["peepholes"], {3, units});
    if (!given["cell_clip"].is_none()) cell_clip = floats(given["cell_clip"], {2});
    if (!given["output_clip"].is_none()) output_clip = floats(given["output_clip"], {2});
  }

  int64_t units;
  PackedMatrix halves[2], projection;
  std::vector<float> peepholes, cell_clip, output_clip;
};

namespace {

void clip(const float* limits, int64_t rows, int64_t units, Rows values) {
  if (!limits) return;
  const Vec low = splat(limits[0]), high = splat(limits[1]);
  for_each_unit(rows, units,
                [=](Units at) { at.set(values, at_least(at_most(at(values), high), low)); });
}

void peep(const float* weights, int64_t rows, int64_t units, Rows c, Rows gate) {
  for_each_unit(rows, units,
                [=](Units at) { at.set(gate, fma(at({weights, 0}), at(c), at(gate))); });
}

}  // namespace

template <>
void advance<kIsa>(const Lstm& cell, const Step& step) {
  const int64_t rows = step.rows, units = cell.units;
  const Rows i = step.projected, f = from_column(i, units), o = from_column(f, units);
  const Rows g = from_column(o, units), h = step.states, c = from_column(h, cell.states[0]);
  const float* peepholes = cell.peepholes.data();

  // Where only half of the weights fit the cache, that half is the one that the last step ended on.
  for (int64_t half : {step.round % 2, 1 - step.round % 2}) {
    multiply<kIsa>(h, rows, cell.halves[half], half ? o : i, half ? o : i);
  }
  if (peepholes) {
    peep(peepholes, rows, units, c, i);
    peep(peepholes + units, rows, units, c, f);
  }
  open_gates(cell, rows, (peepholes ? 2 : 3) * units, i);
  for_each_unit(rows, units, [=](Units at) { at.set(c, fma(at(f), at(c), at(i) * tanh(at(g)))); });
  clip(cell.cell_clip.data(), rows, units, c);
  if (peepholes) {
    peep(peepholes + 2 * units, rows, units, c, o);
    open_gates(cell, rows, units, o);
  }
  const Rows output = cell.projection.columns() ? step.scratch : h;
  for_each_unit(rows, units, [=](Units at) { at.set(output, at(o) * tanh(at(c))); });
  if (cell.projection.columns()) multiply<kIsa>(output, rows, cell.projection, {}, h);
  clip(cell.output_clip.data(), rows, cell.states[0], h);
}

const OfferCell<Lstm, kIsa> lstm("lstm");

}  // namespace opweld
