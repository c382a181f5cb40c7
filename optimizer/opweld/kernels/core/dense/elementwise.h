// Runs a chain of element-wise functions in one pass over memory. A chunk of the running value
// stays in registers from one instruction to the next, and other operands stream past it.
#pragma once

#include <cstdint>

#include "core/isa.h"

namespace opweld::dense {

// Comparisons give 1 or 0, and `select` takes any other value than 0 as true.
enum class Function : uint8_t {
  // Of the running value alone.
  negate,
  abs,
  square,
  sqrt,
  exp,
  log,
  log1p,
  tanh,
  sigmoid,
  erf,
  erfc,
  relu,
  relu_without_nan,
  // Of the running value and one operand.
  load,
  store,
  add,
  multiply,
  subtract,
  subtract_from,
  divide,
  divide_into,
  maximum,
  minimum,
  less,
  greater,
  less_equal,
  greater_equal,
  equal,
  not_equal,
  // Of the running value and two operands.
  select,
};

// No path takes more than this many values at a time, and each takes a divisor of it.
inline constexpr int kChunk = 128;

// An operand that is read or written front to back, and starts over at its end. One that repeats
// holds at least kChunk values, and its first kChunk again past its end. An empty one stays put.
struct Stream {
  float *at, *begin, *end;
};

// Runs the instructions over `count` values. They take their operands from `streams` in order.
template <Isa>
void run_chain(const Function* instructions, int length, Stream* streams, int64_t count);

}  // namespace opweld::dense
