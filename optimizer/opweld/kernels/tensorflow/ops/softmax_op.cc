#include "tensorflow/softmax_op.h"

namespace opweld {
namespace {

const Registration<SoftmaxKernel> softmax_op(
    {"OpweldSoftmax", {"logits: float"}, {"softmax: float"}, {}, shape_of_first_input});

}  // namespace
}  // namespace opweld
