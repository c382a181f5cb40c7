#include "core/matmul.h"

#include <algorithm>
#include <cstring>

namespace opweld {

PackedMatrix::PackedMatrix(int64_t depth, int64_t columns) : depth_(depth), columns_(columns) {
  const int64_t count = ceil_div(columns, kPanel) * panel_stride();
  values_ = Buffer(count);
  std::fill_n(values_.data(), count, 0.0f);
}

void PackedMatrix::pack(ConstRows values) {
  const int64_t whole = columns_ / kPanel * kPanel;
  for (int64_t row = 0; row < depth_; ++row) {
    for (int64_t column = 0; column < whole; column += kPanel) {
      std::memcpy(at(row, column), values[row] + column, kPanel * sizeof(float));
    }
    if (whole < columns_) std::copy(values[row] + whole, values[row] + columns_, at(row, whole));
  }
}

void PackedMatrix::pack_transposed(ConstRows values) {
  for (int64_t column = 0; column < columns_; ++column) {
    float* target = at(0, column);
    for (int64_t row = 0; row < depth_; ++row) target[row * kPanel] = values[column][row];
  }
}

}  // namespace opweld
