#pragma once

#include <cstdint>

#include "core/isa.h"

namespace opweld {

// The softmax of each row. `result` may be `logits`. As in TensorFlow, a row of nothing but -inf
// gives NaN. So does one that holds NaN or +inf, except that with oneDNN its other entries give 0.
template <Isa>
void softmax(const float* logits, int64_t rows, int64_t width, float* result);

}  // namespace opweld
