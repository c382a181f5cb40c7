// One column: picks its entries, finds their rows in the table, and combines them.
#pragma once

#include "core/columns/rows.h"
#include "core/columns/table.h"

namespace opweld::columns {

// A column's entries for one request. Rows and ids have been checked.
struct Bags {
  int64_t rows;
  // Without `starts`, its rows are the finished result.
  Pooling pooling;
  const int64_t* ids;
};

class Lookup {
 public:
  Lookup(const Field& column, const Steps& steps);

  int64_t width() const { return table_.width(); }
  Dims dims(Request& request) const;
  Bags gather(Request& request) const;
  // Writes `bags.rows` rows of `width()` floats, or adds them.
  void write(Request& request, const Bags& bags, bool add, Destination to) const;

 private:
  const float* const* find(Request& request, const int64_t* ids, int64_t count,
                           const int64_t* keep = nullptr, const float* dropped = nullptr) const;
  void count_ids(const Bags& bags, Destination to) const;

  Entries entries_;
  Table table_;
  Combiner combiner_;
  Order order_;
  int64_t default_id_;
  float empty_value_;
  bool trimmed_, safe_division_;
  Shape tail_;
};

// The same for the rows of a matrix.
void write_matrix(const float* matrix, int64_t rows, int64_t width, bool add, Destination to);

}  // namespace opweld::columns
