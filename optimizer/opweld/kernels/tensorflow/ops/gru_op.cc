// One or more GRU directions over the same input. Attributes that are lists have an entry for each.
//
//   x         [rows, steps, features], or time-major
//   padding   nothing, lengths [rows], or a mask [rows, steps] that may have a third axis of 1
//   initial   each direction's first state [rows, units], or a scalar zero
//   outputs   the directions side by side: the output of every step, or of the last
#include <algorithm>

#include "core/recurrent/sequence.h"
#include "tensorflow/op.h"

namespace opweld {
namespace {

enum class Result { time_major, batch_major, last };

// The enumerator that `name` stands for, given the names of all of them in order.
template <class Enum>
Enum parse(const std::string& name, std::initializer_list<std::string_view> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  require(found != names.end(), "unknown setting ", name);
  return static_cast<Enum>(found - names.begin());
}

Order parse_order(const std::string& name) {
  return parse<Order>(name, {"forward", "backward", "backward_within_length"});
}

GruCell make_cell(const Tensor& w, const Tensor& u, const Tensor& b, int64_t units, bool after) {
  require(units > 0 && u.shape() == Shape{units, 3 * units} && b.shape() == Shape{4 * units} &&
              w.shape() == Shape{w.dim(0), 3 * units},
          "the weights do not fit ", units, " units");
  return {w.dim(0), units, w.data<float>(), u.data<float>(), b.data<float>(), after};
}

std::vector<GruDirection> read_directions(const Attrs& attrs) {
  const auto w = attrs.tensors("input_weights"), u = attrs.tensors("state_weights");
  const auto b = attrs.tensors("biases");
  const auto units = attrs.integers("units"), reset_after = attrs.integers("reset_after");
  const auto reads = attrs.texts("reads"), writes = attrs.texts("writes");
  const auto pads = attrs.texts("pads");
  const size_t count = attrs.integer("N");
  for (size_t size : {w.size(), u.size(), b.size(), units.size(), reset_after.size(), reads.size(),
                      writes.size(), pads.size()}) {
    require(size == count, "each list needs an entry for each direction");
  }
  std::vector<GruDirection> directions;
  for (size_t i = 0; i < count; ++i) {
    directions.push_back({make_cell(w[i], u[i], b[i], units[i], reset_after[i]),
                          parse_order(reads[i]), parse_order(writes[i]),
                          parse<Padding>(pads[i], {"zeros", "previous", "state"})});
  }
  return directions;
}

template <class T>
Sequences<T> sequences(T* data, int64_t rows, int64_t steps, int64_t width, bool time_major) {
  return {data, time_major ? width : steps * width, time_major ? rows * width : width};
}

class Gru {
 public:
  explicit Gru(const Attrs& attrs)
      : directions_(read_directions(attrs)),
        result_(parse<Result>(attrs.text("result"), {"time_major", "batch_major", "last"})),
        time_major_(attrs.flag("time_major")),
        mask_time_major_(attrs.flag("mask_time_major")),
        needs_a_step_(attrs.flag("needs_a_step")),
        broadcasts_(attrs.flag("broadcasts")) {
    const std::vector<Type> padding = attrs.types("Tpadding");
    require(padding.size() <= 1, "there can be only one mask or vector of lengths");
    padded_ = !padding.empty();
    for (const GruDirection& direction : directions_) {
      width_ += direction.cell.units;
      reverses_lengths_ |= direction.reads == Order::backward_within_length ||
                           direction.writes == Order::backward_within_length;
    }
    zeros_.resize(width_);
    require(!reverses_lengths_ || (padded_ && padding[0] != Type::boolean),
            "the lengths are missing");
  }

  void compute(Context& context) const {
    const Tensor x = context.input(0);
    GruBatch batch = read_inputs(x);
    const Tensor padding = padded_ ? context.input(1) : Tensor();
    std::vector<int64_t> lengths;
    if (padded_ && padding.type() == Type::boolean) {
      read_mask(padding, batch);
    } else if (padded_) {
      lengths = read_lengths(padding, batch);
      batch.lengths = lengths.data();
    }

    const Tensor result = context.allocate<float>(0, result_shape(batch));
    std::vector<Tensor> held;
    std::vector<GruRun> runs;
    int64_t column = 0;
    double work = 0;
    for (const GruDirection& direction : directions_) {
      const int64_t index = runs.size(), units = direction.cell.units;
      GruRun& run = runs.emplace_back(GruRun{&direction});
      run.initial =
          read_initial(held.emplace_back(context.input(1 + padded_ + index)), batch, units);
      held.push_back(context.allocate<float>(1 + index, {batch.rows, units}));
      run.final = {held.back().data<float>(), units};
      if (result.size() > 0) place_result(result.data<float>() + column, batch, run);
      column += units;
      work += 3.0 * batch.rows * batch.steps * units * (units + direction.cell.features);
    }
    run_gru(active_isa(), batch, runs, context.threads_for(work));
  }

