#include "core/recurrent/sequence.h"

#include <algorithm>
#include <numeric>

namespace opweld {
namespace {

// Rows that advance together: enough to fill the product's tiles.
constexpr int64_t kGroupRows = 24;
// Steps whose inputs one product projects: few enough to stay in the cache until they are used.
constexpr int64_t kProjectedSteps = 2 * kGroupRows;

void copy_or_zero(const float* from, int64_t count, float* to) {
  from ? std::copy_n(from, count, to) : std::fill_n(to, count, 0.0f);
}

// One direction's view of the batch: which iterations are real, and where each reads and writes.
struct Schedule {
  Schedule(const Batch& batch, const Run& run, Scratch& scratch)
      : batch(batch),
        run(run),
        counts(scratch.take<int64_t>(batch.rows)),
        rows(scratch.take<int64_t>(batch.rows)) {
    for (int64_t row = 0; row < batch.rows; ++row) {
      const int64_t end = batch.lengths ? batch.lengths[row] : batch.x.steps;
      counts[row] = batch.mask.data ? 0 : end;
      for (int64_t i = 0; batch.mask.data && i < end; ++i) counts[row] += is_real(row, i);
    }
    std::iota(rows, rows + batch.rows, 0);
    std::sort(rows, rows + batch.rows, [&](int64_t a, int64_t b) {
      return counts[a] != counts[b] ? counts[a] > counts[b] : a < b;
    });
  }

  bool is_real(int64_t row, int64_t iteration) const {
    if (batch.lengths && iteration >= batch.lengths[row]) return false;
    return !batch.mask.data || *at(batch.mask, run.direction->reads, row, iteration);
  }

  template <class T>
  T* at(const Sequences<T>& in, Order order, int64_t row, int64_t iteration) const {
    const int64_t end = order == Order::forward    ? 0
                        : order == Order::backward ? in.steps
                                                   : batch.lengths[row];
    const int64_t step = iteration < end ? end - 1 - iteration : iteration;
    return in.data + row * in.row_stride + step * in.step_stride;
  }

  const Batch& batch;
  const Run& run;
  // How many real steps each row has, and the rows with those that have the most first.
  int64_t *counts, *rows;
};

// Some neighbours in a schedule's order, so that the rows still running are always the first ones.
// In round k, each row that has one takes its k-th real step.
class Group : Schedule {
 public:
  Group(const Schedule& schedule, int64_t first)
      : Schedule(schedule),
        cell_(*run.direction->cell),
        size_(std::min(kGroupRows, batch.rows - first)),
        starts_(1) {
    rows += first;
    for (int64_t round = 0, running = size_; round < counts[rows[0]]; ++round) {
      while (counts[rows[running - 1]] <= round) --running;
      starts_.push_back(starts_.back() + running);
    }
  }

  void compute(Isa isa) {
    const int64_t units = cell_.states[0], rounds = starts_.size() - 1;
    const int64_t most = std::min(kProjectedSteps, starts_.back());
    const Buffer memory((most + size_) * cell_.columns + size_ * cell_.state_width +
                        most * cell_.features);
    const Rows projected{memory.data(), cell_.columns}, scratch{projected[most], cell_.columns};
    const Rows states{scratch[size_], cell_.state_width}, inputs{states[size_], cell_.features};
    // A row for each real step, round by round.
    const Buffer kept(run.only_last ? 0 : times(starts_.back(), units));
    const Rows outputs{kept.data(), units};
    for_each_state(states, [&](int64_t k, int64_t row, float* state) {
      copy_or_zero(run.initial[k][row], cell_.states[k], state);
    });

    float scores[kProjectedSteps];
    for (int64_t round = 0, end = 0; round < rounds;) {
      const int64_t first = starts_[round];
      for (; end < rounds && starts_[end + 1] - first <= most; ++end) {
        gather(running(end), inputs[starts_[end] - first], scores + starts_[end] - first);
      }
      project(isa, inputs, starts_[end] - first, projected);
      for (; round < end; ++round) {
        const Rows own{projected[starts_[round] - first], cell_.columns};
        cell_.run(isa,
                  {round, running(round), own, states, scratch, scores + starts_[round] - first});
        for (int64_t i = 0; !run.only_last && i < running(round); ++i) {
          std::copy_n(states[i], units, outputs[starts_[round] + i]);
        }
      }
    }

    for_each_state(states, [&](int64_t k, int64_t row, float* state) {
      std::copy_n(state, cell_.states[k], run.final[k][row]);
    });
    for (int64_t i = 0; i < size_; ++i) {
      run.only_last ? write_last(rows[i], states[i]) : write_sequence(i, outputs);
    }
  }

