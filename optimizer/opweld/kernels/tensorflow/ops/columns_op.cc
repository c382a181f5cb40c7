#include "core/columns/plan.h"
#include "tensorflow/op.h"

namespace opweld {
namespace {

columns::Input describe(const Tensor& tensor) {
  return {tensor.type(), tensor.bytes(), tensor.dims(), tensor.rank(), tensor.size()};
}

columns::Plan read_plan(const Attrs& attrs) {
  return columns::Plan({attrs.integers("integers"), attrs.reals("reals"), attrs.texts("words")});
}

class Columns {
 public:
  explicit Columns(const Attrs& attrs) : plan_(read_plan(attrs)) {
    require(plan_.output_count() == attrs.integer("N"), "the plan has another number of outputs");
  }

  void compute(Context& context) const {
    const int count = context.input_count();
    columns::Request request;
    request.inputs.reserve(count);
    for (int index = 0; index < count; ++index) {
      request.inputs.push_back(describe(context.weight(index)));
    }
    plan_.run(active_isa(), request, [&](int output, const Shape& shape) {
      return context.allocate<float>(output, shape).data<float>();
    });
  }

 private:
  columns::Plan plan_;
};

const Registration<Columns> columns_op({"OpweldColumns",
                                        {"inputs: Tinputs"},
                                        {"outputs: N * float"},
                                        {"Tinputs: list(type)", "N: int >= 1",
                                         "integers: list(int)", "reals: list(float)",
                                         "words: list(string)"}});

}  // namespace
}  // namespace opweld
