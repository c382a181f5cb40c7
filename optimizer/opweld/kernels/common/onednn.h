#pragma once

namespace opweld {

// Whether TensorFlow runs oneDNN's x86 kernels in this process. They treat NaN differently from
// its own kernels, and ours follow whichever the original model would have run.
bool onednn_is_active();

}  // namespace opweld
