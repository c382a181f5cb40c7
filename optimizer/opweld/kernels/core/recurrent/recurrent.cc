// Runs a `Recurrence` of `plans/recurrent.py`. This file checks the plan and each request.
#include <algorithm>

#include "core/recurrent/sequence.h"

namespace opweld {
namespace {

constexpr int64_t kMostInputs = 1 << 16;

struct Operand {
  Operand(const Field& field,
          std::initializer_list<std::string_view> layouts = {"bt", "tb", "btf", "tbf"}) {
    if (field.is_none()) return;
    input = field["source"].integer(0, kMostInputs);
    axes = layouts.begin()[field["axes"].choice<int>(layouts)];
    broadcasts = field["broadcasts"].flag();
  }

  explicit operator bool() const { return input >= 0; }
  bool time_major() const { return axes[0] == 't'; }

  int64_t input = -1;
  std::string_view axes;
  bool broadcasts = false;
};

Order read_order(const Field& field, bool has_lengths) {
  const Order order = field.choice<Order>({"forward", "backward", "backward_within_length"});
  field.require(has_lengths || order != Order::backward_within_length, "needs checked lengths");
  return order;
}

template <class T>
Sequences<T> sequences(T* data, int64_t rows, int64_t steps, int64_t width, bool time_major) {
  const int64_t row_stride = rows == 1 ? 0 : time_major ? width : steps * width;
  return {data, steps, row_stride, time_major ? rows * width : width};
}

class Recurrent : public Kernel {
 public:
  explicit Recurrent(const Field& plan)
      : x_(plan["x"]),
        mask_(plan["mask"]),
        lengths_(plan["lengths"], {"b", "bf"}),
        scores_(plan["scores"]),
        result_(plan["result"].choice<Result>({"btf", "tbf", "bf"})),
        steps_(plan["steps"].is_none() ? -1 : plan["steps"].integer(0)),
        only_last_(plan["only_last"].flag() || result_ == Result::last),
        needs_a_step_(plan["needs_a_step"].flag()),
        takes_scalar_length_(lengths_ && plan["lengths"]["takes_scalar"].flag()),
        checks_lengths_(lengths_ && plan["lengths"]["checked"].flag()) {
    for (const Field& field : plan["directions"].items()) {
      Direction& added = directions_.emplace_back();
      added.cell.reset(load_cell(field["cell"]));
      added.initial = field["initial"].integers(0, kMostInputs);
      added.reads = read_order(field["reads"], checks_lengths_);
      added.writes = read_order(field["writes"], checks_lengths_);
      added.pads = field["pads"].choice<Pads>({"zeros", "previous", "state"});
      const size_t given = added.initial.size();
      field.require(!given || given == added.cell->states.size(), "lacks an initial state");
      field.require(added.cell->features == directions_[0].cell->features, "has other features");
      field.require(scores_ || !added.cell->attends, "needs scores");
      width_ += added.cell->states[0];
    }
    plan.require(x_ && !directions_.empty(), "needs an input and a direction");
  }

  void run(Call& call) const override {
    const Batch batch = read_batch(call);
    const int64_t steps = only_last_ ? 1 : batch.x.steps, rows = batch.rows;
    const Shape shapes[] = {{rows, steps, width_}, {steps, rows, width_}, {rows, width_}};
    const Tensor result = call.allocate<float>(0, shapes[int(result_)]);
    std::vector<Run> runs;
    int64_t column = 0, output = 1;
    for (const Direction& direction : directions_) {
      const std::vector<int64_t>& widths = direction.cell->states;
      ConstRows* initial = call.scratch.filled<ConstRows>(widths.size(), {});
      Rows* final = call.scratch.take<Rows>(widths.size());
      for (size_t k = 0; k < widths.size(); ++k) {
        final[k] = {call.allocate<float>(output++, {rows, widths[k]}).data<float>(), widths[k]};
        if (direction.initial.empty()) continue;
        const Tensor state = call.input(direction.initial[k]);
        if (state.rank() != 2 || !fits(state.dim(0), rows, x_) || state.dim(1) != widths[k]) {
          fail("an initial state has shape ", state.shape(), ", not ", Shape{rows, widths[k]});
        }
        initial[k] = {state.data<float>(), state.dim(0) == 1 ? 0 : widths[k]};
      }
      float* first = result.size() ? result.data<float>() + column : nullptr;
      const auto outputs = sequences(first, rows, steps, width_, result_ == Result::time_major);
      runs.push_back({&direction, initial, final, outputs, only_last_});
      column += widths[0];
    }
    run_directions(call, batch, runs);
  }