 private:
  int64_t running(int64_t round) const { return starts_[round + 1] - starts_[round]; }

  template <class Visit>
  void for_each_state(Rows states, Visit visit) const {
    for (int64_t i = 0; i < size_; ++i) {
      float* state = states[i];
      for (size_t k = 0; k < cell_.states.size(); state += cell_.states[k++])
        visit(k, rows[i], state);
    }
  }

  // Copies the next real step of each of the first rows.
  void gather(int64_t count, float* inputs, float* scores) {
    for (int64_t i = 0; i < count; ++i) {
      while (!is_real(rows[i], next_[i])) ++next_[i];
      if (cell_.attends) scores[i] = *at(batch.scores, run.direction->reads, rows[i], next_[i]);
      const float* x = at(batch.x, run.direction->reads, rows[i], next_[i]++);
      std::copy_n(x, cell_.features, inputs + i * cell_.features);
    }
  }

  void project(Isa isa, ConstRows inputs, int64_t count, Rows projected) const {
    const float* bias = cell_.bias.data();
    if (cell_.input.columns()) {
      return dispatch(isa, [&](auto path) {
        multiply<path>(inputs, count, cell_.input, {bias, 0}, projected);
      });
    }
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t k = 0; k < cell_.columns; ++k) projected[i][k] = inputs[i][k] + bias[k];
    }
  }

  // Row by row, since writing each round's outputs at once scatters them over the whole tensor.
  void write_sequence(int64_t i, ConstRows outputs) const {
    const int64_t row = rows[i];
    const Pads pads = run.direction->pads;
    const float* held = pads == Pads::state ? run.initial[0][row] : nullptr;
    for (int64_t iteration = 0, round = 0; iteration < batch.x.steps; ++iteration) {
      const float* output = is_real(row, iteration) ? outputs[starts_[round++] + i] : held;
      if (pads != Pads::zeros) held = output;
      copy_or_zero(output, outputs.stride, at(run.outputs, run.direction->writes, row, iteration));
    }
  }

  void write_last(int64_t row, const float* state) const {
    const Pads pads = run.direction->pads;
    const bool shows_state = pads == Pads::zeros ? counts[row] && is_real(row, batch.x.steps - 1)
                                                 : counts[row] || pads == Pads::state;
    copy_or_zero(shows_state ? state : nullptr, cell_.states[0],
                 at(run.outputs, Order::forward, row, 0));
  }

  const Cell& cell_;
  int64_t size_;
  // How many real steps come before each round, and at the end how many there are in all.
  std::vector<int64_t> starts_;
  // The iteration from which each row looks for its next real step.
  int64_t next_[kGroupRows] = {};
};

}  // namespace

void run_directions(Call& call, const Batch& batch, const std::vector<Run>& runs) {
  std::vector<Schedule> schedules;
  double work = 0;
  for (const Run& run : runs) {
    const int64_t* counts = schedules.emplace_back(batch, run, call.scratch).counts;
    const Cell& cell = *run.direction->cell;
    const double steps = std::accumulate(counts, counts + batch.rows, 0.0);
    work += steps * cell.columns * (cell.features + cell.states[0]);
  }
  const int64_t directions = runs.size();
  call.threads_for(work).run(ceil_div(batch.rows, kGroupRows) * directions, [&](int64_t task) {
    Group(schedules[task % directions], task / directions * kGroupRows).compute(active_isa());
  });
}

}  // namespace opweld
