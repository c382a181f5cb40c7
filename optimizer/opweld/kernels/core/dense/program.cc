#include "core/dense/program.h"

#include <algorithm>
#include <memory>
#include <stdexcept>

#include "core/matmul.h"
#include "core/softmax.h"
#include "core/dense/chain.h"
#include "core/dense/movement.h"

namespace opweld::dense {
namespace {

// Sizes in floats, to match a core's caches.
constexpr int64_t kLevel1 = 8 << 10, kLevel2 = 64 << 10;
// The rows that it takes to pay for fetching a product's weights, from level 2 or from beyond it.
constexpr int64_t kProductRows = 48, kLargeProductRows = 144;
// What one value costs in a step other than a product, in multiply-adds.
constexpr double kWorkPerValue = 3;

void pack(PackedMatrix& matrix, const float* values, bool transposed) {
  transposed ? matrix.pack_transposed({values, matrix.depth()})
             : matrix.pack({values, matrix.columns()});
}

// Each thread keeps its scratch memory, which saves the page faults of allocating it per request.
float* scratch_memory(int64_t count) {
  thread_local Buffer memory;
  thread_local int64_t capacity = -1;
  if (count > capacity) {
    memory = Buffer(count);
    capacity = count;
  }
  return memory.data();
}

}  // namespace

// Turns steps into stages, and gives each value a place that is reused once it is no longer read.
class Planner {
 public:
  Planner(const std::vector<Step>& steps, const std::vector<Weight>& weights, int64_t group,
          Isa isa, Program& program)
      : steps_(steps),
        weights_(weights),
        group_(group),
        isa_(isa),
        program_(program),
        count_(steps.size()),
        place_(count_, -1),
        last_reader_(count_, -1) {
    for (int i = 0; i < count_; ++i) {
      if (steps[i].kind == Kind::same_batch) continue;
      for (int operand : steps[i].operands) last_reader_[operand] = i;
    }
  }

  void plan() {
    for (int i = 0; i < count_;)
      i = steps_[i].kind == Kind::elementwise ? plan_chain(i) : plan_step(i);
    program_.block_examples_ = block_examples();
  }

 private:
  using Place = Program::Place;

  // As many as fit the level 1 cache, or more for a product's sake. But to save fetching its
  // weights is not worth spilling more values than it has weights.
  int64_t block_examples() const {
    int64_t footprint = 0;
    for (const Place& place : program_.places_) footprint += place.width;
    int64_t examples = std::max<int64_t>(1, kLevel1 / footprint);
    for (const Step& step : steps_) {
      if (step.kind != Kind::matmul) continue;
      const int64_t weights = steps_[step.operands[1]].width,
                    rows = step.width / step.parameters[1];
      const int64_t wanted = (weights > 2 * kLevel2 ? kLargeProductRows : kProductRows) / rows;
      examples = std::max(examples, std::min(wanted, std::max(weights, kLevel2) / footprint));
    }
    return examples;
  }

  const float* constant(int i) const {
    const std::vector<int64_t>& p = steps_[i].parameters;
    const int64_t index = p[0], start = p[1] + group_ * p[3];
    if (index >= static_cast<int64_t>(weights_.size()) || start + p[2] > weights_[index].size) {
      throw std::invalid_argument("a constant lies outside the weights");
    }
    return weights_[index].data + start;
  }

  int add_place(Place place) {
    program_.places_.push_back(place);
    return program_.places_.size() - 1;
  }

  int allocate(int i) {
    const int64_t width = steps_[i].width;
    if (i == count_ - 1) return place_[i] = add_place({Place::output, width});
    if (free_.empty()) return place_[i] = add_place({Place::scratch, width});
    place_[i] = free_.back();
    free_.pop_back();
    Place& place = program_.places_[place_[i]];
    place.width = std::max(place.width, width);
    return place_[i];
  }

  void release_operands(int i) {
    for (int operand : steps_[i].operands) {
      if (last_reader_[operand] != i || place_[operand] < 0) continue;
      if (program_.places_[place_[operand]].kind == Place::scratch)
        free_.push_back(place_[operand]);
      place_[operand] = -1;
    }
  }

