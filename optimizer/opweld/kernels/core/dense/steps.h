// The steps of a dense program, as the `steps` attribute spells them. docs/kernels.md lists them.
//
// A step is `name operand... : parameter...`, where an operand is the number of an earlier step.
// Each step gives one flat row of floats for each example, and the last step is the result.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/dense/elementwise.h"

namespace opweld::dense {

enum class Kind {
  input,
  constant,
  same_batch,
  elementwise,
  matmul,
  product,
  gather,
  concat,
  sum,
  softmax
};

struct Step {
  Kind kind;
  // For an element-wise step: the function, and the one that takes its operands the other way
  // round.
  Function function;
  std::optional<Function> reversed;
  std::vector<int> operands;
  std::vector<int64_t> parameters;
  // Values per example. For a constant, which all examples share, its size.
  int64_t width = 0;
};

// Throws std::invalid_argument unless every step stays within its operands. `constant` steps are
// checked against their weights later, and `input` steps against each request.
std::vector<Step> parse_steps(const std::vector<std::string>& texts);

}  // namespace opweld::dense
