// OpweldDense: a program of steps that each example goes through on its own.
#include <algorithm>
#include <atomic>
#include <mutex>

#include "core/buffer.h"
#include "core/dense/program.h"
#include "tensorflow/op.h"

namespace opweld::dense {
namespace {

int64_t product(const Shape& shape) {
  int64_t size = 1;
  for (int64_t dim : shape) {
    if (__builtin_mul_overflow(size, dim, &size)) fail("shape ", shape, " is too large");
  }
  return size;
}

Shape broadcast(Shape a, const Shape& b) {
  for (size_t axis = 0; axis < a.size(); ++axis) {
    require(a[axis] == b[axis] || a[axis] == 1 || b[axis] == 1, "Incompatible shapes: ", a, " vs. ",
            b);
    if (a[axis] == 1) a[axis] = b[axis];
  }
  return a;
}

// An input, as one row of floats for each example.
class Input {
 public:
  Input(Tensor tensor, int batch_rank, const Step& step)
      : tensor_(std::move(tensor)), batch_(tensor_.shape()), width_(step.width) {
    const std::vector<int64_t>& p = step.parameters;
    if (batch_.size() != batch_rank + p.size() - 1 ||
        !std::equal(p.begin() + 1, p.end(), batch_.begin() + batch_rank)) {
      fail("input ", p[0], " has shape ", batch_, ", but should have ", batch_rank,
           " batch dimension(s) and then ", Shape(p.begin() + 1, p.end()));
    }
    batch_.resize(batch_rank);
  }

  const Shape& batch() const { return batch_; }

  // Copies only what has another type, or must be broadcast.
  const float* rows(const Shape& batch) {
    const Type type = tensor_.type();
    if (type == Type::float32 && batch == batch_) return tensor_.data<float>();
    if (type == Type::boolean) return converted<bool>(batch);
    if (type == Type::int32) return converted<int32_t>(batch);
    return type == Type::int64 ? converted<int64_t>(batch) : converted<float>(batch);
  }

 private:
  template <class T>
  const float* converted(const Shape& batch) {
    const T* values = tensor_.data<T>();
    const int64_t examples = product(batch);
    copy_ = Buffer(product({examples, width_}));
    if (batch == batch_) {
      std::copy_n(values, examples * width_, copy_.data());
    } else {
      for (int64_t i = 0; i < examples; ++i) {
        std::copy_n(values + source_of(i, batch) * width_, width_, copy_.data() + i * width_);
      }
    }
    return copy_.data();
  }

  int64_t source_of(int64_t example, const Shape& batch) const {
    int64_t source = 0, stride = 1;
    for (int axis = batch.size() - 1; axis >= 0; example /= batch[axis], stride *= batch_[axis--]) {
      source += example % batch[axis] % batch_[axis] * stride;
    }
    return source;
  }

  Tensor tensor_;
  Shape batch_;
  int64_t width_;
  Buffer copy_;
};

class Dense {
 public:
  explicit Dense(const Attrs& attrs)
      : steps_(parse_steps(attrs.texts("steps"))),
        shape_(attrs.integers("shape")),
        batch_rank_(attrs.integer("batch_rank")),
        groups_(attrs.integer("groups")),
        input_count_(attrs.types("Tinputs").size()) {
    require(steps_.size() > input_count_, "there are too few steps");
    for (size_t i = 0; i < steps_.size(); ++i) {
      const bool is_input = steps_[i].kind == Kind::input;
      require(i < input_count_ ? is_input && steps_[i].parameters[0] == int64_t(i) : !is_input,
              "the steps must begin with the inputs, in order");
    }
    require(product(shape_) == steps_.back().width, "the last step does not give shape ", shape_);
    require(batch_rank_ < 255 && groups_ <= 1 << 16, "batch_rank or groups is too large");
  }