  // Returns the next step to plan, as `plan_chain` does.
  int plan_step(int i) {
    const Step& step = steps_[i];
    if (step.kind == Kind::input) {
      place_[i] = add_place({Place::input, step.width, static_cast<int>(step.parameters[0])});
    } else if (step.kind == Kind::matmul) {
      const Activation activation = activation_after(i);
      const int last = i + (activation != Activation::none);
      add_matmul(step, place_[step.operands[0]], allocate(last), activation);
      release_operands(i);
      return last + 1;
    } else if (step.kind != Kind::constant && step.kind != Kind::same_batch) {
      add_stages(step, place_[step.operands[0]], allocate(i));
      release_operands(i);
      program_.work_ += kWorkPerValue * step.width;
    }
    return i + 1;
  }

  void add_stages(const Step& step, int from, int to) {
    const int64_t* p = keep<std::vector<int64_t>>(step.parameters)->data();
    const int64_t width = step.width, from_width = steps_[step.operands[0]].width;
    if (step.kind == Kind::product) {
      add_product(step, from, place_[step.operands[1]], to);
    } else if (step.kind == Kind::concat) {
      add_concat(step, to);
    } else if (step.kind == Kind::gather) {
      add([=](auto isa, float* const* at, int64_t examples) {
        const Runs runs{p + 2, width / p[0], p[0], p[1]};
        gather_runs<isa>({at[from], from_width}, examples, runs, at[to]);
      });
    } else if (step.kind == Kind::sum) {
      add([=, outer = width / p[1]](auto isa, float* const* at, int64_t examples) {
        sum_middle<isa>(at[from], examples * outer, p[0], p[1], at[to]);
      });
    } else {
      add([=, rows = width / p[0]](auto isa, float* const* at, int64_t examples) {
        softmax<isa>(at[from], examples * rows, p[0], at[to]);
      });
    }
  }

  void add_stage(Program::Stage stage) { program_.stages_.push_back(std::move(stage)); }

  // Adds a stage from a generic function of (isa, places, examples).
  template <class Body>
  void add(Body body) {
    add_stage([body, isa = isa_](float* const* places, int64_t examples) {
      dispatch(isa, [&](auto path) { body(path, places, examples); });
    });
  }

  // Something that a stage points to, and that lives as long as the program.
  template <class T, class... Arguments>
  T* keep(Arguments&&... arguments) {
    T* object = new T(std::forward<Arguments>(arguments)...);
    program_.owned_.push_back({object, [](void* kept) { delete static_cast<T*>(kept); }});
    return object;
  }

  // The next step, if it is a ReLU and nothing else reads this one.
  Activation activation_after(int i) const {
    if (last_reader_[i] != i + 1 || steps_[i + 1].kind != Kind::elementwise)
      return Activation::none;
    const Function function = steps_[i + 1].function;
    if (function == Function::relu_without_nan) return Activation::relu_without_nan;
    return function == Function::relu ? Activation::relu : Activation::none;
  }

  void add_matmul(const Step& step, int from, int to, Activation activation) {
    const int64_t depth = step.parameters[0], columns = step.parameters[1];
    const int64_t rows = step.width / columns;
    const float* values = constant(step.operands[1]);
    PackedMatrix* matrix = keep<PackedMatrix>(depth, columns);
    pack(*matrix, values, step.parameters[2]);
    float* bias = nullptr;
    if (step.operands.size() == 3) {
      bias = keep<Buffer>(columns)->data();
      std::copy_n(constant(step.operands[2]), columns, bias);
    }
    add([=](auto isa, float* const* at, int64_t examples) {
      multiply<isa>({at[from], depth}, examples * rows, *matrix, {bias, 0}, {at[to], columns},
                    activation);
    });
    program_.work_ += step.width * depth;
  }

  void add_product(const Step& step, int left, int right, int to) {
    const std::vector<int64_t>& p = step.parameters;
    const int64_t rows = p[0], depth = p[1], columns = p[2], count = step.width / rows / columns;
    add([=, transposed = p[3]](auto isa, float* const* at, int64_t examples) {
      PackedMatrix matrix(depth, columns);
      for (int64_t i = 0; i < examples * count; ++i) {
        pack(matrix, at[right] + i * depth * columns, transposed);
        multiply<isa>({at[left] + i * rows * depth, depth}, rows, matrix, {},
                      {at[to] + i * rows * columns, columns});
      }
    });
    program_.work_ += step.width * depth;
  }

