#include "core/recurrent/sequence.h"

#include <algorithm>
#include <numeric>


namespace opweld {
namespace {

// Rows that advance together: enough to fill the product's tiles, and few enough that their
// projected inputs stay in the cache until they are used.
constexpr int64_t kGroupRows = 24;

// One direction's view of the batch: which iterations are real, and where each reads and writes.
class Schedule {
 public:
  Schedule(const GruBatch& batch, const GruDirection& direction)
      : batch_(batch), direction_(direction), counts_(batch.rows), rows_(batch.rows) {
    for (int64_t row = 0; row < batch.rows; ++row) counts_[row] = count_real(row);
    std::iota(rows_.begin(), rows_.end(), 0);
    std::sort(rows_.begin(), rows_.end(), [&](int64_t a, int64_t b) {
      return counts_[a] != counts_[b] ? counts_[a] > counts_[b] : a < b;
    });
  }

  // Those with the most real steps first.
  const std::vector<int64_t>& rows() const { return rows_; }
  int64_t real_steps(int64_t row) const { return counts_[row]; }

  bool is_real(int64_t row, int64_t iteration) const {
    if (batch_.lengths) return iteration < batch_.lengths[row];
    if (!batch_.mask.data) return true;
    const bool backward = direction_.reads == Order::backward;
    return *batch_.mask.at(row, backward ? batch_.mask_steps - 1 - iteration : iteration);
  }

  int64_t step(Order order, int64_t row, int64_t iteration) const {
    if (order == Order::forward) return iteration;
    const int64_t end = order == Order::backward ? batch_.steps : batch_.lengths[row];
    return iteration < end ? end - 1 - iteration : iteration;
  }

 private:
  int64_t count_real(int64_t row) const {
    if (!batch_.mask.data) return batch_.lengths ? batch_.lengths[row] : batch_.steps;
    int64_t count = 0;
    for (int64_t i = 0; i < batch_.steps; ++i) count += is_real(row, i);
    return count;
  }

  const GruBatch& batch_;
  const GruDirection& direction_;
  std::vector<int64_t> counts_, rows_;
};

// Some neighbours in a schedule's order, so that the rows still running are always the first ones.
class Group {
 public:
  Group(const GruBatch& batch, const GruRun& run, const Schedule& schedule, int64_t first)
      : batch_(batch),
        run_(run),
        schedule_(schedule),
        cell_(run.direction->cell),
        rows_(schedule.rows().data() + first),
        size_(std::min(kGroupRows, batch.rows - first)),
        starts_(plan_rounds()) {}

  void compute(Isa isa) const {
    const int64_t units = cell_.units;
    // A row for each real step, round by round. Its output takes its place once it has been used.
    const Buffer projected = project_inputs(isa);
    const Rows steps{projected.data(), 3 * units};
    const Buffer memory(2 * size_ * units);
    const Rows states{memory.data(), units};
    for (int64_t i = 0; i < size_; ++i) std::copy_n(run_.initial[rows_[i]], units, states[i]);

    for (size_t round = 0; round + 1 < starts_.size(); ++round) {
      const int64_t first = starts_[round], running = starts_[round + 1] - first;
      dispatch(isa, [&](auto path) {
        advance<path>(cell_, running, steps[first], states[0], states[size_]);
      });
      if (!run_.sequence.data) continue;
      for (int64_t i = 0; i < running; ++i) std::copy_n(states[i], units, steps[first + i]);
    }

    for (int64_t i = 0; i < size_; ++i) {
      std::copy_n(states[i], units, run_.final[rows_[i]]);
      if (run_.sequence.data) write_sequence(i, steps);
      if (run_.last.data) write_last(rows_[i], states[i]);
    }
  }

 private:
  // In round k, each row that has one takes its k-th real step.
  std::vector<int64_t> plan_rounds() const {
    std::vector<int64_t> starts(schedule_.real_steps(rows_[0]) + 1);
    for (int64_t round = 0, running = size_; round < schedule_.real_steps(rows_[0]); ++round) {
      while (schedule_.real_steps(rows_[running - 1]) <= round) --running;
      starts[round + 1] = starts[round] + running;
    }
    return starts;
  }

  Buffer project_inputs(Isa isa) const {
    const int64_t count = starts_.back(), features = cell_.features, width = 3 * cell_.units;
    const Buffer memory(count * features);
    const Rows inputs{memory.data(), features};
    for (int64_t i = 0; i < size_; ++i) {
      const int64_t row = rows_[i];
      for (int64_t iteration = 0, round = 0; round < schedule_.real_steps(row); ++iteration) {
        if (!schedule_.is_real(row, iteration)) continue;
        const int64_t step = schedule_.step(run_.direction->reads, row, iteration);
        std::copy_n(batch_.inputs.at(row, step), features, inputs[starts_[round++] + i]);
      }
    }
    Buffer projected(count * width);
    const Rows result{projected.data(), width};
    dispatch(isa, [&](auto path) {
      multiply<path>(inputs, count, cell_.input, {cell_.biases.data(), 0}, result);
    });
    return projected;
  }

  // Row by row, since writing each round's outputs at once scatters them over the whole tensor.
  void write_sequence(int64_t i, ConstRows steps) const {
    const int64_t row = rows_[i];
    const Padding padding = run_.direction->padding;
    const float* held = padding == Padding::state ? run_.initial[row] : nullptr;
    for (int64_t iteration = 0, round = 0; iteration < batch_.steps; ++iteration) {
      const float* output = schedule_.is_real(row, iteration) ? steps[starts_[round++] + i] : held;
      if (padding != Padding::zeros) held = output;
      const int64_t step = schedule_.step(run_.direction->writes, row, iteration);
      copy_or_zero(output, run_.sequence.at(row, step));
    }
  }

  void write_last(int64_t row, const float* state) const {
    const Padding padding = run_.direction->padding;
    const bool any_real = schedule_.real_steps(row) > 0;
    const bool shows_state = padding == Padding::zeros
                                 ? any_real && schedule_.is_real(row, batch_.steps - 1)
                                 : any_real || padding == Padding::state;
    copy_or_zero(shows_state ? state : nullptr, run_.last[row]);
  }

  void copy_or_zero(const float* from, float* to) const {
    from ? std::copy_n(from, cell_.units, to) : std::fill_n(to, cell_.units, 0.0f);
  }

  const GruBatch& batch_;
  const GruRun& run_;
  const Schedule& schedule_;
  const GruCell& cell_;
  const int64_t* rows_;
  int64_t size_;
  // How many real steps come before each round, and at the end how many there are in all.
  std::vector<int64_t> starts_;
};

}  // namespace

void run_gru(Isa isa, const GruBatch& batch, const std::vector<GruRun>& runs, Threads threads) {
  std::vector<Schedule> schedules;
  schedules.reserve(runs.size());
  for (const GruRun& run : runs) schedules.emplace_back(batch, *run.direction);
  const int64_t directions = runs.size();
  threads.run(ceil_div(batch.rows, kGroupRows) * directions, [&](int64_t task) {
    const int64_t direction = task % directions, first = task / directions * kGroupRows;
    Group(batch, runs[direction], schedules[direction], first).compute(isa);
  });
}

}  // namespace opweld