 private:
  enum class Result { batch_major, time_major, last };

  static bool fits(int64_t found, int64_t rows, const Operand& operand) {
    return found == rows || (found == 1 && operand.broadcasts);
  }

  Batch read_batch(Call& call) const {
    Batch batch{count_rows(call)};
    batch.x = read<float>(call, x_, "input", batch.rows, 0, directions_[0].cell->features);
    const int64_t steps = batch.x.steps;
    require(steps > 0 || !needs_a_step_, "the recurrent layer's input has no steps");
    require(steps_ < 0 || steps == steps_, "expected ", steps_, " steps, but there are ", steps);
    if (mask_) batch.mask = read<bool>(call, mask_, "mask", batch.rows, steps, 1);
    if (scores_) batch.scores = read<float>(call, scores_, "scores", batch.rows, steps, 1);
    if (lengths_) batch.lengths = read_lengths(call, batch.rows, steps);
    return batch;
  }

  // One row of `x` may stand for as many as another input has.
  int64_t count_rows(Call& call) const {
    int64_t rows = 1;
    const auto consider = [&](int64_t input, int axis) {
      if (rows != 1) return;
      if (const Tensor given = call.input(input); given.rank() > axis) rows = given.dim(axis);
    };
    for (const Operand* operand : {&x_, &mask_, &lengths_, &scores_}) {
      if (*operand) consider(operand->input, operand->time_major());
    }
    for (const Direction& direction : directions_) {
      for (int64_t input : direction.initial) consider(input, 0);
    }
    return rows;
  }

  template <class T>
  Sequences<const T> read(Call& call, const Operand& operand, const char* name, int64_t rows,
                          int64_t least_steps, int64_t width) const {
    const Tensor given = call.input(operand.input);
    const int rank = operand.axes.size(), row_axis = operand.time_major();
    if (given.rank() != rank || (rank == 3 ? given.dim(2) : 1) != width ||
        !fits(given.dim(row_axis), rows, operand) || given.dim(1 - row_axis) < least_steps) {
      fail("the recurrent layer's ", name, " has shape ", given.shape(), ", but needs rank ", rank,
           ", ", rows, " rows, ", least_steps, " or more steps, and ", width, " values in each");
    }
    return sequences<const T>(given.data<T>(), given.dim(row_axis), given.dim(1 - row_axis), width,
                              operand.time_major());
  }

  // A loop takes any length, as an int32. `ReverseSequence` takes only those that fit the steps.
  const int64_t* read_lengths(Call& call, int64_t rows, int64_t steps) const {
    const Tensor given = call.input(lengths_.input);
    const int rank = lengths_.axes.size();
    const bool one_each = given.rank() == rank && given.dim(0) == given.size();
    if (given.rank() == 0 ? !takes_scalar_length_
                          : !one_each || !fits(given.dim(0), rows, lengths_)) {
      fail("expected ", rows, " sequence lengths, but they have shape ", given.shape());
    }
    int64_t* lengths = call.scratch.take<int64_t>(rows);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t at = given.size() == 1 ? 0 : row;
      const int64_t length =
          given.type() == Type::int64 ? given.data<int64_t>()[at] : given.data<int32_t>()[at];
      if (checks_lengths_ && (length < 0 || length > steps)) {
        fail("the sequence length ", length, " is not between 0 and ", steps);
      }
      lengths[row] = std::clamp<int64_t>(static_cast<int32_t>(length), 0, steps);
    }
    return lengths;
  }

  Operand x_, mask_, lengths_, scores_;
  Result result_;
  int64_t steps_, width_ = 0;
  bool only_last_, needs_a_step_, takes_scalar_length_, checks_lengths_;
  std::vector<Direction> directions_;
};

const Offer<Recurrent> recurrent_op("OpweldRecurrent");

}  // namespace
}  // namespace opweld
