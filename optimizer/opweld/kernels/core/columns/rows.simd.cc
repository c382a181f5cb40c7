#include "core/columns/rows.h"
#include "core/simd.h"

namespace opweld::columns {
namespace {

template <int lanes>
struct Piece {
  typedef float type __attribute__((vector_size(4 * lanes)));
};

// Embeddings are often narrower than a vector, so a row ends in halves and not in a masked store.
template <int lanes = kLanes, class Combine>
OPWELD_INLINE void combine_row(const float* from, float* to, int64_t width, Combine combine) {
  for (; width >= lanes; width -= lanes, from += lanes, to += lanes) {
    typename Piece<lanes>::type old, given;
    std::memcpy(&old, to, sizeof old);
    std::memcpy(&given, from, sizeof given);
    old = combine(old, given);
    std::memcpy(to, &old, sizeof old);
  }
  if constexpr (lanes > 1) combine_row<lanes / 2>(from, to, width, combine);
}

// Calls `loop` with the usual widths as constants, which unrolls their rows.
template <class Loop>
OPWELD_INLINE void with_width(int64_t width, Loop loop) {
  if (width == 1) return loop(std::integral_constant<int64_t, 1>());
  if (width == 4) return loop(std::integral_constant<int64_t, 4>());
  if (width == 8) return loop(std::integral_constant<int64_t, 8>());
  if (width == 16) return loop(std::integral_constant<int64_t, 16>());
  loop(width);
}

OPWELD_INLINE void prefetch(const float* row, int64_t width) {
  __builtin_prefetch(row);
  if (width > 16) __builtin_prefetch(row + 16);
}

OPWELD_INLINE float divisor_of(const Pooling& bags, int64_t first, int64_t end) {
  const bool squares = bags.combiner == Combiner::sqrtn;
  if (!squares && bags.combiner != Combiner::mean) return 1;
  float total = bags.weights ? 0 : end - first;
  for (int64_t i = first; bags.weights && i < end; ++i) {
    total += squares ? bags.weights[i] * bags.weights[i] : bags.weights[i];
  }
  return squares ? __builtin_sqrtf(total) : total;
}

// Each piece of the result stays in a register while the bag's rows pass.
template <int lanes = kLanes>
OPWELD_INLINE void pool_bag(const Pooling& bags, int64_t first, int64_t end, float divisor,
                            int64_t at, int64_t width, float* to) {
  using Floats = typename Piece<lanes>::type;
  for (; at + lanes <= width; at += lanes) {
    const auto row = [&](int64_t i) {
      Floats given;
      std::memcpy(&given, bags.rows[i] + at, sizeof given);
      return bags.weights ? given * bags.weights[i] : given;
    };
    Floats total = row(first);
    if (bags.combiner == Combiner::max) {
      for (int64_t i = first + 1; i < end; ++i) {
        const Floats given = row(i);
        total = (given > total) | (given != given) ? given : total;
      }
    } else {
      for (int64_t i = first + 1; i < end; ++i) total += row(i);
      if (divisor != 1) total /= divisor;
    }
    std::memcpy(to + at, &total, sizeof total);
  }
  if constexpr (lanes > 1) pool_bag<lanes / 2>(bags, first, end, divisor, at, width, to);
}

template <class Row>
OPWELD_INLINE void place(Row row, int64_t count, int64_t width, bool add, Destination to) {
  const auto run = [&](auto combine) {
    with_width(width, [=](auto known) {
      for (int64_t i = 0; i < count; ++i) {
        combine_row(row(i, known), to.data + i * to.stride, known, combine);
      }
    });
  };
  if (add) return run([](auto old, auto given) { return old + given; });
  run([](auto, auto given) { return given; });
}

}  // namespace

template <>
void place_rows<kIsa>(const float* const* rows, int64_t count, int64_t width, bool add,
                      Destination to) {
  const auto row = [=](int64_t i, int64_t known) {
    if (i + kPrefetchDistance < count) prefetch(rows[i + kPrefetchDistance], known);
    return rows[i];
  };
  place(row, count, width, add, to);
}

template <>
void place_matrix<kIsa>(const float* matrix, int64_t count, int64_t width, bool add,
                        Destination to) {
  place([=](int64_t i, int64_t known) { return matrix + i * known; }, count, width, add, to);
}

template <>
void pool_rows<kIsa>(const Pooling& bags, int64_t count, int64_t width, Destination to) {
  for (int64_t bag = 0, ahead = kPrefetchDistance; bag < count; ++bag, to.data += to.stride) {
    const int64_t first = bags.starts[bag], end = bags.starts[bag + 1];
    for (; ahead < end + kPrefetchDistance && ahead < bags.starts[count]; ++ahead) {
      prefetch(bags.rows[ahead], width);
    }
    const float divisor = divisor_of(bags, first, end);
    if (first == end) {
      combine_row(bags.empty, to.data, width, [](auto, auto given) { return given; });
    } else if (divisor == 0 && bags.safe_division) {
      std::memset(to.data, 0, width * sizeof(float));
    } else {
      pool_bag(bags, first, end, divisor, 0, width, to.data);
    }
  }
}

}  // namespace opweld::columns
