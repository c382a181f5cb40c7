#pragma once

#include <cstdint>
#include <vector>

#include "core/buffer.h"
#include "core/dense/elementwise.h"

namespace opweld::dense {

// Consecutive element-wise steps of one width, as instructions for `run_chain`.
class Chain {
 public:
  static constexpr int kMaxSteps = 24;

  struct Operand {
    // A temporary lives for one chunk. `index` counts those of its kind.
    enum { place, temporary, table } kind;
    int64_t index, period = 0;
  };

  explicit Chain(Isa isa) : isa_(isa) {}

  void add(Function instruction) { instructions_.push_back(instruction); }
  void add(Operand operand) { operands_.push_back(operand); }
  Operand new_temporary() { return {Operand::temporary, temporaries_++}; }
  // A constant that repeats along the row.
  Operand new_table(const float* values, int64_t size);

  void operator()(float* const* places, int64_t count) const;

 private:
  Isa isa_;
  int64_t temporaries_ = 0;
  std::vector<Function> instructions_;
  std::vector<Operand> operands_;
  std::vector<Buffer> tables_;
};

}  // namespace opweld::dense
