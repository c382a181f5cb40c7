// Splits a large call across threads. The C API shows no thread pool, so the library keeps its own,
// which starts no thread until a call is large enough and its session allows more than one.
#pragma once

#include <cstdint>
#include <functional>

namespace opweld {

// How many threads can share this many multiply-adds, or their equivalent, and gain by it.
inline int64_t threads_worth(double work) { return work < 1e12 ? 1 + work / 2e6 : 1 << 20; }

// Calls `task(i)` for each i below `count`, on up to `threads` threads including the caller's.
// Threads that concurrent calls keep busy count towards that. A task may throw only bad_alloc.
void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& task);

}  // namespace opweld
