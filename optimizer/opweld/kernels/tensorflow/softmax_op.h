// The kernel that each library registers under its own name.
#pragma once

#include <algorithm>

#include "core/buffer.h"
#include "core/softmax.h"
#include "tensorflow/op.h"

namespace opweld {

class SoftmaxKernel {
 public:
  explicit SoftmaxKernel(const Attrs&) {}

  void compute(Context& context) const {
    const Tensor logits = context.input(0);
    const int64_t width = logits.dim(-1);
    const Tensor result = context.allocate<float>(0, logits.shape());
    if (logits.size() == 0) return;
    const float* from = logits.data<float>();
    float* to = result.data<float>();
    const int64_t rows = logits.size() / width;
    const Threads threads = context.threads_for(kWorkPerValue * logits.size());
    const int64_t share = ceil_div(rows, threads.count() == 1 ? 1 : 4 * threads.count());
    threads.run(ceil_div(rows, share), [&](int64_t task) {
      const int64_t first = task * share;
      dispatch(active_isa(), [&](auto isa) {
        softmax<isa>(from + first * width, std::min(share, rows - first), width,
                     to + first * width);
      });
    });
  }

 private:
  static constexpr double kWorkPerValue = 30;
};

}  // namespace opweld
