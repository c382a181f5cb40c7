// A bad plan or request is a `std::invalid_argument`, which each binding turns into its own error.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace opweld {

using Shape = std::vector<int64_t>;

// Bytes outside printable ASCII are escaped, since they may come from a model or a request.
void append(std::string& message, std::string_view text);
void append(std::string& message, int64_t number);
void append(std::string& message, const Shape& shape);

namespace detail {

// One part of a message. Failing through these keeps the code at each call small.
struct Part {
  Part(const char* text) : text(text) {}
  Part(std::string_view text) : text(text) {}
  Part(const std::string& text) : text(text) {}
  Part(const Shape& shape) : shape(&shape) {}
  template <class T, class = decltype(T() % 2)>
  Part(T number) : is_number(true), number(number) {}

  std::string_view text;
  const Shape* shape = nullptr;
  bool is_number = false;
  int64_t number = 0;
};

[[noreturn, gnu::cold]] void fail(std::string message, std::initializer_list<Part> parts);

}  // namespace detail

// The message's parts are text, integers and shapes.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  detail::fail({}, {parts...});
}

// The parts are evaluated either way: in a hot loop, write `if (...) fail(...)`.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

// The product of two sizes. Fails if either is negative, or if it overflows.
inline int64_t times(int64_t a, int64_t b) {
  int64_t product;
  if (a < 0 || b < 0 || __builtin_mul_overflow(a, b, &product)) fail("a size is invalid");
  return product;
}

inline int64_t product_of(const int64_t* dims, int64_t count) {
  int64_t product = 1;
  for (int64_t axis = 0; axis < count; ++axis) product = times(product, dims[axis]);
  return product;
}

inline int64_t product_of(const Shape& shape) { return product_of(shape.data(), shape.size()); }

}  // namespace opweld
