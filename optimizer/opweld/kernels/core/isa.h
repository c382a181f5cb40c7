// Vector code is written once, in a `*.simd.cc` file that the build compiles for each path:
//
//   scale.h         template <Isa> void scale(const float* x, int64_t count, float* y);
//   scale.simd.cc   template <> void scale<kIsa>(const float* x, ...) { ... }   // see simd.h
//   the caller      dispatch(active_isa(), [&](auto isa) { scale<isa>(x, count, y); });
//
// A `*.simd.cc` file must have no static initializer, since that would run on every CPU.
#pragma once

#include <type_traits>

namespace opweld {

// `scalar` is the reference: one lane, and the C library's functions. `baseline` is SSE2.
enum class Isa { scalar, baseline, neon, avx2, avx512 };

inline constexpr Isa kAllIsas[] = {Isa::scalar, Isa::baseline, Isa::neon, Isa::avx2, Isa::avx512};

const char* name_of(Isa isa);
bool cpu_supports(Isa isa);

// The path that OPWELD_ISA names, if the CPU can run it, and otherwise the widest that it can.
Isa active_isa();

template <Isa isa>
using IsaTag = std::integral_constant<Isa, isa>;

// Calls `function` with `isa` as a compile-time constant.
template <class Function>
auto dispatch(Isa isa, Function&& function) {
  switch (isa) {
#if defined(__x86_64__)
    case Isa::avx512:
      return function(IsaTag<Isa::avx512>());
    case Isa::avx2:
      return function(IsaTag<Isa::avx2>());
    case Isa::baseline:
      return function(IsaTag<Isa::baseline>());
#else
    case Isa::neon:
      return function(IsaTag<Isa::neon>());
#endif
    default:
      return function(IsaTag<Isa::scalar>());
  }
}

}  // namespace opweld
