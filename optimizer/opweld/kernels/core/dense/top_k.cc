#include "core/dense/top_k.h"

#include <algorithm>
#include <cstring>

namespace opweld::dense {
namespace {

// Beyond this many, sorting is faster than counting.
constexpr int64_t kMostCounted = 1024;

// An integer that orders as the score does. Both zeros are equal, and NaN is the lowest.
int32_t key_of(float score) {
  int32_t bits;
  std::memcpy(&bits, &score, sizeof bits);
  return score != score ? INT32_MIN + 1 : bits < 0 ? INT32_MIN - bits : bits;
}

}  // namespace

void keep_best(Isa isa, const float* scores, int64_t first, int64_t count, int64_t k, float* best,
               float* room) {
  const int64_t size = top_k_room(count, k) / 6, had = first ? k : 0;
  float *const values = room, *const ids = room + size;
  int32_t* const keys = reinterpret_cast<int32_t*>(room + 2 * size);
  int32_t *const order = keys + size, *const found = order + size;

  int64_t passed = count;
  dispatch(isa, [&](auto path) {
    const float bound = had ? best[k - 1] : bound_of_best<path>(scores, count, k, values);
    if (bound > -__builtin_inff()) {
      passed = positions_at_least<path>(scores, count, bound, found);
    } else {
      for (int32_t i = 0; i < count; ++i) found[i] = i;
    }
  });
  if (passed == 0) return;
  std::copy_n(best, had, values);
  std::copy_n(best + k, had, ids);
  for (int64_t i = 0; i < passed; ++i) {
    values[had + i] = scores[found[i]];
    ids[had + i] = first + found[i];
  }
  const int32_t total = had + passed;
  for (int32_t i = 0; i < total; ++i) keys[i] = key_of(values[i]);

  if (total <= kMostCounted) {
    dispatch(isa, [&](auto path) { rank_keys<path>(keys, total, found); });
    for (int32_t i = 0; i < total; ++i) order[found[i]] = i;
  } else {
    for (int32_t i = 0; i < total; ++i) order[i] = i;
    std::partial_sort(order, order + k, order + total, [=](int32_t a, int32_t b) {
      return keys[a] != keys[b] ? keys[a] > keys[b] : a < b;
    });
  }
  for (int64_t i = 0; i < k; ++i) {
    best[i] = values[order[i]];
    best[k + i] = ids[order[i]];
  }
}

}  // namespace opweld::dense
