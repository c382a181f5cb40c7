// For the cells' own files: a loop over their units.
#pragma once

#include "core/recurrent/cell.h"
#include "core/simd_math.h"

namespace opweld {
inline namespace OPWELD_ISA {

// One vector's place in the matrices of a step.
struct Units {
  int64_t row, first;
  int lanes;

  OPWELD_INLINE Vec operator()(ConstRows from) const { return load(from[row] + first, lanes); }
  OPWELD_INLINE void set(Rows to, Vec value) const { store(to[row] + first, value, lanes); }
};

// Keep `visit` short, so that the CPU overlaps the long chains of several of its calls.
template <class Visit>
[[gnu::flatten]] void for_each_unit(int64_t rows, int64_t units, Visit visit) {
  for (int64_t row = 0; row < rows; ++row) {
    for_each_vector(units, [&](int64_t first, int lanes) { visit(Units{row, first, lanes}); });
  }
}

// Turns the first `width` columns into gates.
inline void open_gates(const Cell& cell, int64_t rows, int64_t width, Rows gates) {
  if (const float slope = cell.gate_slope; slope == slope) {
    for_each_unit(rows, width, [=](Units at) {
      at.set(gates, at_least(at_most(at(gates) * slope + 0.5f, splat(1.0f)), Vec{}));
    });
  } else {
    for_each_unit(rows, width, [=](Units at) { at.set(gates, sigmoid(at(gates))); });
  }
}

OPWELD_INLINE Rows from_column(Rows rows, int64_t column) {
  return {rows.data + column, rows.stride};
}

}  // namespace OPWELD_ISA
}  // namespace opweld
