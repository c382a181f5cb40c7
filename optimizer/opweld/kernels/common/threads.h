#pragma once

#include <atomic>

#include "common/op.h"
#include "common/parallel.h"

namespace opweld {

// A member of a kernel, which says how many threads to give `parallel_for`.
class ThreadBudget {
 public:
  // At most the session's `intra_op_parallelism_threads`, and fewer if there is little `work`.
  int threads_for(const Context& context, double work) const;

 private:
  mutable std::atomic<int> allowed_{0};
};

}  // namespace opweld
