#include "core/dense/top_k.h"
#include "core/simd_lanes.h"

namespace opweld::dense {

// The k-th largest of some groups' maxima is such a bound. With 2.5 k groups, 1.3 k scores reach
// it.
template <>
float bound_of_best<kIsa>(const float* scores, int64_t count, int64_t k, float* room) {
  constexpr int kWide = 4 * kLanes;
  const int64_t groups = (5 * k / 2 + kWide - 1) / kWide * kWide;
  const Vec lowest = splat(-__builtin_inff());
  if (count < groups) return lowest[0];
  Vec low = -lowest, high = lowest;
  for (int64_t group = 0; group < groups; group += kWide) {
    Vec most[4] = {lowest, lowest, lowest, lowest};
    for (int64_t i = group; i + kWide <= count; i += groups) {
      OPWELD_UNROLL
      for (int v = 0; v < 4; ++v) most[v] = at_least(most[v], load(scores + i + v * kLanes));
    }
    OPWELD_UNROLL
    for (int v = 0; v < 4; ++v) {
      store(room + group + v * kLanes, most[v]);
      low = at_most(low, most[v]);
      high = at_least(high, most[v]);
    }
  }
  float reached = reduce_lanes(low, [](Vec a, Vec b) { return at_most(a, b); });
  float beyond = reduce_lanes(high, [](Vec a, Vec b) { return at_least(a, b); });
  if (reached < -__FLT_MAX__) reached = -__FLT_MAX__;
  bool holds = false;
  for (int round = 0; round <= 8; ++round) {
    const float bound = round ? reached / 2 + beyond / 2 : reached;
    int64_t above = 0;
    for (int64_t i = 0; i < groups; i += kLanes) {
      above += __builtin_popcountll(lanes_at_least(load(room + i), splat(bound)));
    }
    holds |= above >= k;
    reached = above >= k ? bound : reached;
    beyond = above >= k ? beyond : bound;
  }
  return holds ? reached : lowest[0];
}

template <>
int64_t positions_at_least<kIsa>(const float* scores, int64_t count, float bound,
                                 int32_t* positions) {
  int32_t* next = positions;
  int64_t first = 0;
  for (; first + 64 <= count; first += 64) {
    uint64_t bits = 0;
    OPWELD_UNROLL
    for (int i = 0; i < 64; i += kLanes) {
      bits |= lanes_at_least(load(scores + first + i), splat(bound)) << i;
    }
    // Four are written whether or not there are as many, as the branch would be mispredicted.
    int32_t* const end = next + __builtin_popcountll(bits);
    do {
      OPWELD_UNROLL
      for (int i = 0; i < 4; ++i, bits &= bits - 1) {
        *next++ = first + __builtin_ctzll(bits | uint64_t{1} << 63);
      }
    } while (bits);
    next = end;
  }
  for (; first < count; ++first) {
    *next = first;
    next += scores[first] >= bound;
  }
  return next - positions;
}

template <>
void rank_keys<kIsa>(const int32_t* keys, int count, int32_t* ranks) {
  constexpr int kVectors = 4, kWide = kVectors * kLanes;
  for (int first = 0; first < count; first += kWide) {
    // A key's own entry is lowered by 1 while earlier keys pass, so that equal ones count.
    int32_t own[kWide];
    IntVec mine[kVectors], before[kVectors] = {};
    for (int i = 0; i < kWide; ++i) own[i] = first + i < count ? keys[first + i] : 0;
    std::memcpy(mine, own, sizeof own);
    const auto pass = [&](int from, int to, auto is_earlier) {
      for (int j = from; j < to && j < count; ++j) {
        OPWELD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          before[v] = keys[j] > mine[v] + is_earlier(j, v) ? before[v] + 1 : before[v];
        }
      }
    };
    pass(0, first, [](int, int) { return -1; });
    pass(first, first + kWide,
         [=](int j, int v) { return ~first_lanes(j + 1 - first - v * kLanes); });
    pass(first + kWide, count, [](int, int) { return 0; });
    std::memcpy(ranks + first, before, sizeof before);
  }
}

}  // namespace opweld::dense
