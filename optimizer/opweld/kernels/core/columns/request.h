// One request to the columns op: its inputs, its scratch memory, and what its steps have computed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "core/buffer.h"
#include "core/scratch.h"
#include "core/tensor.h"

namespace opweld::columns {

[[noreturn, gnu::cold, gnu::noinline]] inline void reject(const char* problem) {
  throw std::invalid_argument(problem);
}

[[noreturn, gnu::cold, gnu::noinline]] inline void reject_range(const char* what, int64_t value,
                                                                int64_t limit) {
  throw std::invalid_argument(std::string(what) + " " + std::to_string(value) + " is not in [0, " +
                              std::to_string(limit) + ")");
}

inline void check(bool condition, const char* problem) {
  if (!condition) reject(problem);
}

inline bool outside(int64_t value, int64_t limit) {
  return static_cast<uint64_t>(value) >= static_cast<uint64_t>(limit);
}

// Text is an array of `std::string_view`.
struct Input {
  Type type;
  const void* data;
  const int64_t* dims;
  int rank;
  int64_t size;

  template <class T>
  const T* as(Type wanted) const {
    check(type == wanted, "an input has the wrong dtype");
    return static_cast<const T*>(data);
  }
  const float* reals() const { return as<float>(Type::float32); }
};

// A number or a word for each entry of a feature.
struct Values {
  enum Kind { none, numbers, literal, words } kind = none;
  const void* data = nullptr;
  int64_t count = 0;

  const int64_t* number_data() const {
    check(kind == numbers, "the plan expects numbers");
    return static_cast<const int64_t*>(data);
  }
  const std::string_view* word_data() const {
    check(kind == words, "the plan expects words");
    return static_cast<const std::string_view*>(data);
  }
};

// Which row each entry of a feature belongs to. Nothing says that `row_of` is within `rows`.
struct Layout {
  static constexpr int64_t kUnknown = -1;

  const int64_t* batch_dims = nullptr;  // Their product is `rows`.
  int batch_rank = 0;                   // Zero in a slot that holds no layout.
  int64_t rows = 0;
  int64_t count = 0;
  const int64_t* row_of = nullptr;  // Null if each row has `per_row` entries in turn.
  int64_t per_row = 0;

  int64_t row(int64_t entry) const { return row_of ? row_of[entry] : entry / per_row; }
};

// What one step of the plan gives.
struct Slot {
  Values values;
  Layout layout;
};

struct Request {
  std::vector<Input> inputs;
  std::vector<Slot> slots;
  Scratch scratch;

  const Input& input(int64_t index) const {
    check(!outside(index, inputs.size()), "the plan names an input that is not there");
    return inputs[index];
  }
  const Values& values(int64_t index) const { return slot(index).values; }
  const Layout& layout(int64_t index) const {
    check(slot(index).layout.batch_rank > 0, "the plan expects a layout");
    return slot(index).layout;
  }

  // An input of any integer type, or of booleans.
  const int64_t* integers(int64_t index) {
    const Input& given = input(index);
    if (given.type == Type::int64) return given.as<int64_t>(Type::int64);
    int64_t* wide = scratch.take<int64_t>(given.size);
    if (given.type == Type::boolean) {
      std::copy_n(given.as<bool>(Type::boolean), given.size, wide);
    } else {
      std::copy_n(given.as<int32_t>(Type::int32), given.size, wide);
    }
    return wide;
  }

  // An input of floats, or of integers that are cast to floats.
  const float* reals(int64_t index) {
    if (input(index).type == Type::float32) return input(index).reals();
    float* cast = scratch.take<float>(input(index).size);
    std::copy_n(integers(index), input(index).size, cast);
    return cast;
  }

  // Flags for `count` entries. A negative index stands for none, and gives null.
  const int64_t* flags(int64_t index, int64_t count) const {
    if (index < 0) return nullptr;
    check(values(index).count == count, "a feature's values differ in number");
    return values(index).number_data();
  }

 private:
  const Slot& slot(int64_t index) const {
    check(!outside(index, slots.size()), "the plan uses a step before it has run");
    return slots[index];
  }
};

}  // namespace opweld::columns
