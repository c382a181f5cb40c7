#pragma once

#include <cstdint>

#include "core/isa.h"

namespace opweld {

// The maximum of each column of `count` matrices, each `steps` by `width`. As in TensorFlow, a NaN
// wins, and the maximum of nothing is -inf.
template <Isa>
void max_over_steps(const float* x, int64_t count, int64_t steps, int64_t width, float* result);

}  // namespace opweld
