// TensorFlow's C kernel API, wrapped so that an op is a small class:
//
//   class Scale {
//    public:
//     explicit Scale(const Attrs& attrs) : factor_(attrs.real("factor")) {}
//     void compute(Context& context) const {
//       Tensor x = context.input(0);
//       require(x.rank() == 2, "x must be a matrix, but has shape ", x.shape());
//       Tensor y = context.allocate<float>(0, x.shape());
//       scale(x.data<float>(), factor_, x.size(), y.data<float>());
//     }
//    private:
//     float factor_;
//   };
//   const Registration<Scale> scale_op({"OpweldScale", {"x: float"}, {"y: float"},
//                                       {"factor: float"}, shape_of_first_input});
//
// Requests call `compute` concurrently, so it is const. An exception fails the request.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"
#include "tensorflow/core/platform/ctstring.h"

namespace opweld {

using Shape = std::vector<int64_t>;

struct Error {
  TF_Code code;
  std::string message;
};

void append(std::string& message, std::string_view text);
void append(std::string& message, int64_t number);
void append(std::string& message, const Shape& shape);

// Fails with InvalidArgument. The message's parts are text, integers and shapes.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::string message;
  (append(message, parts), ...);
  throw Error{TF_INVALID_ARGUMENT, std::move(message)};
}

// The parts are evaluated either way: in a hot loop, write `if (...) fail(...)`.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

template <class T>
constexpr TF_DataType kTypeOf = TF_DataType(0);
template <>
inline constexpr TF_DataType kTypeOf<float> = TF_FLOAT;
template <>
inline constexpr TF_DataType kTypeOf<double> = TF_DOUBLE;
template <>
inline constexpr TF_DataType kTypeOf<int32_t> = TF_INT32;
template <>
inline constexpr TF_DataType kTypeOf<int64_t> = TF_INT64;
template <>
inline constexpr TF_DataType kTypeOf<bool> = TF_BOOL;
template <>
inline constexpr TF_DataType kTypeOf<TF_TString> = TF_STRING;

inline std::string_view view(const TF_TString& text) {
  return {TF_TString_GetDataPointer(&text), TF_TString_GetSize(&text)};
}

inline void assign(TF_TString& target, std::string_view text) {
  TF_TString_Copy(&target, text.data(), text.size());
}

// A reference to a tensor, which keeps its buffer alive.
class Tensor {
 public:
  explicit Tensor(TF_Tensor* handle = nullptr) : handle_(handle) {}
  Tensor(Tensor&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Tensor& operator=(Tensor&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Tensor() {
    if (handle_) TF_DeleteTensor(handle_);
  }

  TF_DataType type() const { return TF_TensorType(handle_); }
  int rank() const { return TF_NumDims(handle_); }
  int64_t size() const { return TF_TensorElementCount(handle_); }
  // A negative axis counts from the end. Fails if there is no such axis.
  int64_t dim(int axis) const;
  Shape shape() const;

  // Fails unless the elements are `T`s.
  template <class T>
  T* data() const {
    return static_cast<T*>(checked_data(kTypeOf<T>));
  }
  void* bytes() const { return TF_TensorData(handle_); }
  TF_Tensor* handle() const { return handle_; }

 private:
  void* checked_data(TF_DataType expected) const;

  TF_Tensor* handle_;
};

class Status {
 public:
  Status() : handle_(TF_NewStatus()) {}
  Status(const Status&) = delete;
  Status& operator=(const Status&) = delete;
  ~Status() { TF_DeleteStatus(handle_); }

  operator TF_Status*() const { return handle_; }
  // Throws the error, if there is one.
  void check() const;

 private:
  TF_Status* handle_;
};

// A node's attributes, while its kernel is constructed.
class Attrs {
 public:
  explicit Attrs(TF_OpKernelConstruction* handle) : handle_(handle) {}

  int64_t integer(const char* name) const;
  float real(const char* name) const;
  bool flag(const char* name) const;
  TF_DataType type(const char* name) const;
  std::string text(const char* name) const;
  Tensor tensor(const char* name) const;
  std::vector<int64_t> integers(const char* name) const;
  std::vector<float> reals(const char* name) const;
  std::vector<TF_DataType> types(const char* name) const;
  std::vector<std::string> texts(const char* name) const;
  std::vector<Tensor> tensors(const char* name) const;

 private:
  template <class T, class Getter>
  T scalar(const char* name, Getter get) const;
  template <class T, class Getter>
  std::vector<T> list(const char* name, Getter get) const;
  // The length of a list, and the bytes in a string or in a list of them.
  std::pair<int32_t, int32_t> sizes(const char* name) const;

  TF_OpKernelConstruction* handle_;
  Status status_;
};

// One request's call of a kernel. Inputs and outputs are numbered with their lists flattened.
class Context {
 public:
  explicit Context(TF_OpKernelContext* handle) : handle_(handle) {}

  int input_count() const { return TF_NumInputs(handle_); }
  int output_count() const { return TF_NumOutputs(handle_); }
  Tensor input(int index) const;
  // An input that is either a tensor or the handle of a read-only variable. Neither is copied.
  Tensor weight(int index) const;

  // Numbers are left uninitialized, and strings empty.
  Tensor allocate(int index, TF_DataType type, const Shape& shape);
  template <class T>
  Tensor allocate(int index, const Shape& shape) {
    return allocate(index, kTypeOf<T>, shape);
  }
  void set_output(int index, const Tensor& tensor);

  TF_OpKernelContext* handle() const { return handle_; }

 private:
  TF_OpKernelContext* handle_;
  Status status_;
};

// The C API hides integer attributes from shape functions, so most ops leave their shapes unknown
// and the pass records them in the node's `_output_shapes`.
using ShapeFunction = void (*)(TF_ShapeInferenceContext*, TF_Status*);
void shape_of_first_input(TF_ShapeInferenceContext* context, TF_Status* status);

// Inputs, outputs and attributes are written as for REGISTER_OP.
struct OpDefinition {
  const char* name;
  std::initializer_list<const char*> inputs, outputs, attrs;
  ShapeFunction shapes = TF_ShapeInferenceContextSetUnknownShape;
  bool stateful = false;
};

namespace detail {
void register_once(const OpDefinition& op, void* (*create)(TF_OpKernelConstruction*),
                   void (*compute)(void*, TF_OpKernelContext*), void (*destroy)(void*));
// These report the exception that is being handled.
void report_failure(TF_OpKernelConstruction* construction);
void report_failure(TF_OpKernelContext* context);
}  // namespace detail

// Registers an op and its CPU kernel, unless another copy of the library already has.
// An op whose contract changes therefore needs a new name.
template <class Kernel>
struct Registration {
  explicit Registration(const OpDefinition& op) {
    detail::register_once(op, create, compute, destroy);
  }

 private:
  static void* create(TF_OpKernelConstruction* construction) {
    try {
      return new Kernel(Attrs(construction));
    } catch (...) {
      detail::report_failure(construction);
      return nullptr;
    }
  }
  static void compute(void* kernel, TF_OpKernelContext* handle) {
    try {
      Context context(handle);
      static_cast<const Kernel*>(kernel)->compute(context);
    } catch (...) {
      detail::report_failure(handle);
    }
  }
  static void destroy(void* kernel) { delete static_cast<Kernel*>(kernel); }
};

}  // namespace opweld
