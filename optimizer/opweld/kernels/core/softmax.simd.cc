// A tile of rows at a time, so that their maxima, sums and divisions each take one vector.
#include "core/softmax.h"
#include "core/onednn.h"
#include "core/simd_lanes.h"
#include "core/simd_math.h"

namespace opweld {
namespace {

// A row of up to this many vectors waits for its sum in aligned memory, as a load that straddles
// two recent stores is slow.
constexpr int kShort = 4;

// A row is `whole` vectors and then `lanes` values, from 1 to kLanes.
template <bool kIsShort>
OPWELD_INLINE void softmax_tile(const float* logits, int rows, int64_t whole, int lanes,
                                float* result) {
  const int64_t last = whole * kLanes, width = last + lanes;
  const IntVec in_row = first_lanes(lanes);
  const Vec lowest = splat(-__FLT_MAX__);
  Vec tile[kLanes], waiting[kIsShort ? kLanes * kShort : 1];
  float each[kLanes];
  for (int r = rows; r < kLanes; ++r) tile[r] = Vec{};
  for (int r = 0; r < rows; ++r) {
    const float* row = logits + r * width;
    Vec highest = in_row ? at_least(lowest, load(row + last, lanes)) : lowest;
    for (int64_t i = 0; i < last; i += kLanes) highest = at_least(highest, load(row + i));
    tile[r] = highest;
  }
  store(each, reduce_each(tile, [](Vec a, Vec b) { return at_least(a, b); }));

  for (int r = 0; r < rows; ++r) {
    const float* row = logits + r * width;
    float* powers = kIsShort ? reinterpret_cast<float*>(waiting + r * kShort) : result + r * width;
    const Vec highest = splat(each[r]), tail = exp(load(row + last, lanes) - highest);
    Vec sum = in_row ? tail : Vec{};
    for (int64_t i = 0; i < last; i += kLanes) {
      const Vec power = exp(load(row + i) - highest);
      store(powers + i, power);
      sum += power;
    }
    kIsShort ? store(powers + last, tail) : store(powers + last, tail, lanes);
    tile[r] = sum;
  }
  const Vec sums = reduce_each(tile, [](Vec a, Vec b) { return a + b; }), scales = 1.0f / sums;
  store(each, onednn_is_active() ? (sums != sums ? Vec{} : scales) : scales);

  for (int r = 0; r < rows; ++r) {
    float* row = result + r * width;
    const float* powers = kIsShort ? reinterpret_cast<float*>(waiting + r * kShort) : row;
    for (int64_t i = 0; i < last; i += kLanes) store(row + i, load(powers + i) * each[r]);
    const Vec tail = (kIsShort ? load(powers + last) : load(powers + last, lanes)) * each[r];
    // A whole store is faster, and the next rows overwrite what it spills.
    const bool may_spill = kIsShort && last + kLanes <= (rows - r) * width;
    may_spill ? store(row + last, tail) : store(row + last, tail, lanes);
  }
}

}  // namespace

template <>
void softmax<kIsa>(const float* logits, int64_t rows, int64_t width, float* result) {
  const int64_t whole = (width - 1) / kLanes;
  for (int64_t first = 0; first < rows && width > 0; first += kLanes) {
    const int count = rows - first < kLanes ? rows - first : kLanes, lanes = width - whole * kLanes;
    const int64_t at = first * width;
    whole < kShort ? softmax_tile<true>(logits + at, count, whole, lanes, result + at)
                   : softmax_tile<false>(logits + at, count, whole, lanes, result + at);
  }
}

}  // namespace opweld
