#include "tensorflow/softmax_op.h"

namespace opweld {
namespace {

const Registration<SoftmaxKernel> softmax_op(
    {"KPSoftmax", {"logits: T"}, {"softmax: T"}, {"T: {float}"}, shape_of_first_input});

}  // namespace
}  // namespace opweld
