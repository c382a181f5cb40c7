// A native test defines `test(isa)`, which is run for the path named on the command line.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "core/isa.h"

void test(opweld::Isa isa);

using Floats = std::vector<float>;

// Seeded, and uniform in [-scale, scale). Sized exactly, so that AddressSanitizer sees overruns.
inline Floats random_floats(int64_t count, float scale = 1) {
  static uint64_t state = 1;
  Floats values(count);
  for (float& value : values) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    value = scale * (static_cast<float>(state >> 40) / (1 << 23) - 1);
  }
  return values;
}

inline int64_t checks_made = 0;

// NaN must be matched by NaN, and an infinity by itself.
inline void expect_close(const char* what, int64_t index, float got, double want,
                         double absolute = 1e-5, double relative = 1e-5) {
  ++checks_made;
  if (got == static_cast<float>(want) || (std::isnan(got) && std::isnan(want))) return;
  if (std::isfinite(want) && std::fabs(got - want) <= absolute + relative * std::fabs(want)) return;
  std::printf("%s[%lld] is %.9g instead of %.9g\n", what, static_cast<long long>(index), got, want);
  std::exit(1);
}

template <class Wanted>
void expect_close(const char* what, const Floats& got, const std::vector<Wanted>& want,
                  double absolute = 1e-5, double relative = 1e-5) {
  expect_close("size", 0, got.size(), want.size(), 0, 0);
  for (size_t i = 0; i < got.size(); ++i)
    expect_close(what, i, got[i], want[i], absolute, relative);
}

int main(int argc, char** argv) {
  for (opweld::Isa isa : opweld::kAllIsas) {
    if (argc != 2 || std::strcmp(argv[1], opweld::name_of(isa)) != 0) continue;
    if (!opweld::cpu_supports(isa)) return 77;
    test(isa);
    return checks_made == 0;
  }
  std::puts("name one vector path");
  return 2;
}
