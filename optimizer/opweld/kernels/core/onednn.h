#pragma once

#include <atomic>

namespace opweld {

// Set by TensorFlow's binding before it builds a kernel. In every other runtime it stays false.
inline std::atomic<bool> runtime_uses_onednn{false};

// Whether the runtime runs oneDNN's x86 kernels in this process. They treat NaN differently from
// TensorFlow's own kernels, and ours follow whichever the original model would have run.
inline bool onednn_is_active() { return runtime_uses_onednn.load(std::memory_order_relaxed); }

}  // namespace opweld
