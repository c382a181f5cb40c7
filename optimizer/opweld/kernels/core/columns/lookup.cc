#include "core/columns/lookup.h"

#include <cmath>

namespace opweld::columns {
namespace {

template <class Choice>
Choice read_choice(Script& script, std::initializer_list<std::string_view> names) {
  const auto found = std::find(names.begin(), names.end(), script.word());
  check(found != names.end(), "the plan names an option that is not known");
  return static_cast<Choice>(found - names.begin());
}

}  // namespace

Lookup::Lookup(Script& script)
    : layout_(script.integer()),
      ids_(script.integer()),
      keep_(script.integer()),
      weights_(script.integer()),
      default_id_(script.integer()),
      pruned_(script.flag()),
      masked_(script.flag()),
      positive_weights_(script.flag()),
      trimmed_(script.flag()),
      rejects_empty_batch_(script.flag()),
      safe_division_(script.flag()),
      combiner_(read_choice<Combiner>(script, {"sum", "mean", "sqrtn"})),
      order_(
          read_choice<Order>(script, {"any", "increasing", "negative_dropped", "outside_dropped"})),
      empty_value_(script.real()),
      max_norm_(script.real()),
      table_(script) {
  check(default_id_ < 0 || !trimmed_, "the plan both fills and trims empty rows");
}

Bags Lookup::gather(Request& request) const {
  const Layout& layout = request.layout(layout_);
  check(trimmed_ || layout.rows != Layout::kUnknown, "the plan gives no number of rows");
  check(layout.rows || !rejects_empty_batch_, "a column cannot take an empty batch");
  if (masked_) check_ids(request, request.values(ids_).number_data(), request.values(ids_).count);
  const bool single = layout.per_row == 1 && weights_ < 0 && !trimmed_ && !table_.is_one_hot();
  Bags bags = single ? gather_single(request, layout) : pick_entries(request, layout);
  if (table_.is_one_hot()) return bags;
  if (!single) {
    if (default_id_ >= 0) fill_empty_rows(request, bags);
    bags.vectors = request.scratch.take<const float*>(bags.count);
    table_.find(request, bags.ids, nullptr, bags.count, nullptr, bags.vectors);
  }
  for (int64_t i = 0; i < std::min(bags.count, kPrefetchDistance); ++i) {
    __builtin_prefetch(bags.vectors[i]);
  }
  if (max_norm_ > 0) clip(request, bags);
  return bags;
}

// For ids that TensorFlow looks up, and only then drops.
void Lookup::check_ids(Request& request, const int64_t* ids, int64_t count) const {
  if (table_.is_one_hot()) return;
  table_.find(request, ids, nullptr, count, nullptr, request.scratch.take<const float*>(count));
}

// With one entry to a row, every combiner gives the table's row itself.
Bags Lookup::gather_single(Request& request, const Layout& layout) const {
  const Values& ids = request.values(ids_);
  check(ids.count == layout.rows, "a feature's values do not fit its shape");
  const int64_t* keep = request.flags(keep_, ids.count);
  const float* empty = nullptr;
  if (keep && default_id_ >= 0) {
    table_.find(request, &default_id_, nullptr, 1, nullptr, &empty);
  } else if (keep) {
    empty = request.scratch.filled(width(), empty_value_);
  }
  Bags bags{layout.batch_dims, layout.batch_rank, layout.rows, ids.count,
            request.scratch.take<const float*>(ids.count)};
  table_.find(request, ids.number_data(), keep, ids.count, empty, bags.vectors);
  return bags;
}

// How many entries have an index, an id and a weight. Pruning gathers only what it keeps, so
// TensorFlow overlooks parts that differ in length unless a kept entry is affected.
int64_t Lookup::usable_entries(const Request& request, const Layout& layout) const {
  const int64_t ids = request.values(ids_).count;
  const int64_t weights = weights_ < 0 ? ids : request.input(weights_).size;
  if (!pruned_) {
    check(ids == layout.count, "a feature has more or fewer values than indices");
    const bool broadcast = weights == 1 && combiner_ == Combiner::sum && !table_.is_one_hot();
    check(weights == ids || broadcast, "a feature has more or fewer weights than values");
    return ids;
  }
  check(weights == ids || weights == 1 || ids == 1,
        "a feature has more or fewer weights than values");
  const int64_t usable = std::min({ids, weights, layout.count});
  const int64_t* keep = request.flags(keep_, ids);
  for (int64_t i = usable; i < (ids == 1 ? weights : ids); ++i) {
    check(keep && !keep[ids == 1 ? 0 : i], "a feature has a value without an index or a weight");
  }
  return usable;
}

Bags Lookup::pick_entries(Request& request, const Layout& layout) const {
  const int64_t count = usable_entries(request, layout);
  const int64_t* ids = request.values(ids_).number_data();
  const int64_t* keep = request.flags(keep_, request.values(ids_).count);
  const float* weights = weights_ < 0 ? nullptr : request.input(weights_).reals();
  const int64_t weight_step = weights && request.input(weights_).size > 1;
  const int64_t limit = trimmed_ ? INT32_MAX : layout.rows;
  if (limit > int64_t{1} << 40) throw std::bad_alloc();

  const int64_t room = count + (default_id_ >= 0 ? limit : 0);
  Bags bags{layout.batch_dims, layout.batch_rank, layout.rows};
  bags.row_of = request.scratch.take<int64_t>(room);
  bags.ids = request.scratch.take<int64_t>(room);
  bags.weights = request.scratch.take<float>(room);
  int64_t last = -1;
  for (int64_t i = 0; i < count; ++i) {
    const float weight = weights ? weights[i * weight_step] : 1;
    if ((keep && !keep[i]) || (positive_weights_ && !(weight > 0))) continue;
    const int64_t row = layout.row(i);
    if (row < 0 && order_ == Order::negative_dropped) {
      check_ids(request, ids + i, 1);
      continue;
    }
    if (outside(row, limit) && order_ == Order::outside_dropped) continue;
    if (outside(row, limit)) reject_range("row", row, limit);
    check(row >= last || order_ != Order::increasing, "segment ids are not increasing");
    last = std::max(last, row);
    bags.row_of[bags.count] = row;
    bags.ids[bags.count] = ids[i];
    bags.weights[bags.count++] = weight;
  }
  if (trimmed_) {
    bags.rows = last + 1;
    bags.batch_rank = 1;
    bags.batch_dims = request.scratch.filled(1, bags.rows);
  }
  return bags;
}

void Lookup::fill_empty_rows(Request& request, Bags& bags) const {
  bool* used = request.scratch.filled(bags.rows, false);
  for (int64_t i = 0; i < bags.count; ++i) used[bags.row_of[i]] = true;
  for (int64_t row = 0; row < bags.rows; ++row) {
    if (used[row]) continue;
    bags.row_of[bags.count] = row;
    bags.ids[bags.count] = default_id_;
    bags.weights[bags.count++] = 1;
  }
}

void Lookup::clip(Request& request, Bags& bags) const {
  float* clipped = request.scratch.take<float>(times(bags.count, width()));
  for (int64_t i = 0; i < bags.count; ++i, clipped += width()) {
    const float* row = bags.vectors[i];
    float squares = 0;
    for (int64_t j = 0; j < width(); ++j) squares += row[j] * row[j];
    const float norm = std::max(std::sqrt(squares), max_norm_);
    for (int64_t j = 0; j < width(); ++j) clipped[j] = row[j] * max_norm_ / norm;
    bags.vectors[i] = clipped;
  }
}

void Lookup::write(Isa isa, Request& request, const Bags& bags, Destination to) const {
  if (!bags.row_of) {
    return dispatch(
        isa, [&](auto path) { place_rows<path>(bags.vectors, bags.rows, width(), false, to); });
  }
  for (int64_t row = 0; row < bags.rows; ++row) std::fill_n(to.data + row * to.stride, width(), 0);
  if (table_.is_one_hot()) {
    for (int64_t i = 0; i < bags.count; ++i) {
      if (outside(bags.ids[i], width())) continue;
      to.data[bags.row_of[i] * to.stride + bags.ids[i]] += bags.weights[i];
    }
    return;
  }
  dispatch(isa, [&](auto path) {
    accumulate_rows<path>(bags.vectors, bags.row_of, bags.weights, bags.count, width(), to);
  });
  if (combiner_ != Combiner::sum) normalize(request, bags, to);
}

void Lookup::normalize(Request& request, const Bags& bags, Destination to) const {
  float* totals = request.scratch.filled(bags.rows, 0.0f);
  bool* used = request.scratch.filled(bags.rows, false);
  for (int64_t i = 0; i < bags.count; ++i) {
    const float weight = bags.weights[i];
    totals[bags.row_of[i]] += combiner_ == Combiner::sqrtn ? weight * weight : weight;
    used[bags.row_of[i]] = true;
  }
  for (int64_t row = 0; row < bags.rows; ++row) {
    float* sums = to.data + row * to.stride;
    const float divisor = combiner_ == Combiner::sqrtn ? std::sqrt(totals[row]) : totals[row];
    if (!used[row] || (safe_division_ && divisor == 0)) {
      std::fill_n(sums, width(), used[row] ? 0 : empty_value_);
    } else if (divisor != 1) {
      for (int64_t j = 0; j < width(); ++j) sums[j] /= divisor;
    }
  }
}

}  // namespace opweld::columns
