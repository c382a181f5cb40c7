// Whole tensors of floats, and NumPy's operations on them. Each fails where NumPy would.
#pragma once

#include <memory>

#include "core/buffer.h"
#include "core/dense/movement.h"
#include "core/dense/steps.h"

namespace opweld::dense {

struct Array {
  Shape shape;
  // Null for a tensor of which only the shape can be read.
  const float* values = nullptr;
  std::shared_ptr<Buffer> owner;

  // Of uninitialized values, which `mutable_data` gives.
  static Array empty(Shape shape);
  static Array of(const std::vector<int64_t>& integers);

  int rank() const { return shape.size(); }
  int64_t size() const { return product_of(shape); }
  const float* data() const;
  float* mutable_data() const { return owner->data(); }
  std::vector<int64_t> integers() const;
  Shape strides() const;
  // A negative axis counts from the end.
  int axis(int64_t axis, int added = 0) const;
  // The product of the sizes from axis `first` up to `end`.
  int64_t extent(int first, int end) const { return product_of(shape.data() + first, end - first); }

  Array reshaped(Shape sizes) const;
  // The elements that the strides reach from `start`. The caller keeps them within the array.
  Array viewed(Shape sizes, const Shape& steps, int64_t start = 0) const;
  Array broadcast(const Shape& sizes) const;
  Array transposed(const std::vector<int64_t>& order) const;
};

Array mapped(Function function, const std::vector<Array>& operands);
Array reduced(Reduction reduction, const Array& x, int axis);
Array joined(const std::vector<Array>& parts, int64_t axis);
Array taken(const Array& x, const Array& positions, int64_t axis);
// A dot in the equation stands for the axes that broadcast.
Array einsum(std::string_view equation, const Array& x, const Array& y);

}  // namespace opweld::dense
