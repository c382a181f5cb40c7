#include <algorithm>
#include <memory>

#include "check.h"
#include "core/recurrent/pooling.h"
#include "core/recurrent/sequence.h"

using namespace opweld;

namespace {

using Doubles = std::vector<double>;
enum class Skips { nothing, by_length, by_mask };

// A GRU as the loop computes it: every step of one row, in double precision.
struct Reference {
  int features, units;
  bool reset_after;
  Floats w = random_floats(features * 3 * units, .5f);
  Floats u = random_floats(units * 3 * units, 1 / std::sqrt(1.0f * units));
  Floats b = random_floats(4 * units);

  double from_input(const float* x, int column) const {
    double sum = b[column];
    for (int k = 0; k < features; ++k) sum += double{x[k]} * w[k * 3 * units + column];
    return sum;
  }

  double from_state(const Doubles& h, int column) const {
    double sum = 0;
    for (int k = 0; k < units; ++k) sum += h[k] * u[k * 3 * units + column];
    return sum;
  }

  Doubles step(const float* x, const Doubles& h) const {
    Doubles gates(2 * units), reset(units), next(units);
    for (int i = 0; i < 2 * units; ++i) {
      gates[i] = 1 / (1 + std::exp(-from_input(x, i) - from_state(h, i)));
    }
    for (int i = 0; i < units; ++i) reset[i] = gates[units + i] * h[i];
    for (int i = 0, c = 2 * units; i < units; ++i, ++c) {
      const double recurrent = reset_after ? gates[units + i] * (from_state(h, c) + b[c + units])
                                           : from_state(reset, c);
      next[i] = gates[i] * h[i] + (1 - gates[i]) * std::tanh(from_input(x, c) + recurrent);
    }
    return next;
  }
};

void check_gru(Isa isa, int rows, int steps, const Reference& cell, Skips skips, Order order,
               Padding padding) {
  const int features = cell.features, units = cell.units;
  Floats x = random_floats(rows * steps * features);
  const Floats initial = random_floats(rows * units), draws = random_floats(rows * steps);
  std::vector<int64_t> lengths(rows);
  for (int row = 0; row < rows; ++row) lengths[row] = (steps + 3 * row) % (steps + 1);
  const auto mask = std::make_unique<bool[]>(rows * steps);
  for (int i = 0; i < rows * steps; ++i) mask[i] = i / steps != 1 && draws[i] > -.3f;

  Doubles want_sequence(rows * steps * units), want_final, want_last;
  for (int row = 0; row < rows; ++row) {
    Doubles h(&initial[row * units], &initial[row * units] + units);
    Doubles output = padding == Padding::state ? h : Doubles(units);
    const int end = order == Order::forward ? 0 : order == Order::backward ? steps : lengths[row];
    for (int i = 0; i < steps; ++i) {
      const int at = row * steps + (i < end ? end - 1 - i : i);
      if (skips == Skips::nothing || (skips == Skips::by_mask ? mask[at] : i < lengths[row])) {
        output = h = cell.step(&x[at * features], h);
      } else {
        x[at * features] = NAN;  // Padding must not be read.
        if (padding == Padding::zeros) output = Doubles(units);
      }
      std::copy(output.begin(), output.end(), &want_sequence[at * units]);
    }
    want_final.insert(want_final.end(), h.begin(), h.end());
    want_last.insert(want_last.end(), output.begin(), output.end());
  }

  const GruDirection direction{
      {features, units, cell.w.data(), cell.u.data(), cell.b.data(), cell.reset_after},
      order,
      order,
      padding};
  GruBatch batch{rows, steps, {x.data(), steps * features, features}};
  if (skips == Skips::by_length) batch.lengths = lengths.data();
  if (skips == Skips::by_mask) batch.mask = {mask.get(), steps, 1}, batch.mask_steps = steps;
  Floats sequence(want_sequence.size(), NAN), final(rows * units, NAN), last(rows * units, NAN);
  const GruRun run{&direction,
                   {initial.data(), units},
                   {final.data(), units},
                   {sequence.data(), steps * units, units},
                   {last.data(), units}};
  run_gru(isa, batch, {run}, 2);
  expect_close("sequence", sequence, want_sequence);
  expect_close("final", final, want_final);
  expect_close("last", last, want_last);
}

void check_pooling(Isa isa, int count, int steps, int width) {
  Floats x = random_floats(count * steps * width), want(count * width, -INFINITY);
  for (size_t i = 0; i < x.size(); ++i) {
    if (i % 37 == 5) x[i] = NAN;
    float& highest = want[i / (steps * width) * width + i % width];
    if (std::isnan(x[i]) || x[i] > highest) highest = x[i];
  }
  Floats got(want.size());
  dispatch(isa, [&](auto path) {
    max_over_steps<path>(x.data(), count, steps, width, got.data());
  });
  expect_close("maximum", got, want, 0, 0);
}

}  // namespace

void test(Isa isa) {
  for (bool reset_after : {false, true}) {
    for (int units : {1, 3, 16, 17, 45}) {
      const Reference cell{1 + units % 7, units, reset_after};
      check_gru(isa, units < 20 ? 26 : 3, 4, cell, Skips::by_length, Order::forward, Padding::zeros);
    }
    const Reference cell{2, 5, reset_after};
    for (Padding padding : {Padding::zeros, Padding::previous, Padding::state}) {
      for (Skips skips : {Skips::nothing, Skips::by_length, Skips::by_mask}) {
        check_gru(isa, 7, 6, cell, skips, Order::forward, padding);
        check_gru(isa, 7, 6, cell, skips, Order::backward, padding);
      }
      check_gru(isa, 50, 6, cell, Skips::by_length, Order::backward_within_length, padding);
    }
    check_gru(isa, 1, 500, cell, Skips::nothing, Order::forward, Padding::zeros);
    check_gru(isa, 2, 0, cell, Skips::by_length, Order::backward_within_length, Padding::state);
    check_gru(isa, 0, 3, cell, Skips::nothing, Order::forward, Padding::zeros);
  }
  for (int width : {1, 5, 16, 35}) {
    for (int steps : {0, 1, 4, 8, 19}) check_pooling(isa, 3, steps, width);
  }
}
