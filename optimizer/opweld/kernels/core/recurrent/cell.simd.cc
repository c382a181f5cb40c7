#include "core/recurrent/cell.h"

#include "core/simd_math.h"

namespace opweld {
namespace {

// Calls `visit(row, offset, lanes)` for each vector of a matrix.
template <class Visit>
OPWELD_INLINE void for_each_unit(int64_t rows, int64_t units, Visit visit) {
  for (int64_t row = 0; row < rows; ++row) {
    for_each_vector(units, [&](int64_t i, int lanes)
                               __attribute__((always_inline)) { visit(row, i, lanes); });
  }
}

}  // namespace

template <>
void advance<kIsa>(const GruCell& cell, int64_t rows, float* projected, float* states,
                   float* scratch) {
  const int64_t units = cell.units;
  const Rows z{projected, 3 * units}, r{projected + units, 3 * units};
  const Rows c{projected + 2 * units, 3 * units}, h{states, units}, other{scratch, units};

  // Each loop is short, so that the CPU overlaps the long chains of several of its iterations.
  multiply<kIsa>(h, rows, cell.gates, z, z);
  for_each_unit(rows, 2 * units, [&](int64_t row, int64_t i, int lanes) __attribute__((always_inline)) {
    store(z[row] + i, sigmoid(load(z[row] + i, lanes)), lanes);
  });
  if (cell.reset_after) {
    multiply<kIsa>(h, rows, cell.candidate, {cell.biases.data() + 3 * units, 0}, other);
    for_each_unit(rows, units, [&](int64_t row, int64_t i, int lanes) {
      const Vec reset = load(r[row] + i, lanes), recurrent = load(other[row] + i, lanes);
      store(c[row] + i, fma(reset, recurrent, load(c[row] + i, lanes)), lanes);
    });
  } else {
    for_each_unit(rows, units, [&](int64_t row, int64_t i, int lanes) {
      store(other[row] + i, load(r[row] + i, lanes) * load(h[row] + i, lanes), lanes);
    });
    multiply<kIsa>(other, rows, cell.candidate, c, c);
  }
  for_each_unit(rows, units, [&](int64_t row, int64_t i, int lanes) __attribute__((always_inline)) {
    const Vec kept = load(z[row] + i, lanes), candidate = tanh(load(c[row] + i, lanes));
    store(h[row] + i, fma(kept, load(h[row] + i, lanes), (1.0f - kept) * candidate), lanes);
  });
}

}  // namespace opweld
