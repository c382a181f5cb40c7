#include "common/softmax_kernel.h"

namespace opweld {
namespace {

const Registration<SoftmaxKernel> softmax_op(
    {"OpweldSoftmax", {"logits: float"}, {"softmax: float"}, {}, shape_of_first_input});

}  // namespace
}  // namespace opweld
