#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace opweld {

inline constexpr int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
inline constexpr int64_t round_up(int64_t count, int64_t unit) {
  return ceil_div(count, unit) * unit;
}

// Uninitialized floats that start on a cache line.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t count) {
    if (count < 0 || count > (int64_t{1} << 48)) throw std::bad_alloc();
    // malloc has a per-thread cache, which aligned_alloc goes around.
    memory_.reset(std::malloc(count * sizeof(float) + kLine));
    if (!memory_) throw std::bad_alloc();
  }

  float* data() const {
    return reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(memory_.get()), kLine));
  }

 private:
  static constexpr int64_t kLine = 64;
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  std::unique_ptr<void, Free> memory_;
};

}  // namespace opweld
