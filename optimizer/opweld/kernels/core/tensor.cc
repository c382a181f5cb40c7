#include "core/tensor.h"

namespace opweld {

const char* name_of(Type type) {
  static constexpr const char* kNames[] = {"float32", "float64", "int32",  "int64",       "bool",
                                           "float16", "int8",    "string", "another type"};
  return kNames[static_cast<int>(type)];
}

int64_t size_of(Type type) {
  static constexpr int64_t kSizes[] = {4, 8, 4, 8, 1, 2, 1, sizeof(std::string_view), 0};
  return kSizes[static_cast<int>(type)];
}

void Tensor::refuse_axis(int axis) const {
  fail("a tensor of shape ", shape(), " has no axis ", axis);
}

void Tensor::refuse_type(Type wanted) const {
  fail("expected a tensor of ", name_of(wanted), ", but got one of ", name_of(type_));
}

}  // namespace opweld
