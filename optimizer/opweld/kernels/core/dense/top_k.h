// The k largest of a row of scores, which may arrive in parts.
//
// A cheap bound on the k-th score lets few others through, and those are ranked by counting, which
// has no branch to mispredict.
#pragma once

#include <cstdint>

#include "core/isa.h"

namespace opweld::dense {

// The room that `keep_best` needs for a part of `count` scores, in floats.
inline int64_t top_k_room(int64_t count, int64_t k) { return 6 * (count + k + 128); }

// `best` holds k scores in order, and then their positions. Adds the scores from position `first`
// on, of which the first part must have at least k. Of equals the first wins, and NaN comes last.
void keep_best(Isa isa, const float* scores, int64_t first, int64_t count, int64_t k, float* best,
               float* room);

// A bound that k or more of the scores reach, or -infinity. `room` holds `count` floats.
template <Isa>
float bound_of_best(const float* scores, int64_t count, int64_t k, float* room);

// Lists the scores that reach `bound`, and may write 4 entries more. Returns how many do.
template <Isa>
int64_t positions_at_least(const float* scores, int64_t count, float bound, int32_t* positions);

// How many keys come before each one. Both arrays have room for 64 more.
template <Isa>
void rank_keys(const int32_t* keys, int count, int32_t* ranks);

}  // namespace opweld::dense
