#include "common/op.h"
#include "ops/columns/plan.h"

namespace opweld {
namespace {

columns::Type type_of(TF_DataType type) {
  switch (type) {
    case TF_FLOAT:
      return columns::Type::real;
    case TF_INT32:
      return columns::Type::int32;
    case TF_INT64:
      return columns::Type::int64;
    case TF_BOOL:
      return columns::Type::boolean;
    case TF_STRING:
      return columns::Type::text;
    default:
      return columns::Type::other;
  }
}

columns::Input describe(const Tensor& tensor, columns::Scratch& scratch) {
  const int rank = tensor.rank();
  int64_t* dims = scratch.take<int64_t>(rank);
  for (int axis = 0; axis < rank; ++axis) dims[axis] = TF_Dim(tensor.handle(), axis);
  columns::Input input{type_of(tensor.type()), tensor.bytes(), dims, rank,
                       columns::product_of(dims, rank)};
  if (input.type == columns::Type::text) {
    const auto* texts = static_cast<const TF_TString*>(input.data);
    auto* words = scratch.take<std::string_view>(input.size);
    for (int64_t i = 0; i < input.size; ++i) words[i] = view(texts[i]);
    input.data = words;
  }
  return input;
}

columns::Plan read_plan(const Attrs& attrs) try {
  return columns::Plan({attrs.integers("integers"), attrs.reals("reals"), attrs.texts("words")});
} catch (const std::invalid_argument& problem) {
  fail(problem.what());
}

class Columns {
 public:
  explicit Columns(const Attrs& attrs) : plan_(read_plan(attrs)) {
    require(plan_.output_count() == attrs.integer("N"), "the plan has another number of outputs");
  }

  void compute(Context& context) const try {
    const int count = context.input_count();
    columns::Request request;
    std::vector<Tensor> held;
    request.inputs.reserve(count);
    held.reserve(count + plan_.output_count());
    for (int index = 0; index < count; ++index) {
      request.inputs.push_back(describe(held.emplace_back(context.weight(index)), request.scratch));
    }
    plan_.run(active_isa(), request, [&](int output, const Shape& shape) {
      return held.emplace_back(context.allocate<float>(output, shape)).data<float>();
    });
  } catch (const std::invalid_argument& problem) {
    fail(problem.what());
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
