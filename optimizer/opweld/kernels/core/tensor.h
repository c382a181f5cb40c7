#pragma once

#include "core/errors.h"

namespace opweld {

// `plans/encoding.py` numbers the types of its arrays in this order.
enum class Type { float32, float64, int32, int64, boolean, float16, int8, text, other };

const char* name_of(Type type);
// Of one element. Zero for `other`.
int64_t size_of(Type type);

template <class T>
constexpr Type kTypeOf = Type::other;
template <>
inline constexpr Type kTypeOf<float> = Type::float32;
template <>
inline constexpr Type kTypeOf<double> = Type::float64;
template <>
inline constexpr Type kTypeOf<int32_t> = Type::int32;
template <>
inline constexpr Type kTypeOf<int64_t> = Type::int64;
template <>
inline constexpr Type kTypeOf<bool> = Type::boolean;
template <>
inline constexpr Type kTypeOf<int8_t> = Type::int8;
template <>
inline constexpr Type kTypeOf<std::string_view> = Type::text;

// A view of a row-major tensor. It owns neither its elements nor its dimensions.
class Tensor {
 public:
  Tensor() = default;
  Tensor(Type type, const void* data, const int64_t* dims, int rank)
      : data_(const_cast<void*>(data)),
        dims_(dims),
        size_(product_of(dims, rank)),
        rank_(rank),
        type_(type) {}

  Type type() const { return type_; }
  int rank() const { return rank_; }
  int64_t size() const { return size_; }
  const int64_t* dims() const { return dims_; }
  Shape shape() const { return Shape(dims_, dims_ + rank_); }
  // A negative axis counts from the end. Fails if there is no such axis.
  int64_t dim(int axis) const {
    if (axis < -rank_ || axis >= rank_) refuse_axis(axis);
    return dims_[axis < 0 ? axis + rank_ : axis];
  }

  // Fails unless the elements are `T`s. Text is `std::string_view`. Only outputs may be written.
  template <class T>
  T* data() const {
    if (type_ != kTypeOf<T>) refuse_type(kTypeOf<T>);
    return static_cast<T*>(data_);
  }
  void* bytes() const { return data_; }

 private:
  [[noreturn]] void refuse_axis(int axis) const;
  [[noreturn]] void refuse_type(Type wanted) const;

  void* data_ = nullptr;
  const int64_t* dims_ = nullptr;
  int64_t size_ = 0;
  int rank_ = 0;
  Type type_ = Type::other;
};

}  // namespace opweld
