#include "core/dense/movement.h"
#include "core/simd.h"

namespace opweld::dense {
namespace {

template <int kLength>
struct CopyOf {
  void operator()(const float* from, float* to) const {
    std::memcpy(to, from, kLength * sizeof(float));
  }
};

// Calls `use` with the quickest function that copies `length` values. The usual widths of an
// embedding take a single instruction.
template <class Use>
OPWELD_INLINE void with_copier(int64_t length, Use use) {
  if (length == 1) return use(CopyOf<1>());
  if (length == 4) return use(CopyOf<4>());
  if (length == 8) return use(CopyOf<8>());
  if (length == 16) return use(CopyOf<16>());
  use([length](const float* from, float* to) {
    for_each_vector(length,
                    [&](int64_t i, int lanes) { store(to + i, load(from + i, lanes), lanes); });
  });
}

template <class Move>
OPWELD_INLINE void for_each_run(ConstRows from, int64_t rows, Runs runs, float* to, Move move) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t run = 0; run < runs.count; ++run, to += runs.length) {
      move(from[row] + runs.starts[run], to);
    }
  }
}

}  // namespace

template <>
void gather_runs<kIsa>(ConstRows from, int64_t rows, Runs runs, float* to) {
  const int64_t length = runs.length, stride = runs.stride;
  if (length == 1 || stride == 1) {
    with_copier(length, [=](auto copy) { for_each_run(from, rows, runs, to, copy); });
  } else if (stride == 0) {
    for_each_run(from, rows, runs, to, [=](const float* run, float* out) {
      const Vec value = splat(*run);
      for_each_vector(length, [=](int64_t i, int lanes) { store(out + i, value, lanes); });
    });
  } else {
    for_each_run(from, rows, runs, to, [=](const float* run, float* out) {
      for (int64_t i = 0; i < length; ++i) out[i] = run[i * stride];
    });
  }
}

template <>
void copy_rows<kIsa>(ConstRows from, int64_t rows, int64_t length, Rows to) {
  with_copier(length, [=](auto copy) {
    for (int64_t row = 0; row < rows; ++row) copy(from[row], to[row]);
  });
}

template <>
void sum_middle<kIsa>(const float* from, int64_t outer, int64_t count, int64_t inner, float* to) {
  for (int64_t i = 0; i < outer; ++i, from += count * inner, to += inner) {
    if (inner == 1) {
      Vec sums{};
      for_each_vector(count, [&](int64_t k, int lanes) { sums += load(from + k, lanes); });
      *to = sum_lanes(sums);
      continue;
    }
    for_each_vector(inner, [&](int64_t j, int lanes) {
      Vec sums{};
      for (int64_t k = 0; k < count; ++k) sums += load(from + k * inner + j, lanes);
      store(to + j, sums, lanes);
    });
  }
}

}  // namespace opweld::dense
