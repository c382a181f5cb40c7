// One step of a GRU, with x the step's input and h the state:
//
//   z = sigmoid(x Wz + h Uz + bz)        c = tanh(x Wc + bc + (r * h) Uc)        reset before
//   r = sigmoid(x Wr + h Ur + br)        c = tanh(x Wc + bc + r * (h Uc + bu))   reset after
//   h' = z * h + (1 - z) * c
#pragma once

#include <vector>

#include "core/matmul.h"

namespace opweld {

struct GruCell {
  // From the matrices [Wz Wr Wc] and [Uz Ur Uc], and the vector [bz br bc bu].
  GruCell(int64_t features, int64_t units, const float* w, const float* u, const float* b,
          bool reset_after)
      : features(features),
        units(units),
        reset_after(reset_after),
        input({w, 3 * units}, features, 3 * units),
        gates({u, 3 * units}, units, 2 * units),
        candidate({u + 2 * units, 3 * units}, units, units),
        biases(b, b + 4 * units) {}

  int64_t features, units;
  bool reset_after;
  PackedMatrix input, gates, candidate;
  std::vector<float> biases;
};

// Advances `rows` states by a step. `projected` holds x [Wz Wr Wc] + [bz br bc], and is
// overwritten, as is `scratch`, which is as large as `states`. All three are dense matrices.
template <Isa>
void advance(const GruCell& cell, int64_t rows, float* projected, float* states, float* scratch);

}  // namespace opweld
