// Moves values between the lanes of several vectors. Only `*.simd.cc` files include this.
#pragma once

#include <utility>

#include "core/simd.h"

namespace opweld {
inline namespace OPWELD_ISA {

// Lane i of the result is lane `Choice::of(i)` of `a` and `b` side by side.
template <class Choice, int... kEach>
OPWELD_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, kEach...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Choice::of(kEach)...);
#else
  return __builtin_shuffle(a, b, IntVec{Choice::of(kEach)...});
#endif
}

// Of each two runs of `kRun` lanes in `a` and in `b`, takes the first or the second.
template <int kRun, bool kSecond>
struct Halves {
  static constexpr int of(int lane) {
    return (lane & kRun ? kLanes + lane - kRun : lane) + (kSecond ? kRun : 0);
  }
  OPWELD_INLINE static Vec from(Vec a, Vec b) {
    return shuffle<Halves>(a, b, std::make_integer_sequence<int, kLanes>());
  }
};

template <int kRun = kLanes / 2>
OPWELD_INLINE void transpose_lanes(Vec (&tile)[kLanes]) {
  if constexpr (kRun > 0) {
    OPWELD_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & kRun) continue;
      const Vec a = tile[i], b = tile[i + kRun];
      tile[i] = Halves<kRun, false>::from(a, b);
      tile[i + kRun] = Halves<kRun, true>::from(a, b);
    }
    transpose_lanes<kRun / 2>(tile);
  }
}

// Lane i of the result is `reduce_lanes` of `tile[i]`, which is spoilt.
template <int kRun = kLanes / 2, class Combine>
OPWELD_INLINE Vec reduce_each(Vec (&tile)[kLanes], Combine combine) {
  if constexpr (kRun > 0) {
    OPWELD_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const Vec a = tile[i], b = tile[i + kRun];
      tile[i] = combine(Halves<kRun, false>::from(a, b), Halves<kRun, true>::from(a, b));
    }
    return reduce_each<kRun / 2>(tile, combine);
  } else {
    return tile[0];
  }
}

// One bit for each lane that is at least `bound`.
OPWELD_INLINE uint64_t lanes_at_least(Vec x, Vec bound) {
#if defined(__AVX512F__)
  return __builtin_ia32_cmpps512_mask(x, bound, /*>=*/13, -1, /*current rounding*/ 4);
#elif defined(__AVX2__)
  return __builtin_ia32_movmskps256(from_bits(x >= bound));
#else
  const IntVec reaches = x >= bound;
  uint64_t bits = 0;
  OPWELD_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) bits |= reaches[lane] & 1 << lane;
  return bits;
#endif
}

}  // namespace OPWELD_ISA
}  // namespace opweld
