#include "core/parallel.h"

#include <new>
#include <stdexcept>
#include <thread>

#include "check.h"

using namespace opweld;

Floats visit_counts(int rounds) {
  Floats visits(37);
  for (int round = 0; round < rounds; ++round) {
    Threads(1 + round % 5).run(visits.size(), [&](int64_t i) {
      visits[i] += 1;
      if (i == round) std::this_thread::yield();
    });
  }
  return visits;
}

void test(Isa) {
  Floats concurrent;
  std::thread client([&] { concurrent = visit_counts(50); });
  const Floats own = visit_counts(50);
  client.join();
  expect_close("own", own, Floats(37, 50));
  expect_close("concurrent", concurrent, Floats(37, 50));

  bool thrown = false;
  try {
    Threads(3).run(8, [](int64_t) { throw std::bad_alloc(); });
  } catch (const std::bad_alloc&) {
    thrown = true;
  }
  expect_close("thrown", 0, thrown, true);

  char first = 0;
  try {
    Threads(3).run(8, [](int64_t i) {
      if (i > 1) throw std::invalid_argument(std::string(1, '0' + i));
    });
  } catch (const std::invalid_argument& error) {
    first = *error.what();
  }
  expect_close("the lowest task's error", 0, first, '2');
}
