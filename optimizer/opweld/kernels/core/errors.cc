#include "core/errors.h"

#include <cinttypes>
#include <cstdio>

namespace opweld {

void append(std::string& message, std::string_view text) {
  for (const unsigned char byte : text) {
    char spelled[5];
    std::snprintf(spelled, sizeof spelled, byte >= ' ' && byte <= '~' ? "%c" : "\\x%02x", byte);
    message += spelled;
  }
}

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

void detail::fail(std::string message, std::initializer_list<Part> parts) {
  for (const Part& part : parts) {
    if (part.shape) append(message, *part.shape);
    if (part.is_number) append(message, part.number);
    append(message, part.text);
  }
  throw std::invalid_argument(message);
}

}  // namespace opweld
