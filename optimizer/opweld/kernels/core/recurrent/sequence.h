// Runs cells over a batch of sequences. A step that is padding costs no arithmetic: each row moves
// from one of its real steps to the next, beside rows that have about as many.
#pragma once

#include <memory>

#include "core/kernel.h"
#include "core/recurrent/cell.h"

namespace opweld {

// `plans/recurrent.py` describes these.
enum class Order { forward, backward, backward_within_length };
enum class Pads { zeros, previous, state };

struct Direction {
  std::unique_ptr<const Cell> cell;
  std::vector<int64_t> initial;
  Order reads, writes;
  Pads pads;
};

// A batch of sequences, in either layout.
template <class T>
struct Sequences {
  T* data = nullptr;
  int64_t steps = 0, row_stride = 0, step_stride = 0;
};

struct Batch {
  int64_t rows = 0;
  Sequences<const float> x;
  // These may have more steps than `x`.
  Sequences<const bool> mask;
  Sequences<const float> scores;
  // Each from 0 to the steps.
  const int64_t* lengths = nullptr;
};

// One direction's part in a call.
struct Run {
  const Direction* direction;
  // For each state. An initial state without data is zeros.
  const ConstRows* initial;
  const Rows* final;
  Sequences<float> outputs;
  bool only_last;
};

void run_directions(Call& call, const Batch& batch, const std::vector<Run>& runs);

}  // namespace opweld
