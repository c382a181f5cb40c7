// Copies and sums over short runs, where a call of memcpy would cost more than the work.
#pragma once

#include <cstdint>

#include "core/matmul.h"

namespace opweld::dense {

// Equally long runs of values, `stride` apart within a run. A stride of 0 repeats a value.
struct Runs {
  const int64_t* starts;
  int64_t count, length, stride;
};

// Writes the runs of each row of `from`, one after another, to `to`.
template <Isa>
void gather_runs(ConstRows from, int64_t rows, Runs runs, float* to);

template <Isa>
void copy_rows(ConstRows from, int64_t rows, int64_t length, Rows to);

// Sums an array of shape [outer, count, inner] over its middle axis.
template <Isa>
void sum_middle(const float* from, int64_t outer, int64_t count, int64_t inner, float* to);

}  // namespace opweld::dense
