// An embedding table, whole or in shards. Every row that it hands out is checked.
#pragma once

#include "core/columns/steps.h"

namespace opweld::columns {

class Table {
 public:
  Table(const Field& field, const Steps& steps) : width_(field["width"].integer(1, INT32_MAX)) {
    if (field.is("OneHot")) {
      refuses_negative_ = field["refuses_negative"].flag();
      return;
    }
    interleaved_ = field["strategy"].choice<bool>({"div", "mod"});
    wraps_ = field["wraps"].flag();
    max_norm_ = field["max_norm"].is_none() ? 0 : field["max_norm"].real();
    for (const Field& shard : field["shards"].items()) {
      shards_.push_back({steps.slot(shard["tensor"], Kind::reals), shard["offset"].integer(0),
                         shard["rows"].integer(1, int64_t{1} << 40), rows_});
      rows_ += shards_.back().rows;
      field.require(rows_ < int64_t{1} << 60, "is too large");
    }
    field.require(!shards_.empty(), "has no rows");
  }

  int64_t width() const { return width_; }
  float max_norm() const { return max_norm_; }
  bool refuses_negative() const { return refuses_negative_; }
  bool is_one_hot() const { return shards_.empty(); }

  // The row of each id, or `dropped` where `keep` is given and is zero.
  const float** find(Request& request, const int64_t* ids, int64_t count,
                     const int64_t* keep = nullptr, const float* dropped = nullptr) const {
    const float** rows = request.scratch.take<const float*>(count);
    const float** starts = request.scratch.take<const float*>(shards_.size());
    for (size_t i = 0; i < shards_.size(); ++i) starts[i] = start_of(request, shards_[i]);
    const int64_t limit = rows_, width = width_, wrapped = wraps_ ? rows_ : 0;
    const float* const bases[] = {dropped, starts[0]};
    const bool whole = shards_.size() == 1;
    for (int64_t i = 0; i < count; ++i) {
      // Missing values come at random, so a whole table does not branch on them.
      const int64_t kept = !keep || keep[i], id = (ids[i] + (ids[i] < 0 ? wrapped : 0)) & -kept;
      if (outside(id, limit)) check_range("id", ids[i], limit);
      rows[i] = whole || !kept ? bases[kept] + id * width : find_in_shards(starts, id);
    }
    return rows;
  }

 private:
  struct Shard {
    int slot;
    int64_t offset, rows, first_id;
  };

  const float* start_of(const Request& request, const Shard& shard) const {
    const Tensor& given = request[shard.slot];
    require(times(shard.rows, width_) <= given.size() - shard.offset,
            "a table is smaller than planned");
    return given.data<float>() + shard.offset;
  }

  const float* find_in_shards(const float* const* starts, int64_t id) const {
    const int64_t count = shards_.size();
    const auto begins_later = [](int64_t x, const Shard& shard) { return x < shard.first_id; };
    const int64_t shard = interleaved_
                              ? id % count
                              : std::upper_bound(shards_.begin(), shards_.end(), id, begins_later) -
                                    shards_.begin() - 1;
    const int64_t row = interleaved_ ? id / count : id - shards_[shard].first_id;
    check_range("a shard's row", row, shards_[shard].rows);
    return starts[shard] + row * width_;
  }

  int64_t width_, rows_ = 0;
  bool interleaved_ = false, wraps_ = false, refuses_negative_ = false;
  float max_norm_ = 0;
  std::vector<Shard> shards_;
};

}  // namespace opweld::columns
