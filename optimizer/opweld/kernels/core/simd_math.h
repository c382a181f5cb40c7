// Transcendental functions of a `Vec`, good to a few units in the last place. NaN stays NaN, and
// infinities give the function's limits. The scalar path calls the C library instead.
#pragma once

#include "core/simd.h"

namespace opweld {
inline namespace OPWELD_ISA {

// Horner's rule, with the highest coefficient first.
template <class... Lower>
OPWELD_INLINE Vec polynomial(Vec x, float highest, Lower... lower) {
  Vec sum = splat(highest);
  ((sum = fma(sum, x, splat(lower))), ...);
  return sum;
}

// With x = n ln 2 + r, e^x = 2^n e^r. Without `kExtremes` it is faster, but stays above 1e-38 and
// is infinite from 2e38.
template <bool kExtremes = true>
OPWELD_INLINE Vec exp(Vec x) {
  if constexpr (kIsa == Isa::scalar) return splat(__builtin_expf(x[0]));
  x = at_most(at_least(x, splat(kExtremes ? -104.0f : -87.0f)), splat(89.0f));
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  const Vec rounder = splat(12582912.0f);
  const Vec shifted = fma(x, splat(1.44269504f), rounder);
  const Vec n = shifted - rounder;
  // ln 2 in two parts, of which the first times n is exact.
  const Vec r = fma(n, splat(-1.42860677e-6f), fma(n, splat(-0.693145752f), x));
  // A minimax fit on |r| <= ln 2 / 2.
  const Vec series = polynomial(r, 0.00138145592f, 0.00836873613f, 0.041668389f, 0.166665211f,
                                0.49999994f, 1.0f, 1.0f);
#if defined(__AVX512F__)
  return __builtin_ia32_scalefps512_mask(series, n, series, -1, /*current rounding*/ 4);
#else
  using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));
  if constexpr (!kExtremes) {
    return series * reinterpret_cast<Vec>((reinterpret_cast<Bits>(shifted) + 127) << 23);
  }
  // 2^n in two factors, so that it overflows and underflows only where the result does.
  const Bits biased = reinterpret_cast<Bits>(shifted) - (0x4b400000u - 2 * 127);
  const Bits half = biased >> 1;
  return series * reinterpret_cast<Vec>(half << 23) * reinterpret_cast<Vec>((biased - half) << 23);
#endif
}

OPWELD_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp<false>(-x)); }

OPWELD_INLINE Vec with_sign_of(Vec magnitude, Vec x) {
  return from_bits(bits_of(magnitude) | (bits_of(x) & INT32_MIN));
}

// A minimax fit of tanh(x) / x, up to where tanh rounds to 1.
OPWELD_INLINE Vec tanh(Vec x) {
  if constexpr (kIsa == Isa::scalar) return splat(__builtin_tanhf(x[0]));
  const Vec square = x * x;
  const Vec above =
      polynomial(square, 1.33842875e-08f, 2.063582e-05f, 0.0034974576f, 0.133826867f, 1.0f);
  const Vec below =
      polynomial(square, 7.79024788e-07f, 0.000328851718f, 0.0258843601f, 0.467160076f, 1.0f);
  const Vec size = abs(x), one = splat(1.0f);
  return with_sign_of(size > 9.02f ? one : at_most(size * above / below, one), x);
}

// A minimax fit of erf(x) / x, up to where erf rounds to 1.
OPWELD_INLINE Vec erf(Vec x) {
  if constexpr (kIsa == Isa::scalar) return splat(__builtin_erff(x[0]));
  const Vec square = x * x;
  const Vec above = polynomial(square, 2.05010087e-06f, 0.00028488104f, 0.00376554276f,
                               0.0527484976f, 0.190404728f, 1.12837911f);
  const Vec below = polynomial(square, 3.80917663e-05f, 0.00116251735f, 0.0149690695f, 0.114108399f,
                               0.50207454f, 1.0f);
  const Vec size = abs(x), one = splat(1.0f);
  return with_sign_of(size > 3.92f ? one : at_most(size * above / below, one), x);
}

// With t = 1 / (1 + |x| / 2), erfc |x| is t e^(-x^2) times a smooth function of t, fitted here.
OPWELD_INLINE Vec erfc(Vec x) {
  if constexpr (kIsa == Isa::scalar) return splat(__builtin_erfcf(x[0]));
  const Vec t = 2.0f / (2.0f + abs(x));
  const Vec fit =
      polynomial(t - 0.5f, 0.00654758932f, -0.0653516129f, 0.0480789915f, 0.0967763066f,
                 -0.103135526f, -0.17197682f, 0.145751297f, 0.55894196f, 0.68716085f, 0.510791361f);
  const Vec tail = t * fit * exp(-x * x);
  return x < 0.0f ? 2.0f - tail : tail;
}

// With x = 2^n m and s = (m - 1) / (m + 1), log x = n ln 2 + 2 artanh s.
OPWELD_INLINE Vec log(Vec x) {
  if constexpr (kIsa == Isa::scalar) return splat(__builtin_logf(x[0]));
  const IntVec denormal = x < __FLT_MIN__;
  const IntVec bits = bits_of(abs(denormal ? x * 8388608.0f : x));
  // Counting from the bits of sqrt(1/2) keeps m within a factor of sqrt(2) of 1.
  constexpr int32_t kRootHalf = 0x3f3504f3;
  const IntVec n = ((bits - kRootHalf) >> 23) - (denormal & 23);
  const Vec m = from_bits(((bits - kRootHalf) & 0x7fffff) + kRootHalf);
  const Vec s = (m - 1.0f) / (m + 1.0f);
  const Vec series = s * polynomial(s * s, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.0f);
  const Vec result = fma(__builtin_convertvector(n, Vec), splat(0.693147181f), series);
  const Vec infinity = splat(__builtin_inff()), nan = splat(__builtin_nanf(""));
  return x > 0.0f ? (x == infinity ? x : result) : (x == 0.0f ? -infinity : nan);
}

// The second term gives back what rounding 1 + x lost.
OPWELD_INLINE Vec log1p(Vec x) {
  if constexpr (kIsa == Isa::scalar) return splat(__builtin_log1pf(x[0]));
  const Vec sum = 1.0f + x;
  return log(sum) + (abs(x) < 1.0f ? (x - (sum - 1.0f)) / sum : Vec{});
}

OPWELD_INLINE Vec sqrt(Vec x) {
  // The compiler turns this into one instruction.
  Vec root;
  OPWELD_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) root[lane] = __builtin_sqrtf(x[lane]);
  return root;
}

}  // namespace OPWELD_ISA
}  // namespace opweld
