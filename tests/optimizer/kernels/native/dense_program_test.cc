#include <stdexcept>
#include <string>

#include "check.h"
#include "core/dense/program.h"

using namespace opweld;
using Texts = std::vector<std::string>;

Floats run(Isa isa, const Texts& texts, const Floats& weights, const Floats& input) {
  const std::vector<dense::Step> steps = dense::parse_steps(texts);
  const dense::Program program(steps, {{weights.data(), int64_t(weights.size())}}, 0, isa);
  const int64_t examples = input.size() / steps[0].width;
  Floats output(examples * steps.back().width);
  const float* inputs[] = {input.data()};
  program.run(inputs, 0, examples / 3, output.data());
  program.run(inputs, examples / 3, examples - examples / 3, output.data());
  return output;
}

void check_known_values(Isa isa) {
  const Texts steps = {"input : 0 2",
                       "constant : 0 0 4 0",
                       "constant : 0 4 2 0",
                       "matmul 0 1 2 : 2 2 0",
                       "relu 3",
                       "subtract 2 4",
                       "gather 0 : 1 1 1 0",
                       "concat 5 6 : 1",
                       "product 7 0 : 2 2 1 0",
                       "sum 8 : 2 1"};
  expect_close("known", run(isa, steps, {1, 2, 3, -4, 10, 1}, {1, 2}), Floats{-1});
}

// Every kind of step, on examples of `rows` by `width` values.
Texts every_step(int rows, int width) {
  const auto n = [](int number) { return " " + std::to_string(number); };
  std::string repeats, columns;
  for (int row = 0; row < rows; ++row) repeats += n(row);
  for (int column = 0; column < width; ++column) columns += n(column);
  return {"input : 0" + n(rows) + n(width),
          "constant : 0 0" + n(width * width) + " 0",
          "constant : 0 0" + n(width) + " 0",
          "constant : 0 0 1 0",
          "matmul 0 1 2 :" + n(width) + n(width) + " 1",
          "relu 4",
          "multiply 5 2",
          "sigmoid 6",
          "subtract 3 7",
          "less 0 3",
          "select 9 8 6",
          "maximum 10 7",
          "sum 11 :" + n(width) + " 1",
          "gather 12 :" + n(width) + " 0" + repeats,
          "add 13 5",
          "tanh 14",
          "product 15 0 :" + n(rows) + n(width) + n(rows) + " 1",
          "softmax 16 :" + n(rows),
          "product 17 0 :" + n(rows) + n(rows) + n(width) + " 0",
          "gather 18 :" + n(rows) + n(width) + columns,
          "concat 19 8 :" + n(rows),
          "sum 20 :" + n(rows) + n(2 * width),
          "gather 21 :" + n(width) + " 1" + n(width) + " 0"};
}

void check_refusals(Isa isa) {
  const Texts refused = {"matmul 0 1 : 3 2 0",
                         "matmul 0 0 : 2 2 0",
                         "add 0 2",
                         "add 1 1",
                         "relu 3",
                         "relu -1",
                         "relu x",
                         "gather 0 : 2 3 1",
                         "gather 0 : 1",
                         "sum 0 : 3 1",
                         "sum 0 : 0 1",
                         "softmax 1 : 2",
                         "concat 0 : 3",
                         "product 0 0 : 4 1 1 0",
                         "unheard_of 0",
                         "",
                         "constant : 0 0 1 0",
                         "gather 0 : 99999999999999999999 0 0"};
  const auto is_refused = [&](const Texts& steps) {
    try {
      run(isa, steps, Floats(6), Floats(4));
      return false;
    } catch (const std::invalid_argument&) {
      return true;
    }
  };
  for (const std::string& last : refused) {
    const Texts steps = {"input : 0 4", "constant : 0 0 6 0", "constant : 0 0 3 0", last};
    expect_close(last.c_str(), 0, is_refused(steps), true);
  }
  for (const char* constant : {"constant : 0 3 4 0", "constant : 1 0 4 0"}) {
    expect_close(constant, 0, is_refused({"input : 0 4", constant, "add 0 1"}), true);
  }
}

void test(Isa isa) {
  check_known_values(isa);
  check_refusals(isa);
  for (int rows : {1, 3, 18}) {
    for (int width : {1, 4, 7, 8, 16, 33, 131}) {
      const Floats weights = random_floats(width * width, 0.3f);
      const Floats input = random_floats((2 + 1500 / (rows * width)) * rows * width);
      const Texts steps = every_step(rows, width);
      expect_close("program", run(isa, steps, weights, input),
                   run(Isa::scalar, steps, weights, input), 1e-4);
    }
  }
}
