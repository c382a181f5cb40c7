#include "core/kernel.h"

namespace opweld {

Tensor Call::input(int64_t index) {
  if (index < 0 || index >= input_count_) fail("the op has no input ", index);
  return read_input(index);
}

void Call::check_output(int64_t index, Type type, const Shape& shape) const {
  if (index < 0 || index >= output_count_) fail("the op has no output ", index);
  // TensorFlow aborts the process on a shape that is negative, too long or overflows.
  int64_t bytes = 2 * size_of(type);
  for (int64_t dim : shape) {
    if (dim < 0 || __builtin_mul_overflow(bytes, dim + !dim, &bytes)) fail("invalid shape ", shape);
  }
  require(shape.size() < 254, "an output has too many dimensions");
}

Tensor Call::allocate(int64_t index, Type type, const Shape& shape) {
  if (type == Type::text || type == Type::other) fail("cannot allocate ", name_of(type));
  check_output(index, type, shape);
  int64_t* dims = scratch.take<int64_t>(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) dims[axis] = shape[axis];
  return Tensor(type, allocate_numbers(index, type, shape), dims, shape.size());
}

void Call::write_texts(int64_t index, const Shape& shape, const std::string_view* texts) {
  check_output(index, Type::text, shape);
  copy_texts(index, shape, texts);
}

Threads Call::threads_for(double work) {
  constexpr double kWorkPerThread = 2e6;
  if (!(work >= kWorkPerThread)) return 1;
  return lend_threads(work < 1e12 ? 1 + work / kWorkPerThread : 1 << 20);
}

Kernel* KernelType::load(std::string_view encoded) const {
  const Document document(encoded, op);
  Kernel* kernel = build(document.plan());
  try {
    document.require_all_read();
  } catch (...) {
    delete kernel;
    throw;
  }
  return kernel;
}

}  // namespace opweld