 private:
  GruBatch read_inputs(const Tensor& x) const {
    for (const GruDirection& direction : directions_) {
      require(x.rank() == 3 && x.dim(2) == direction.cell.features, "the GRU takes sequences of ",
              direction.cell.features, " features, but its input has shape ", x.shape());
    }
    GruBatch batch;
    batch.rows = x.dim(time_major_ ? 1 : 0);
    batch.steps = x.dim(time_major_ ? 0 : 1);
    require(batch.steps > 0 || !needs_a_step_, "the GRU's input has no steps");
    batch.inputs =
        sequences<const float>(x.data<float>(), batch.rows, batch.steps, x.dim(2), time_major_);
    return batch;
  }

  void read_mask(const Tensor& mask, GruBatch& batch) const {
    if (batch.steps == 0) return;
    const int64_t rows = mask.dim(mask_time_major_ ? 1 : 0);
    batch.mask_steps = mask.dim(mask_time_major_ ? 0 : 1);
    require((mask.rank() == 2 || (mask.rank() == 3 && mask.dim(2) == 1)) && fits(rows, batch) &&
                batch.mask_steps >= batch.steps,
            "a mask of shape ", mask.shape(), " does not cover ", batch.rows, " rows of ",
            batch.steps, " steps");
    batch.mask =
        sequences<const bool>(mask.data<bool>(), rows, batch.mask_steps, 1, mask_time_major_);
    if (rows == 1) batch.mask.row_stride = 0;
  }

  // A loop takes any length, as an int32. `ReverseSequence` takes only those that fit the steps.
  std::vector<int64_t> read_lengths(const Tensor& given, const GruBatch& batch) const {
    require(given.shape() == Shape{batch.rows}, "expected ", batch.rows,
            " sequence lengths, but they have shape ", given.shape());
    std::vector<int64_t> lengths(batch.rows);
    if (given.type() == Type::int64) {
      std::copy_n(given.data<int64_t>(), batch.rows, lengths.data());
    } else {
      std::copy_n(given.data<int32_t>(), batch.rows, lengths.data());
    }
    for (int64_t& length : lengths) {
      if (reverses_lengths_ && (length < 0 || length > batch.steps)) {
        fail("the sequence length ", length, " is not between 0 and ", batch.steps);
      }
      length = std::clamp<int64_t>(static_cast<int32_t>(length), 0, batch.steps);
    }
    return lengths;
  }

  ConstRows read_initial(const Tensor& state, const GruBatch& batch, int64_t units) const {
    if (state.rank() == 0 && *state.data<float>() == 0) return {zeros_.data(), 0};
    require(state.rank() == 2 && fits(state.dim(0), batch) && state.dim(1) == units,
            "the initial state has shape ", state.shape(), " instead of ",
            Shape{batch.rows, units});
    return {state.data<float>(), state.dim(0) == 1 ? 0 : units};
  }

  bool fits(int64_t rows, const GruBatch& batch) const {
    return rows == batch.rows || (rows == 1 && broadcasts_);
  }

  Shape result_shape(const GruBatch& batch) const {
    if (result_ == Result::time_major) return {batch.steps, batch.rows, width_};
    if (result_ == Result::batch_major) return {batch.rows, batch.steps, width_};
    return {batch.rows, width_};
  }

  void place_result(float* first, const GruBatch& batch, GruRun& run) const {
    if (result_ == Result::last) {
      run.last = {first, width_};
    } else {
      run.sequence =
          sequences(first, batch.rows, batch.steps, width_, result_ == Result::time_major);
    }
  }

  std::vector<GruDirection> directions_;
  Result result_;
  bool time_major_, mask_time_major_;
  // These two repeat what the loop's own ops allowed: no steps at all, and one row for all rows.
  bool needs_a_step_, broadcasts_;
  bool padded_ = false, reverses_lengths_ = false;
  int64_t width_ = 0;
  std::vector<float> zeros_;
};

const Registration<Gru> gru_op(
    {"OpweldGru",
     {"x: float", "padding: Tpadding", "initial: N * float"},
     {"outputs: float", "states: N * float"},
     {"N: int >= 1", "Tpadding: list({bool, int32, int64}) >= 0", "result: string",
      "time_major: bool", "mask_time_major: bool", "needs_a_step: bool", "broadcasts: bool",
      "units: list(int)", "input_weights: list(tensor)", "state_weights: list(tensor)",
      "biases: list(tensor)", "reset_after: list(int)", "reads: list(string)",
      "writes: list(string)", "pads: list(string)"}});

}  // namespace
}  // namespace opweld
