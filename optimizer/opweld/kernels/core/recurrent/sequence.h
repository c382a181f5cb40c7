// Runs GRU cells over a batch of sequences. A step that is padding costs no arithmetic: each row
// moves from one of its real steps to the next, beside rows that have about as many.
#pragma once

#include <vector>

#include "core/parallel.h"
#include "core/recurrent/cell.h"

namespace opweld {

// Where iteration i of the loop is on the time axis.
enum class Order {
  forward,
  backward,
  // As `ReverseSequence` has it: the steps past a row's length stay in place.
  backward_within_length
};

// What a padded step puts out: zeros, the last real output or else zeros, or the carried state.
enum class Padding { zeros, previous, state };

struct GruDirection {
  GruCell cell;
  Order reads, writes;
  Padding padding;
};

// A batch of sequences, in either layout.
template <class T>
struct Sequences {
  T* data = nullptr;
  int64_t row_stride = 0, step_stride = 0;

  T* at(int64_t row, int64_t step) const { return data + row * row_stride + step * step_stride; }
};

struct GruBatch {
  int64_t rows = 0, steps = 0;
  Sequences<const float> inputs;
  // Lengths, each from 0 to `steps`, or a mask, or neither.
  const int64_t* lengths = nullptr;
  // A direction that reads backward reads the mask from its end, which may lie past `steps`.
  Sequences<const bool> mask;
  int64_t mask_steps = 0;
};

// One direction's part in a call.
struct GruRun {
  const GruDirection* direction;
  ConstRows initial;
  Rows final;
  // The output of each iteration and of the last one. Either may be left out.
  Sequences<float> sequence;
  Rows last;
};

void run_gru(Isa isa, const GruBatch& batch, const std::vector<GruRun>& runs, Threads threads);

}  // namespace opweld
