#include "core/softmax.h"

#include "check.h"

using namespace opweld;

Floats run(Isa isa, const Floats& logits, int width) {
  Floats result(logits.size());
  dispatch(isa, [&](auto path) {
    softmax<path>(logits.data(), logits.size() / width, width, result.data());
  });
  return result;
}

void test(Isa isa) {
  for (int width : {1, 2, 3, 7, 16, 17, 50, 129, 2500}) {
    for (float scale : {1.0f, 200.0f}) {
      const Floats logits = random_floats((3 + 2100 / width) * width, scale);
      expect_close("softmax", run(isa, logits, width), run(Isa::scalar, logits, width), 1e-30);
    }
  }
  expect_close("known", run(isa, {0, std::log(3.0f), -1e30f, -1e30f}, 2), Floats{.25, .75, .5, .5});
  expect_close("masked", run(isa, {-INFINITY, 5, 5}, 3), Floats{0, .5, .5}, 0, 0);
  for (const Floats& row : {Floats{1, NAN}, {NAN, 1}, {INFINITY, 1}, {-INFINITY, -INFINITY}}) {
    expect_close("not finite", run(isa, {row[0], row[1], 0, 0}, 2), Floats{NAN, NAN, .5, .5});
  }
}
