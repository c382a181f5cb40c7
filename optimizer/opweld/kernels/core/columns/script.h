// A plan is stored as three lists, which are read from the front as its steps need them.
// `passes/columns/script.py` writes them. They come from a model file, so nothing is trusted.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "core/columns/request.h"

namespace opweld::columns {

class Script {
 public:
  Script(std::vector<int64_t> integers, std::vector<float> reals, std::vector<std::string> words)
      : integers_(std::move(integers)), reals_(std::move(reals)), words_(std::move(words)) {}

  int64_t integer() { return next(integers_, integers_read_); }
  float real() { return next(reals_, reals_read_); }
  std::string word() { return next(words_, words_read_); }
  bool flag() { return integer() != 0; }

  int64_t at_least(int64_t lowest) {
    const int64_t value = integer();
    check(value >= lowest, "the plan has a size that is too small");
    return value;
  }

  // A length, and then that many items.
  template <class Read>
  auto list(Read read) {
    std::vector<decltype(read())> items;
    for (int64_t left = at_least(0); left > 0; --left) items.push_back(read());
    return items;
  }
  std::vector<int64_t> integers() {
    return list([&] { return integer(); });
  }
  std::vector<float> reals() {
    return list([&] { return real(); });
  }

 private:
  template <class T>
  static T next(const std::vector<T>& items, size_t& read) {
    check(read < items.size(), "the plan ends too early");
    return items[read++];
  }

  std::vector<int64_t> integers_;
  std::vector<float> reals_;
  std::vector<std::string> words_;
  size_t integers_read_ = 0, reals_read_ = 0, words_read_ = 0;
};

using Step = std::function<Slot(Request&)>;

}  // namespace opweld::columns
