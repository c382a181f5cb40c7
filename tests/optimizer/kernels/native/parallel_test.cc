#include "common/parallel.h"

#include <new>
#include <thread>

#include "check.h"

using namespace opweld;

Floats visit_counts(int rounds) {
  Floats visits(37);
  for (int round = 0; round < rounds; ++round) {
    parallel_for(visits.size(), 1 + round % 5, [&](int64_t i) {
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
    parallel_for(8, 3, [](int64_t) { throw std::bad_alloc(); });
  } catch (const std::bad_alloc&) {
    thrown = true;
  }
  expect_close("thrown", 0, thrown, true);
}
