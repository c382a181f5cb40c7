// Decides which of a feature's entries are kept, and sorts them into rows.
#include "core/columns/steps.h"

namespace opweld::columns {
namespace {

// Sorts the `places` of kept entries by their rows, and keeps the order within each row.
Runs sorted(Request& request, const Layout& layout, int64_t* places, int64_t count, Order order,
            bool trimmed) {
  const int64_t limit = trimmed ? INT32_MAX : layout.rows;
  int64_t kept = 0, last = -1;
  bool in_order = true;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = layout.row_of[places[i]];
    if (order == Order::cut && (row < last || outside(row, limit))) break;
    if (row < 0 && order == Order::negative_dropped) continue;
    if (outside(row, limit) && order == Order::outside_dropped) continue;
    check_range("row", row, limit);
    in_order &= row >= last;
    last = std::max(last, row);
    places[kept++] = places[i];
  }
  require(in_order || order != Order::increasing, "segment ids are not increasing");
  const int64_t rows = trimmed ? last + 1 : layout.rows;
  int64_t* starts = request.scratch.filled<int64_t>(std::min(rows, INT64_MAX - 2) + 2, 0);
  // Counted one place late, `starts` serves as the cursors of the sort, which leaves it right.
  int64_t* counts = starts + (in_order ? 1 : 2);
  for (int64_t i = 0; i < kept; ++i) ++counts[layout.row_of[places[i]]];
  for (int64_t row = 1; row < rows; ++row) counts[row] += counts[row - 1];
  Runs runs{trimmed ? request.vector_of(rows) : layout.batch, rows, starts, places};
  if (in_order) return runs;
  int64_t* moved = request.scratch.take<int64_t>(kept);
  for (int64_t i = 0; i < kept; ++i) moved[starts[layout.row_of[places[i]] + 1]++] = places[i];
  runs.places = moved;
  return runs;
}

}  // namespace

Entries::Entries(const Field& field, const Steps& steps)
    : layout(steps.slot(field["layout"], Kind::layout)),
      ids(steps.tensor(field["ids"])),
      weights(steps.optional(field["weights"], Kind::reals)),
      positive_weights(field["positive_weights"].flag()),
      pruned(field["pruned"].flag()),
      rejects_empty_batch(field["rejects_empty_batch"].flag()),
      masked(field["masked"].flag()) {
  for (const Field& condition : field["conditions"].items()) {
    conditions.push_back(steps.slot(condition, Kind::numbers));
  }
  for (const Field& check : field["checks"].items()) steps.slot(check);
  field.require(weights >= 0 || !positive_weights, "tests weights that it does not have");
}

const int64_t* Entries::flags(Request& request) const {
  const int64_t* keep = nullptr;
  for (int condition : conditions) {
    const Tensor& given = request[condition];
    require(given.size() == request[ids].size(), "a feature's values differ in number");
    const int64_t* next = given.data<int64_t>();
    const auto both = [&](int64_t i) { return keep[i] && next[i]; };
    keep = keep ? request.generate(given, both).tensor.data<int64_t>() : next;
  }
  return keep;
}

// How many entries have an index, an id and a weight. Pruning gathers only what it keeps, so
// TensorFlow overlooks parts that differ in length unless a kept entry is affected.
int64_t Entries::usable(const Request& request, const int64_t* keep) const {
  const int64_t listed = request.layout(layout).count, values = request[ids].size();
  const int64_t factors = weights < 0 ? values : request[weights].size();
  const bool spread = pruned ? factors == 1 || values == 1 : factors == 1 && spreads_weight;
  require(factors == values || spread, "a feature has more or fewer weights than values");
  require(pruned || values == listed, "a feature has more or fewer values than indices");
  if (!pruned) return values;
  const int64_t count = std::min({values, factors, listed});
  for (int64_t i = count; i < (values == 1 ? factors : values); ++i) {
    require(keep && !keep[values == 1 ? 0 : i], "a feature has a value without an index or weight");
  }
  return count;
}

Runs Entries::runs(Request& request, Order order, bool trimmed) const {
  const Layout& given = request.layout(layout);
  const int64_t* keep = flags(request);
  const int64_t count = usable(request, keep);
  if (positive_weights) {
    const float* factors = request[weights].data<float>();
    const int64_t step = request[weights].size() > 1;
    int64_t* both = request.scratch.take<int64_t>(count);
    for (int64_t i = 0; i < count; ++i) both[i] = (!keep || keep[i]) & (factors[i * step] > 0);
    keep = both;
  }
  // Missing values come at random, so nothing branches on them.
  const auto list = [keep](int64_t from, int64_t to, int64_t* places, int64_t kept) {
    for (int64_t i = from; i < to; ++i) places[kept] = i, kept += !keep || keep[i];
    return kept;
  };
  if (given.row_of) {
    int64_t* places = request.scratch.take<int64_t>(count);
    return sorted(request, given, places, list(0, count, places, 0), order, trimmed);
  }

  int64_t* starts = request.scratch.take<int64_t>(std::min(given.rows, INT64_MAX - 1) + 1);
  Runs runs{given.batch, given.rows, starts};
  const auto end = [&](int64_t row) { return std::min(given.end(row), count); };
  bool in_place = !keep;
  starts[0] = 0;
  for (int64_t row = 0; row < runs.rows; ++row) {
    in_place &= given.start(row) == starts[row];
    starts[row + 1] = starts[row] + std::max<int64_t>(0, end(row) - given.start(row));
  }
  if (!in_place) {
    int64_t* places = request.scratch.take<int64_t>(runs.count());
    for (int64_t row = 0; row < runs.rows; ++row) {
      starts[row + 1] = list(given.start(row), end(row), places, starts[row]);
    }
    runs.places = places;
  }
  while (trimmed && runs.rows && !runs.length(runs.rows - 1)) --runs.rows;
  if (trimmed) runs.batch = request.vector_of(runs.rows);
  return runs;
}

}  // namespace opweld::columns
