#pragma once

#include <cstdint>
#include <cstdlib>
#include <new>
#include <utility>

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
    memory_ = std::malloc(count * sizeof(float) + kLine);
    if (!memory_) throw std::bad_alloc();
  }
  Buffer(Buffer&& other) noexcept : memory_(std::exchange(other.memory_, nullptr)) {}
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(memory_, other.memory_);
    return *this;
  }
  ~Buffer() { std::free(memory_); }

  float* data() const {
    return reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(memory_), kLine));
  }

 private:
  static constexpr int64_t kLine = 64;
  // Not a `unique_ptr`: each vector path of each kernel would have to read <memory>.
  void* memory_ = nullptr;
};

}  // namespace opweld
