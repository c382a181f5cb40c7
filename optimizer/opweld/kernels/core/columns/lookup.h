// One column: picks its entries, finds their rows in the table, and combines them.
// `passes/columns/column.py` says what each field means.
#pragma once

#include "core/columns/rows.h"
#include "core/columns/table.h"

namespace opweld::columns {

// A column's entries for one request. Rows and ids have been checked.
struct Bags {
  const int64_t* batch_dims;
  int batch_rank;
  int64_t rows;
  int64_t count = 0;
  const float** vectors = nullptr;
  // All null if `vectors` is the finished result, one for each row.
  int64_t* row_of = nullptr;
  int64_t* ids = nullptr;
  float* weights = nullptr;
};

class Lookup {
 public:
  explicit Lookup(Script& script);

  int64_t width() const { return table_.width(); }
  Bags gather(Request& request) const;
  // Writes `bags.rows` rows of `width()` floats.
  void write(Isa isa, Request& request, const Bags& bags, Destination to) const;

 private:
  enum class Combiner { sum, mean, sqrtn };
  enum class Order { any, increasing, negative_dropped, outside_dropped };

  void check_ids(Request& request, const int64_t* ids, int64_t count) const;
  Bags gather_single(Request& request, const Layout& layout) const;
  Bags pick_entries(Request& request, const Layout& layout) const;
  int64_t usable_entries(const Request& request, const Layout& layout) const;
  void fill_empty_rows(Request& request, Bags& bags) const;
  void clip(Request& request, Bags& bags) const;
  void normalize(Request& request, const Bags& bags, Destination to) const;

  // In the order of the script. Slots and inputs are negative where there is none.
  int64_t layout_, ids_, keep_, weights_, default_id_;
  bool pruned_, masked_, positive_weights_, trimmed_, rejects_empty_batch_, safe_division_;
  Combiner combiner_;
  Order order_;
  float empty_value_, max_norm_;
  Table table_;
};

}  // namespace opweld::columns
