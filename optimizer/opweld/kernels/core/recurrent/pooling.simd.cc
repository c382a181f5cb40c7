#include "core/recurrent/pooling.h"

#include "core/simd.h"

namespace opweld {
namespace {

// Few enough rows for the hardware's prefetcher to follow each of them.
constexpr int64_t kStepsAtOnce = 8;

}  // namespace

template <>
void max_over_steps<kIsa>(const float* x, int64_t count, int64_t steps, int64_t width,
                          float* result) {
  for (int64_t matrix = 0; matrix < count; ++matrix, result += width) {
    for (int64_t i = 0; i < width; ++i) result[i] = -__builtin_inff();
    for (int64_t left = steps; left > 0; left -= kStepsAtOnce) {
      const int64_t rows = left < kStepsAtOnce ? left : kStepsAtOnce;
      for_each_vector(width, [&](int64_t i, int lanes) __attribute__((always_inline)) {
        Vec highest = load(result + i, lanes);
        IntVec any_nan{};
        for (int64_t row = 0; row < rows; ++row) {
          const Vec value = load(x + row * width + i, lanes);
          any_nan |= value != value;
          highest = at_least(highest, value);
        }
        // All ones is a NaN.
        store(result + i, from_bits(bits_of(highest) | any_nan), lanes);
      });
      x += rows * width;
    }
  }
}

}  // namespace opweld
