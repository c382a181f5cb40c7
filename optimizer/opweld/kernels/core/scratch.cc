#include "core/scratch.h"

#include <cstdlib>
#include <new>

namespace opweld {

Scratch::~Scratch() {
  while (void* block = last_block_) {
    last_block_ = *static_cast<void**>(block);
    std::free(block);
  }
}

void Scratch::grow(uint64_t count, uint64_t bytes) {
  constexpr uint64_t kBlock = 48 << 10;
  const uint64_t size = bytes > kBlock ? bytes : kBlock;
  void** block = count < kMost ? static_cast<void**>(std::malloc(sizeof *block + size)) : nullptr;
  if (!block) throw std::bad_alloc();
  *block = last_block_;
  last_block_ = block;
  next_ = reinterpret_cast<char*>(block + 1);
  left_ = size;
}

}  // namespace opweld
