// An embedding table, whole or in shards. Every row that it hands out is checked.
#pragma once

#include "core/columns/script.h"

namespace opweld::columns {

class Table {
 public:
  explicit Table(Script& script) : width_(script.at_least(1)), interleaved_(script.flag()) {
    shards_ = script.list([&] {
      const Shard shard{script.integer(), script.at_least(0), script.at_least(1), rows_};
      check(!__builtin_add_overflow(rows_, shard.rows, &rows_), "a table is too large");
      return shard;
    });
  }

  int64_t width() const { return width_; }
  // A table without shards stands for one-hot rows.
  bool is_one_hot() const { return shards_.empty(); }

  // Sets `rows[i]` to the row of `ids[i]`, or to `dropped` where `keep` is given and is zero.
  void find(Request& request, const int64_t* ids, const int64_t* keep, int64_t count,
            const float* dropped, const float** rows) const {
    if (shards_.size() == 1) {
      return find_in_whole(start_of(request, shards_[0]), ids, keep, count, dropped, rows);
    }
    const float** starts = request.scratch.take<const float*>(shards_.size());
    for (size_t i = 0; i < shards_.size(); ++i) starts[i] = start_of(request, shards_[i]);
    for (int64_t i = 0; i < count; ++i) {
      rows[i] = keep && !keep[i] ? dropped : find_in_shards(starts, ids[i]);
    }
  }

 private:
  // Small tables share one input, so a shard begins `offset` floats into its own.
  struct Shard {
    int64_t input, offset, rows, first_id;
  };

  const float* start_of(const Request& request, const Shard& shard) const {
    const Input& input = request.input(shard.input);
    check(times(shard.rows, width_) <= input.size - shard.offset,
          "a table is smaller than planned");
    return input.reals() + shard.offset;
  }

  // Missing values come at random, so nothing here branches on them.
  void find_in_whole(const float* start, const int64_t* ids, const int64_t* keep, int64_t count,
                     const float* dropped, const float** rows) const {
    const int64_t limit = rows_, width = width_;
    const float* const bases[] = {dropped, start};
    for (int64_t i = 0; i < count; ++i) {
      const int64_t kept = !keep || keep[i], id = ids[i] & -kept;
      if (outside(id, limit)) reject_range("id", id, limit);
      rows[i] = bases[kept] + id * width;
    }
  }

  const float* find_in_shards(const float* const* starts, int64_t id) const {
    if (outside(id, rows_)) reject_range("id", id, rows_);
    const int64_t count = shards_.size();
    const auto begins_later = [](int64_t x, const Shard& shard) { return x < shard.first_id; };
    const int64_t shard = interleaved_
                              ? id % count
                              : std::upper_bound(shards_.begin(), shards_.end(), id, begins_later) -
                                    shards_.begin() - 1;
    const int64_t row = interleaved_ ? id / count : id - shards_[shard].first_id;
    if (row >= shards_[shard].rows) reject_range("a shard's row", row, shards_[shard].rows);
    return starts[shard] + row * width_;
  }

  int64_t width_;
  bool interleaved_;
  int64_t rows_ = 0;
  std::vector<Shard> shards_;
};

}  // namespace opweld::columns
