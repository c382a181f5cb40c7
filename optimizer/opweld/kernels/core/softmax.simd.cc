#include "core/softmax.h"
#include "core/onednn.h"
#include "core/simd_math.h"

namespace opweld {
namespace {

void subtract_maximum(const float* row, int64_t width, float* result) {
  Vec highest = splat(-__FLT_MAX__);
  for_each_vector(width, [&](int64_t i, int lanes) {
    highest = first_lanes(lanes) ? at_least(highest, load(row + i, lanes)) : highest;
  });
  const float maximum = reduce_lanes(highest, [](Vec a, Vec b) { return at_least(a, b); });
  for_each_vector(width, [&](int64_t i, int lanes) {
    store(result + i, load(row + i, lanes) - maximum, lanes);
  });
}

void normalize(float* row, int64_t width) {
  Vec sums{};
  for_each_vector(width, [&](int64_t i, int lanes) { sums += load(row + i, lanes); });
  const float sum = sum_lanes(sums);
  const float scale = sum != sum && onednn_is_active() ? 0.0f : 1.0f / sum;
  for_each_vector(
      width, [&](int64_t i, int lanes) { store(row + i, load(row + i, lanes) * scale, lanes); });
}

}  // namespace

template <>
void softmax<kIsa>(const float* logits, int64_t rows, int64_t width, float* result) {
  // The exponentials of several rows are taken together, which fills the lanes when rows are short.
  const int64_t block = 1 + 2048 / (width + 1);
  for (int64_t first = 0; first < rows; first += block) {
    const int64_t count = (rows - first < block ? rows - first : block) * width;
    const float* in = logits + first * width;
    float* out = result + first * width;
    for (int64_t i = 0; i < count; i += width) subtract_maximum(in + i, width, out + i);
    for_each_vector(
        count, [&](int64_t i, int lanes) { store(out + i, exp(load(out + i, lanes)), lanes); });
    for (int64_t i = 0; i < count; i += width) normalize(out + i, width);
  }
}

}  // namespace opweld
