#pragma once

#include <cstdint>

namespace opweld {

// Uninitialized memory, aligned to 8 bytes, that lasts as long as this object. Not thread-safe.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  template <class T>
  T* take(int64_t count) {
    const uint64_t bytes = (uint64_t(count) * sizeof(T) + 7) & ~uint64_t{7};
    if (uint64_t(count) >= kMost || bytes >= left_) grow(count, bytes);
    void* taken = next_;
    next_ += bytes;
    left_ -= bytes;
    return static_cast<T*>(taken);
  }

  template <class T>
  T* filled(int64_t count, T value) {
    T* taken = take<T>(count);
    for (int64_t i = 0; i < count; ++i) taken[i] = value;
    return taken;
  }

 private:
  static constexpr uint64_t kMost = uint64_t{1} << 40;
  void grow(uint64_t count, uint64_t bytes);

  // Enough for the tensors of a small call, which then needs no `malloc`.
  alignas(8) char first_[2048];
  char* next_ = first_;
  uint64_t left_ = sizeof first_;
  // Each block begins with the address of the one before it.
  void* last_block_ = nullptr;
};

}  // namespace opweld
