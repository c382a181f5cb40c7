#include "core/dense/elementwise.h"
#include "core/simd_math.h"

namespace opweld::dense {
namespace {

constexpr int kChunkVectors = kLanes >= 8 ? 8 : kLanes == 4 ? 4 : 1;

// The rest is taken this many values at a time. Only AVX-512 reads part of a vector for free.
constexpr int kTail = kIsa == Isa::avx512 ? 4 * kLanes : kLanes;

OPWELD_INLINE float* advance(Stream& stream, int count) {
  float* const at = stream.at;
  const int64_t beyond = at + count - stream.end;
  stream.at = beyond < 0 ? at + count : stream.begin == stream.end ? at : stream.begin + beyond;
  return at;
}

OPWELD_INLINE Vec truth(IntVec mask) { return from_bits(mask & bits_of(splat(1.0f))); }

// Macros, because the running value stays in registers only if nothing takes its address.
#define EACH_VECTOR \
  OPWELD_UNROLL     \
  for (int v = 0; v < kVectors; ++v)
#define LANES (count - v * kLanes > kLanes ? kLanes : count > v * kLanes ? count - v * kLanes : 0)
#define READ(from) (kIsWhole ? load(from + v * kLanes) : load(from + v * kLanes, LANES))
#define UNARY(name, expression) \
  case Function::name:          \
    EACH_VECTOR {               \
      const Vec x = values[v];  \
      values[v] = expression;   \
    }                           \
    break
#define BINARY(name, expression)                       \
  case Function::name: {                               \
    const float* operand = advance(*streams++, count); \
    EACH_VECTOR {                                      \
      [[maybe_unused]] const Vec x = values[v];        \
      const Vec y = READ(operand);                     \
      values[v] = expression;                          \
    }                                                  \
  } break

// `kVectors` whole vectors, or the first `size` values of them.
template <int kVectors, bool kIsWhole>
void run_chunk(const Function* instructions, int length, Stream* streams, int size) {
  const int count = kIsWhole ? kVectors * kLanes : size;
  Vec values[kVectors];
  EACH_VECTOR values[v] = Vec{};
  for (int i = 0; i < length; ++i) {
    switch (instructions[i]) {
      UNARY(negate, -x);
      UNARY(abs, abs(x));
      UNARY(square, x * x);
      UNARY(sqrt, sqrt(x));
      UNARY(exp, exp(x));
      UNARY(log, log(x));
      UNARY(log1p, log1p(x));
      UNARY(tanh, tanh(x));
      UNARY(sigmoid, sigmoid(x));
      UNARY(erf, erf(x));
      UNARY(erfc, erfc(x));
      UNARY(relu, at_least(x, Vec{}));
      UNARY(relu_without_nan, at_least(Vec{}, x));
      BINARY(load, y);
      BINARY(add, x + y);
      BINARY(multiply, x * y);
      BINARY(subtract, x - y);
      BINARY(subtract_from, y - x);
      BINARY(divide, x / y);
      BINARY(divide_into, y / x);
      BINARY(maximum, y != y ? y : at_least(x, y));
      BINARY(minimum, y != y ? y : at_most(x, y));
      BINARY(less, truth(x < y));
      BINARY(greater, truth(x > y));
      BINARY(less_equal, truth(x <= y));
      BINARY(greater_equal, truth(x >= y));
      BINARY(equal, truth(x == y));
      BINARY(not_equal, truth(x != y));
      case Function::select: {
        const float* if_true = advance(*streams++, count);
        const float* if_false = advance(*streams++, count);
        EACH_VECTOR {
          const Vec yes = READ(if_true), no = READ(if_false);
          values[v] = values[v] != 0.0f ? yes : no;
        }
      } break;
      case Function::store: {
        float* target = advance(*streams++, count);
        EACH_VECTOR {
          kIsWhole ? store(target + v * kLanes, values[v])
                   : store(target + v * kLanes, values[v], LANES);
        }
      } break;
    }
  }
}

}  // namespace

template <>
void run_chain<kIsa>(const Function* instructions, int length, Stream* streams, int64_t count) {
  for (; count >= kChunkVectors * kLanes; count -= kChunkVectors * kLanes) {
    run_chunk<kChunkVectors, true>(instructions, length, streams, 0);
  }
  for (; count > 0; count -= kTail) {
    run_chunk<kTail / kLanes, false>(instructions, length, streams, count < kTail ? count : kTail);
  }
}

}  // namespace opweld::dense
