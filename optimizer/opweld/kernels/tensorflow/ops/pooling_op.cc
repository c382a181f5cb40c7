// `Max` over the time axis of a batch of sequences, which TensorFlow does a column at a time.
#include "core/recurrent/pooling.h"
#include "tensorflow/op.h"

namespace opweld {
namespace {

class MaxOverSteps {
 public:
  explicit MaxOverSteps(const Attrs& attrs) : time_major_(attrs.flag("time_major")) {}

  void compute(Context& context) const {
    const Tensor x = context.input(0);
    require(x.rank() == 3, "expected a batch of sequences, but the shape is ", x.shape());
    const int64_t rows = x.dim(time_major_ ? 1 : 0), steps = x.dim(time_major_ ? 0 : 1);
    const Tensor result = context.allocate<float>(0, {rows, x.dim(2)});
    if (result.size() == 0) return;
    const int64_t count = time_major_ ? 1 : rows;
    dispatch(active_isa(), [&](auto isa) {
      max_over_steps<isa>(x.data<float>(), count, steps, result.size() / count,
                          result.data<float>());
    });
  }

 private:
  bool time_major_;
};

const Registration<MaxOverSteps> max_over_steps_op(
    {"OpweldMaxOverSteps", {"x: float"}, {"maxima: float"}, {"time_major: bool"}});

}  // namespace
}  // namespace opweld
