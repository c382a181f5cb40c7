#include "core/columns/lookup.h"

#include <cmath>

namespace opweld::columns {

Lookup::Lookup(const Field& column, const Steps& steps)
    : entries_(column["entries"], steps),
      table_(column["table"], steps),
      combiner_(column["combiner"].choice<Combiner>({"sum", "mean", "sqrtn", "max"})),
      order_(column["order"].choice<Order>(
          {"any", "increasing", "negative_dropped", "outside_dropped"})),
      default_id_(column["default_id"].is_none() ? -1 : column["default_id"].integer(0)),
      empty_value_(column["empty_value"].real()),
      trimmed_(column["trimmed"].flag()),
      safe_division_(column["safe_division"].flag()),
      tail_(column["tail"].is_none() ? Shape{width()} : column["tail"].integers(1)) {
  column.require(steps[entries_.ids].kind == Kind::numbers, "has ids that are not numbers");
  column.require(tail_.size() < 64 && product_of(tail_) == width(), "is not shaped like its rows");
  const bool divides = combiner_ == Combiner::mean || combiner_ == Combiner::sqrtn;
  column.require(!table_.is_one_hot() || (!divides && default_id_ < 0),
                 "does more than count its one-hot rows");
  entries_.spreads_weight = combiner_ == Combiner::sum && !table_.is_one_hot();
}

Dims Lookup::dims(Request& request) const {
  const Layout& layout = request.layout(entries_.layout);
  require(layout.rows || !entries_.rejects_empty_batch, "a column cannot take an empty batch");
  const Dims batch = trimmed_ ? entries_.runs(request, order_, true).batch : layout.batch;
  return batch.spliced(request.scratch, batch.rank, 0, tail_.data(), tail_.size());
}

Bags Lookup::gather(Request& request) const {
  const Layout& layout = request.layout(entries_.layout);
  const int64_t* ids = request[entries_.ids].data<int64_t>();
  const int64_t count = request[entries_.ids].size();
  const bool counts = table_.is_one_hot();
  Bags bags{layout.rows, {nullptr, nullptr, nullptr, combiner_, safe_division_}};
  const float*& empty = bags.pooling.empty;
  if (!counts) {
    // These are looked up first, and only then dropped.
    if (entries_.masked) table_.find(request, ids, count);
    if (order_ == Order::negative_dropped)
      table_.find(request, ids, count, entries_.flags(request));
    empty = default_id_ < 0 ? request.scratch.filled(width(), empty_value_)
                            : *find(request, &default_id_, 1);
  }
  // With one entry to a row, every combiner gives the table's row itself.
  if (layout.per_row == 1 && entries_.weights < 0 && !trimmed_ && !counts) {
    require(count == layout.rows, "a feature's values do not fit its shape");
    bags.pooling.rows = find(request, ids, count, entries_.flags(request), empty);
    return bags;
  }

  const Runs runs = entries_.runs(request, order_, trimmed_);
  bags.rows = runs.rows;
  bags.pooling.starts = runs.starts;
  bags.ids = runs.pick(request.scratch, ids);
  if (entries_.weights >= 0) {
    const float* weights = request[entries_.weights].data<float>();
    bags.pooling.weights = request[entries_.weights].size() == 1
                               ? request.scratch.filled(runs.count(), *weights)
                               : runs.pick(request.scratch, weights);
  }
  if (!counts) bags.pooling.rows = find(request, bags.ids, runs.count());
  return bags;
}

// `Table::find`, with the first rows on their way, and all of them within the table's `max_norm`.
const float* const* Lookup::find(Request& request, const int64_t* ids, int64_t count,
                                 const int64_t* keep, const float* dropped) const {
  const float** rows = table_.find(request, ids, count, keep, dropped);
  for (int64_t i = 0; i < std::min(count, kPrefetchDistance); ++i) __builtin_prefetch(rows[i]);
  const float limit = table_.max_norm();
  for (int64_t i = 0; limit > 0 && i < count; ++i) {
    if (keep && !keep[i]) continue;
    float squares = 0, *clipped = request.scratch.take<float>(width());
    for (int64_t j = 0; j < width(); ++j) squares += rows[i][j] * rows[i][j];
    const float norm = std::max(std::sqrt(squares), limit);
    for (int64_t j = 0; j < width(); ++j) clipped[j] = rows[i][j] * limit / norm;
    rows[i] = clipped;
  }
  return rows;
}

void Lookup::write(Request& request, const Bags& bags, bool add, Destination to) const {
  if (bags.pooling.starts && add) {
    float* combined = request.scratch.take<float>(bags.rows * width());
    write(request, bags, false, {combined, width()});
    return write_matrix(combined, bags.rows, width(), true, to);
  }
  if (table_.is_one_hot()) return count_ids(bags, to);
  dispatch(active_isa(), [&](auto isa) {
    if (bags.pooling.starts) return pool_rows<isa>(bags.pooling, bags.rows, width(), to);
    place_rows<isa>(bags.pooling.rows, bags.rows, width(), add, to);
  });
}

void Lookup::count_ids(const Bags& bags, Destination to) const {
  const Pooling& given = bags.pooling;
  for (int64_t row = 0; row < bags.rows; ++row, to.data += to.stride) {
    std::fill_n(to.data, width(), given.starts[row] == given.starts[row + 1] ? empty_value_ : 0);
    for (int64_t i = given.starts[row]; i < given.starts[row + 1]; ++i) {
      const int64_t id = bags.ids[i];
      if (id < 0 && table_.refuses_negative()) check_range("id", id, width());
      if (outside(id, width())) continue;
      const float weight = given.weights ? given.weights[i] : 1;
      to.data[id] =
          combiner_ == Combiner::max ? std::max(to.data[id], weight) : to.data[id] + weight;
    }
  }
}

void write_matrix(const float* matrix, int64_t rows, int64_t width, bool add, Destination to) {
  if (to.stride == width) width *= std::exchange(rows, 1);
  dispatch(active_isa(), [&](auto isa) { place_matrix<isa>(matrix, rows, width, add, to); });
}

}  // namespace opweld::columns