  void add_concat(const Step& step, int to) {
    const int64_t rows = step.parameters[0], total = step.width / rows;
    int64_t offset = 0;
    for (int operand : step.operands) {
      const int64_t length = steps_[operand].width / rows;
      add([=, from = place_[operand]](auto isa, float* const* at, int64_t examples) {
        copy_rows<isa>({at[from], length}, examples * rows, length, {at[to] + offset, total});
      });
      offset += length;
    }
  }

  int plan_chain(int first) {
    const int64_t width = steps_[first].width;
    std::vector<int> members;
    for (int i = first; i < count_ && members.size() < Chain::kMaxSteps; ++i) {
      if (steps_[i].kind == Kind::constant || steps_[i].kind == Kind::same_batch) continue;
      if (steps_[i].kind != Kind::elementwise || steps_[i].width != width) break;
      members.push_back(i);
    }

    Chain& chain = *keep<Chain>(isa_, width);
    std::vector<Chain::Operand> stored(count_, {Chain::Operand::place, -1});
    const auto read = [&](int i) {
      if (steps_[i].kind == Kind::constant) return chain.new_table(constant(i), steps_[i].width);
      return place_[i] < 0 ? stored[i] : Chain::Operand{Chain::Operand::place, place_[i]};
    };
    for (size_t m = 0; m < members.size(); ++m) {
      const int i = members[m], previous = m ? members[m - 1] : -1;
      const auto [function, operands] = oriented(i, previous);
      if (operands[0] != previous) {
        chain.add(Function::load);
        chain.add(read(operands[0]));
      }
      chain.add(function);
      for (size_t k = 1; k < operands.size(); ++k) chain.add(read(operands[k]));
      // A chunk is read before it is written, so the result may take an operand's place.
      release_operands(i);
      if (m + 1 < members.size() && stays_in_registers(i, members[m + 1])) continue;
      const bool escapes = i == count_ - 1 || last_reader_[i] > members.back();
      stored[i] =
          escapes ? Chain::Operand{Chain::Operand::place, allocate(i)} : chain.new_temporary();
      chain.add(Function::store);
      chain.add(stored[i]);
    }
    add_stage(std::cref(chain));
    program_.work_ += kWorkPerValue * width * members.size();
    return members.back() + 1;
  }

  // A step's function and operands, turned round if that puts the running value first.
  std::pair<Function, std::vector<int>> oriented(int i, int running) const {
    const Step& step = steps_[i];
    if (!step.reversed || step.operands[1] != running) return {step.function, step.operands};
    return {*step.reversed, {step.operands[1], step.operands[0]}};
  }

  bool stays_in_registers(int i, int next) const {
    const std::vector<int> operands = oriented(next, i).second;
    return last_reader_[i] == next && std::count(operands.begin() + 1, operands.end(), i) == 0;
  }

  const std::vector<Step>& steps_;
  const std::vector<Weight>& weights_;
  const int64_t group_;
  const Isa isa_;
  Program& program_;
  const int count_;
  std::vector<int> place_, last_reader_, free_;
};

Program::Program(const std::vector<Step>& steps, const std::vector<Weight>& weights, int64_t group,
                 Isa isa) {
  Planner(steps, weights, group, isa, *this).plan();
}

void Program::run(const float* const* inputs, int64_t first, int64_t count, float* output) const {
  const int64_t block = std::min(block_examples_, count);
  const auto room = [&](const Place& place) {
    return place.kind == Place::scratch ? round_up(block * place.width, PackedMatrix::kPanel) : 0;
  };
  int64_t total = 0;
  for (const Place& place : places_) total += room(place);
  float* const scratch = scratch_memory(total);

  std::vector<float*> at(places_.size());
  for (int64_t example = first; example < first + count; example += block) {
    float* unused = scratch;
    for (size_t i = 0; i < places_.size(); ++i) {
      const Place& place = places_[i];
      float* whole =
          place.kind == Place::input ? const_cast<float*>(inputs[place.input_index]) : output;
      at[i] = place.kind == Place::scratch ? unused : whole + example * place.width;
      unused += room(place);
    }
    for (const Stage& stage : stages_) stage(at.data(), std::min(block, first + count - example));
  }
}

}  // namespace opweld::dense
