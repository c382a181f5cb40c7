#include "common/op.h"

#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "tensorflow/c/kernels_experimental.h"

namespace opweld {

void append(std::string& message, std::string_view text) { message += text; }

void append(std::string& message, int64_t number) {
  char digits[24];
  std::snprintf(digits, sizeof digits, "%" PRId64, number);
  message += digits;
}

void append(std::string& message, const Shape& shape) {
  message += '[';
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (axis) message += ',';
    append(message, shape[axis]);
  }
  message += ']';
}

void Status::check() const {
  if (TF_GetCode(handle_) != TF_OK) throw Error{TF_GetCode(handle_), TF_Message(handle_)};
}

int64_t Tensor::dim(int axis) const {
  const int axes = rank();
  if (axis < -axes || axis >= axes) fail("a tensor of shape ", shape(), " has no axis ", axis);
  return TF_Dim(handle_, axis < 0 ? axis + axes : axis);
}

Shape Tensor::shape() const {
  Shape dims(rank());
  for (size_t axis = 0; axis < dims.size(); ++axis) dims[axis] = TF_Dim(handle_, axis);
  return dims;
}

void* Tensor::checked_data(TF_DataType expected) const {
  if (type() != expected) fail("expected a tensor of dtype ", expected, ", but got ", type());
  return bytes();
}

template <class T, class Getter>
T Attrs::scalar(const char* name, Getter get) const {
  T value{};
  get(handle_, name, &value, status_);
  status_.check();
  return value;
}

template <class T, class Getter>
std::vector<T> Attrs::list(const char* name, Getter get) const {
  std::vector<T> values(sizes(name).first);
  if (!values.empty()) get(handle_, name, values.data(), values.size(), status_);
  status_.check();
  return values;
}

std::pair<int32_t, int32_t> Attrs::sizes(const char* name) const {
  int32_t length = 0, bytes = 0;
  TF_OpKernelConstruction_GetAttrSize(handle_, name, &length, &bytes, status_);
  status_.check();
  return {length < 0 ? 0 : length, bytes < 0 ? 0 : bytes};
}

int64_t Attrs::integer(const char* name) const {
  return scalar<int64_t>(name, TF_OpKernelConstruction_GetAttrInt64);
}

float Attrs::real(const char* name) const {
  return scalar<float>(name, TF_OpKernelConstruction_GetAttrFloat);
}

bool Attrs::flag(const char* name) const {
  return scalar<TF_Bool>(name, TF_OpKernelConstruction_GetAttrBool);
}

TF_DataType Attrs::type(const char* name) const {
  return scalar<TF_DataType>(name, TF_OpKernelConstruction_GetAttrType);
}

Tensor Attrs::tensor(const char* name) const {
  return Tensor(scalar<TF_Tensor*>(name, TF_OpKernelConstruction_GetAttrTensor));
}

std::string Attrs::text(const char* name) const {
  std::string value(sizes(name).second, '\0');
  if (value.empty()) return value;
  TF_OpKernelConstruction_GetAttrString(handle_, name, value.data(), value.size(), status_);
  status_.check();
  return value;
}

std::vector<int64_t> Attrs::integers(const char* name) const {
  return list<int64_t>(name, TF_OpKernelConstruction_GetAttrInt64List);
}

std::vector<float> Attrs::reals(const char* name) const {
  return list<float>(name, TF_OpKernelConstruction_GetAttrFloatList);
}

std::vector<TF_DataType> Attrs::types(const char* name) const {
  return list<TF_DataType>(name, TF_OpKernelConstruction_GetAttrTypeList);
}

std::vector<Tensor> Attrs::tensors(const char* name) const {
  std::vector<Tensor> values;
  for (TF_Tensor* handle : list<TF_Tensor*>(name, TF_OpKernelConstruction_GetAttrTensorList)) {
    values.emplace_back(handle);
  }
  return values;
}

std::vector<std::string> Attrs::texts(const char* name) const {
  const auto [count, bytes] = sizes(name);
  if (count == 0) return {};
  std::vector<char*> starts(count);
  std::vector<size_t> lengths(count);
  std::string storage(bytes, '\0');
  TF_OpKernelConstruction_GetAttrStringList(handle_, name, starts.data(), lengths.data(), count,
                                            storage.data(), storage.size(), status_);
  status_.check();
  std::vector<std::string> values;
  for (int i = 0; i < count; ++i) values.emplace_back(starts[i], lengths[i]);
  return values;
}

Tensor Context::input(int index) const {
  TF_Tensor* tensor = nullptr;
  TF_GetInput(handle_, index, &tensor, status_);
  status_.check();
  return Tensor(tensor);
}

namespace {

// TensorFlow calls this at most once for a variable, if its buffer is shared when first read.
void copy_variable(TF_OpKernelContext*, TF_Tensor* from, TF_Tensor* to) {
  const Tensor source(from), target(to);
  if (source.type() == TF_STRING) {
    for (int64_t i = 0; i < source.size(); ++i) {
      assign(target.data<TF_TString>()[i], view(source.data<TF_TString>()[i]));
    }
  } else if (source.size()) {
    std::memcpy(target.bytes(), source.bytes(), TF_TensorByteSize(from));
  }
}

}  // namespace

Tensor Context::weight(int index) const {
  Tensor given = input(index);
  if (given.type() != TF_RESOURCE) return given;
  // A dense read would copy the whole variable on each call, once anything has gathered from it.
  TF_Tensor* value = nullptr;
  TF_GetInputTensorFromVariable(handle_, index, /*lock_held=*/false, /*isVariantType=*/false,
                                /*sparse=*/true, copy_variable, &value, status_);
  status_.check();
  if (!value) throw Error{TF_FAILED_PRECONDITION, "a variable is not initialized"};
  return Tensor(value);
}

Tensor Context::allocate(int index, TF_DataType type, const Shape& shape) {
  // TensorFlow aborts the process on a shape that is negative or overflows.
  int64_t bytes = type == TF_STRING ? sizeof(TF_TString) : TF_DataTypeSize(type);
  for (int64_t dim : shape) {
    if (dim < 0 || __builtin_mul_overflow(bytes, dim, &bytes)) fail("invalid shape ", shape);
  }
  require(shape.size() < 255, "an output has too many dimensions");
  Tensor tensor(
      TF_AllocateOutput(handle_, index, type, shape.data(), shape.size(), bytes, status_));
  status_.check();
  return tensor;
}

void Context::set_output(int index, const Tensor& tensor) {
  TF_SetOutput(handle_, index, tensor.handle(), status_);
  status_.check();
}

void shape_of_first_input(TF_ShapeInferenceContext* context, TF_Status* status) {
  TF_ShapeHandle* shape = TF_NewShapeHandle();
  TF_ShapeInferenceContextGetInput(context, 0, shape, status);
  if (TF_GetCode(status) == TF_OK) TF_ShapeInferenceContextSetOutput(context, 0, shape, status);
  TF_DeleteShapeHandle(shape);
}

}  // namespace opweld
