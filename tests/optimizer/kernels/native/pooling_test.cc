#include "check.h"
#include "core/recurrent/pooling.h"

using namespace opweld;

namespace {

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
  for (int width : {1, 5, 16, 35}) {
    for (int steps : {0, 1, 4, 8, 19}) check_pooling(isa, 3, steps, width);
  }
}
