#include "core/isa.h"

#include <cstdlib>
#include <cstring>

namespace opweld {

const char* name_of(Isa isa) {
  static constexpr const char* kNames[] = {"scalar", "baseline", "neon", "avx2", "avx512"};
  return kNames[static_cast<int>(isa)];
}

bool cpu_supports(Isa isa) {
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
  return isa == Isa::scalar || isa == Isa::baseline || (isa == Isa::avx2 && avx2) ||
         (isa == Isa::avx512 && avx2 && avx512);
#else
  return isa == Isa::scalar || isa == Isa::neon;
#endif
}

Isa active_isa() {
  static const Isa active = [] {
    const char* wanted = std::getenv("OPWELD_ISA");
    Isa widest = Isa::scalar;
    for (Isa isa : kAllIsas) {
      if (!cpu_supports(isa)) continue;
      if (wanted && std::strcmp(wanted, name_of(isa)) == 0) return isa;
      widest = isa;
    }
    return widest;
  }();
  return active;
}

}  // namespace opweld