  void compute(Context& context) const {
    std::vector<Input> inputs;
    inputs.reserve(input_count_);
    for (size_t i = 0; i < input_count_; ++i)
      inputs.emplace_back(context.input(i), batch_rank_, steps_[i]);
    const Shape batch = common_batch(inputs);
    if (groups_ > 1 && batch[0] != groups_) fail("expected ", groups_, " groups, but got ", batch);

    Shape shape = batch;
    shape.insert(shape.end(), shape_.begin(), shape_.end());
    const Tensor output = context.allocate<float>(0, shape);
    if (output.size() == 0) return;
    std::vector<const float*> rows(input_count_);
    for (size_t i = 0; i < input_count_; ++i) rows[i] = inputs[i].rows(batch);
    run(context, rows.data(), product(batch) / groups_, output.data<float>());
  }

 private:
  // Batch dimensions broadcast from step to step, as they did from op to op.
  Shape common_batch(const std::vector<Input>& inputs) const {
    const auto like_first = [&](const Input& input) { return input.batch() == inputs[0].batch(); };
    const bool fills_groups = groups_ == 1 || inputs[0].batch()[0] == groups_;
    if (fills_groups && std::all_of(inputs.begin(), inputs.end(), like_first))
      return inputs[0].batch();

    std::vector<Shape> batches(steps_.size(), Shape(batch_rank_, 1));
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (i < input_count_) batches[i] = inputs[i].batch();
      if (steps_[i].kind == Kind::constant && steps_[i].parameters[3]) batches[i][0] = groups_;
      for (int operand : steps_[i].operands) {
        const Shape& first = batches[steps_[i].operands[0]];
        require(steps_[i].kind != Kind::same_batch || batches[operand] == first,
                "batch dimensions must match, but are ", first, " and ", batches[operand]);
        batches[i] = broadcast(batches[i], batches[operand]);
      }
    }
    Shape batch = batches.back();
    for (const Input& input : inputs) batch = broadcast(batch, input.batch());
    return batch;
  }

  // The weights are read and packed on the first call.
  const std::vector<Program>& programs(Context& context) const {
    if (planned_.load(std::memory_order_acquire)) return programs_;
    const std::lock_guard lock(planning_);
    if (planned_) return programs_;
    std::vector<Tensor> tensors;
    std::vector<Weight> weights;
    for (int i = input_count_; i < context.input_count(); ++i) {
      const Tensor& tensor = tensors.emplace_back(context.weight(i));
      weights.push_back({tensor.data<float>(), tensor.size()});
    }
    programs_.clear();
    for (int64_t group = 0; group < groups_; ++group) {
      programs_.emplace_back(steps_, weights, group, active_isa());
    }
    planned_ = true;
    return programs_;
  }

  void run(Context& context, const float* const* inputs, int64_t per_group, float* output) const {
    const std::vector<Program>& plans = programs(context);
    const Threads threads = context.threads_for(plans[0].work_per_example() * per_group * groups_);
    // Several tasks for each thread, so that one that starts late takes fewer.
    const int64_t share = ceil_div(per_group * groups_, threads.count());
    const int64_t size =
        threads.count() == 1
            ? per_group
            : std::min(share, round_up(ceil_div(share, 8), plans[0].block_examples()));
    const int64_t tasks = ceil_div(per_group, size);
    const auto task = [&](int64_t i) {
      const int64_t group = i / tasks, first = i % tasks * size;
      plans[group].run(inputs, group * per_group + first, std::min(size, per_group - first),
                       output);
    };
    threads.run(groups_ * tasks, task);
  }

  const std::vector<Step> steps_;
  const Shape shape_;
  const int64_t batch_rank_, groups_;
  const size_t input_count_;
  mutable std::mutex planning_;
  mutable std::atomic<bool> planned_{false};
  mutable std::vector<Program> programs_;
};

const Registration<Dense> dense_op(
    {"OpweldDense",
     {"inputs: Tinputs", "weights: Tweights"},
     {"output: float"},
     {"Tinputs: list({float, bool, int32, int64}) >= 1", "Tweights: list({float, resource}) >= 0",
      "steps: list(string)", "shape: list(int)", "batch_rank: int >= 1", "groups: int >= 1 = 1"}});

}  // namespace
}  // namespace opweld::dense
