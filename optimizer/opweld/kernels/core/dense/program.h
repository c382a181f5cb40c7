// A dense program, planned for one set of weights. It takes a block of examples through every step
// before it starts on the next block, so that intermediate values stay in the cache.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "core/isa.h"
#include "core/dense/steps.h"

namespace opweld::dense {

struct Weight {
  const float* data;
  int64_t size;
};

class Program {
 public:
  // Copies what it needs of `weights`. `group` picks the slice of each constant that has several.
  Program(const std::vector<Step>& steps, const std::vector<Weight>& weights, int64_t group,
          Isa isa);

  // Computes `count` examples from `first` on. Safe to call concurrently.
  void run(const float* const* inputs, int64_t first, int64_t count, float* output) const;

  int64_t block_examples() const { return block_examples_; }
  // In multiply-adds, roughly.
  double work_per_example() const { return work_; }

  // One pass over a block. `places` holds where the block's values are.
  using Stage = std::function<void(float* const* places, int64_t examples)>;

 private:
  friend class Planner;

  // Where a value is: in one of the inputs, in the output, or in scratch memory.
  struct Place {
    enum { input, output, scratch } kind;
    int64_t width;
    int input_index = 0;
  };

  std::vector<Place> places_;
  std::vector<Stage> stages_;
  std::vector<std::unique_ptr<void, void (*)(void*)>> owned_;
  int64_t block_examples_ = 1;
  double work_ = 0;
};

}  // namespace opweld::dense
