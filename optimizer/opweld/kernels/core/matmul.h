// The matrix product behind dense layers, attention and recurrent cells.
//
//   PackedMatrix weights({values, columns}, depth, columns);               // once
//   multiply<kIsa>({x, depth}, rows, weights, {bias, 0}, {y, columns});    // y = x weights + bias
#pragma once

#include <cstdint>

#include "core/buffer.h"
#include "core/isa.h"

namespace opweld {

// Row i starts at `data + i * stride`. A stride of 0 repeats one row.
template <class T>
struct RowsOf {
  T* data = nullptr;
  int64_t stride = 0;

  T* operator[](int64_t row) const { return data + row * stride; }
  operator RowsOf<const T>() const { return {data, stride}; }
};
using Rows = RowsOf<float>;
using ConstRows = RowsOf<const float>;

// The right-hand side of a product, as panels of 16 columns: each row of a panel is one cache
// line, and the last panel is padded with zeros. The layout is the same for every path.
class PackedMatrix {
 public:
  static constexpr int kPanel = 16;

  PackedMatrix() = default;
  // Zeros, to be filled by `pack` or `pack_transposed`.
  PackedMatrix(int64_t depth, int64_t columns);
  PackedMatrix(ConstRows values, int64_t depth, int64_t columns) : PackedMatrix(depth, columns) {
    pack(values);
  }

  // From `depth` rows of `columns` values.
  void pack(ConstRows values);
  // From `columns` rows of `depth` values.
  void pack_transposed(ConstRows values);

  int64_t depth() const { return depth_; }
  int64_t columns() const { return columns_; }
  // An odd number of lines, so that neighbouring panels fall into different cache sets.
  int64_t panel_stride() const { return (depth_ | 1) * kPanel; }
  // Where the entry is. The rest of its panel's row follows it.
  float* at(int64_t row, int64_t column) const {
    return values_.data() + column / kPanel * panel_stride() + row * kPanel + column % kPanel;
  }

 private:
  int64_t depth_ = 0, columns_ = 0;
  Buffer values_;
};

// Applied while the sums are still in registers.
enum class Activation { none, relu, relu_without_nan };

// result = left * right + addend, for `rows` rows. `addend` may be `{}`, a bias with stride 0, or
// `result` itself. `left` must not overlap `result`. Nothing needs alignment or padding.
template <Isa>
void multiply(ConstRows left, int64_t rows, const PackedMatrix& right, ConstRows addend,
              Rows result, Activation activation = Activation::none);

}  // namespace opweld
