#include "core/dense/products.h"
#include "core/simd_lanes.h"

namespace opweld::dense {
namespace {

// The tallest tile of two vectors that fits the registers: 32 of them, or 16.
constexpr int kTall = kIsa == Isa::avx512 || kIsa == Isa::neon ? 8 : kIsa == Isa::scalar ? 2 : 6;

// The last vector of a row has `lanes` values.
template <int kRows, int kVectors>
OPWELD_INLINE void multiply_tile(Matrix left, ConstRows right, int64_t depth, int lanes,
                                 Rows result) {
  Vec sums[kRows][kVectors];
  OPWELD_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Vec{};
  for (int64_t k = 0; k < depth; ++k) {
    Vec weights[kVectors];
    OPWELD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      weights[v] = load(right[k] + v * kLanes, v + 1 < kVectors ? kLanes : lanes);
    }
    OPWELD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec x = splat(left.data[r * left.down + k * left.across]);
      OPWELD_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(x, weights[v], sums[r][v]);
    }
  }
  OPWELD_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors, v = i % kVectors;
    store(result[r] + v * kLanes, sums[r][v], v + 1 < kVectors ? kLanes : lanes);
  }
}

template <int kRows, int kVectors>
OPWELD_INLINE void multiply_rows(Matrix left, ConstRows right, int64_t rows, int64_t depth,
                                 int lanes, Rows result) {
  for (; rows >= kRows; rows -= kRows) {
    multiply_tile<kRows, kVectors>(left, right, depth, lanes, result);
    left.data += kRows * left.down;
    result.data += kRows * result.stride;
  }
  if constexpr (kRows > 1)
    multiply_rows<kRows / 2, kVectors>(left, right, rows, depth, lanes, result);
}

}  // namespace

template <>
void multiply_unpacked<kIsa>(Matrix left, ConstRows right, int64_t rows, int64_t depth,
                             int64_t columns, Rows result) {
  for (int64_t column = 0; column < columns; column += 2 * kLanes) {
    const int count = columns - column < 2 * kLanes ? columns - column : 2 * kLanes;
    const ConstRows from{right.data + column, right.stride};
    const Rows to{result.data + column, result.stride};
    count > kLanes ? multiply_rows<kTall, 2>(left, from, rows, depth, count - kLanes, to)
                   : multiply_rows<kTall, 1>(left, from, rows, depth, count, to);
  }
}

template <>
void dot_rows<kIsa>(const float* left, int64_t rows, int64_t depth, const float* vector, float bias,
                    float* result) {
  for (int64_t row = 0; row < rows; ++row, left += depth) {
    Vec sums[2] = {};
    int64_t k = 0;
    for (; k + 2 * kLanes <= depth; k += 2 * kLanes) {
      sums[0] = fma(load(left + k), load(vector + k), sums[0]);
      sums[1] = fma(load(left + k + kLanes), load(vector + k + kLanes), sums[1]);
    }
    for_each_vector(depth - k, [&](int64_t i, int lanes) {
      sums[0] = fma(load(left + k + i, lanes), load(vector + k + i, lanes), sums[0]);
    });
    result[row] = sum_lanes(sums[0] + sums[1]) + bias;
  }
}

}  // namespace opweld::dense
