#include "core/scratch.h"

#include <atomic>
#include <cstdlib>
#include <new>

namespace opweld {
namespace {

struct Block {
  Block* previous;
  uint64_t size;
};

// The C library hands large blocks back to the system, and the next call would fault on each of
// their pages. So a call leaves one block, as large as all that it needed, for a later one.
std::atomic<Block*> spares[16];
#if defined(__SANITIZE_ADDRESS__)
constexpr uint64_t kLargestSpare = 0;
#else
constexpr uint64_t kLargestSpare = 8 << 20;
#endif

Block* new_block(uint64_t size) {
  Block* block = static_cast<Block*>(std::malloc(sizeof(Block) + size));
  if (block) block->size = size;
  return block;
}

Block* take_spare() {
  for (auto& spare : spares) {
    if (Block* block = spare.load() ? spare.exchange(nullptr) : nullptr) return block;
  }
  return nullptr;
}

void leave_spare(Block* block) {
  for (auto& spare : spares) {
    if (Block* none = nullptr; spare.compare_exchange_strong(none, block)) return;
  }
  std::free(block);
}

}  // namespace

Scratch::~Scratch() {
  Block* block = static_cast<Block*>(last_block_);
  if (!block) return;
  if (!block->previous && block->size <= kLargestSpare) {
    leave_spare(block);
    return;
  }
  uint64_t total = 0;
  while (Block* done = block) {
    block = done->previous, total += done->size;
    std::free(done);
  }
  if (total <= kLargestSpare) leave_spare(new_block(total));
}

void Scratch::grow(uint64_t count, uint64_t bytes) {
  constexpr uint64_t kBlock = 48 << 10;
  if (count >= kMost) throw std::bad_alloc();
  Block* block = last_block_ ? nullptr : take_spare();
  if (!block || block->size < bytes) {
    std::free(block);
    block = new_block(bytes > kBlock ? bytes : kBlock);
  }
  if (!block) throw std::bad_alloc();
  block->previous = static_cast<Block*>(last_block_);
  last_block_ = block;
  next_ = reinterpret_cast<char*>(block + 1);
  left_ = block->size;
}

}  // namespace opweld
