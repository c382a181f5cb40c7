#pragma once

#include "tensorflow/op.h"

namespace opweld::kunpeng {

// An embedding table, given by value or by handle. Every row that it hands out is checked.
class Table {
 public:
  Table(Context& context, int index) : tensor_(context.weight(index)) {
    if (tensor_.rank() != 2) fail("the table must be a matrix, but has shape ", tensor_.shape());
    data_ = tensor_.data<float>();
    rows_ = tensor_.dim(0);
    width_ = tensor_.dim(1);
  }

  int64_t width() const { return width_; }

  const float* row(int64_t id) const {
    if (id < 0 || id >= rows_) fail("id ", id, " is not in [0, ", rows_, ")");
    return data_ + id * width_;
  }

 private:
  Tensor tensor_;
  const float* data_;
  int64_t rows_, width_;
};

// Whether the `combiner` attribute asks for the mean.
inline bool is_mean(const Attrs& attrs) {
  const int64_t combiner = attrs.integer("combiner");
  require(combiner == 0 || combiner == 1, "combiner must be 0 (sum) or 1 (mean), not ", combiner);
  return combiner == 1;
}

}  // namespace opweld::kunpeng
