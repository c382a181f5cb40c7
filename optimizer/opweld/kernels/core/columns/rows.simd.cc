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

OPWELD_INLINE void prefetch_ahead(const float* const* rows, int64_t i, int64_t count,
                                  int64_t width) {
  if (i + kPrefetchDistance >= count) return;
  __builtin_prefetch(rows[i + kPrefetchDistance]);
  if (width > 16) __builtin_prefetch(rows[i + kPrefetchDistance] + 16);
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
    prefetch_ahead(rows, i, count, known);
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
void accumulate_rows<kIsa>(const float* const* rows, const int64_t* row_of, const float* weights,
                           int64_t count, int64_t width, Destination to) {
  with_width(width, [=](auto known) {
    for (int64_t i = 0; i < count; ++i) {
      prefetch_ahead(rows, i, count, known);
      combine_row(rows[i], to.data + row_of[i] * to.stride, known,
                  [weight = weights[i]](auto old, auto given) { return old + given * weight; });
    }
  });
}

}  // namespace opweld::columns
