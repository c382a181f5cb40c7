// OpweldPredictionHead: a classifier's outputs, from its logits.
#include <algorithm>
#include <cfloat>
#include <charconv>
#include <cstring>

#include "core/dense/elementwise.h"
#include "core/softmax.h"
#include "tensorflow/op.h"

namespace opweld {
namespace {

enum class Kind { logistic, probabilities, class_ids, classes, repeated };
constexpr std::string_view kKinds[] = {"logistic", "probabilities", "class_ids", "classes",
                                       "repeated"};

struct Logits {
  float* values;
  int64_t rows, width;
  // Whether a zero goes before each row.
  bool binary;

  // As ArgMax does, this takes the first of equals and passes over NaN.
  int64_t best_class(int64_t row) const {
    int64_t best = 0;
    float highest = binary ? 0 : -FLT_MAX;
    for (int64_t i = 0; i < width; ++i) {
      if (values[row * width + i] > highest) {
        highest = values[row * width + i];
        best = i + binary;
      }
    }
    return best;
  }
};

void write_logistic(const Logits& logits, float* out) {
  using dense::Function;
  constexpr Function kChain[] = {Function::load, Function::sigmoid, Function::store};
  const int64_t count = logits.rows * logits.width;
  dense::Stream streams[] = {{logits.values, logits.values, logits.values + count},
                             {out, out, out + count}};
  dispatch(active_isa(), [&](auto isa) { dense::run_chain<isa>(kChain, 3, streams, count); });
}

void write_probabilities(const Logits& logits, float* out) {
  for (int64_t row = 0; logits.binary && row < logits.rows; ++row) {
    out[2 * row] = 0;
    out[2 * row + 1] = logits.values[row];
  }
  dispatch(active_isa(), [&](auto isa) {
    softmax<isa>(logits.binary ? out : logits.values, logits.rows, logits.width + logits.binary,
                 out);
  });
}

void write_classes(const Logits& logits, Call& call, int output) {
  constexpr int kDigits = 20;
  auto* texts = call.scratch.take<std::string_view>(logits.rows);
  for (int64_t row = 0; row < logits.rows; ++row) {
    char* digits = call.scratch.take<char>(kDigits);
    const char* end = std::to_chars(digits, digits + kDigits, logits.best_class(row)).ptr;
    texts[row] = {digits, static_cast<size_t>(end - digits)};
  }
  call.write_texts(output, {logits.rows, 1}, texts);
}

void write_repeated(const Tensor& row, int64_t rows, Call& call, int output) {
  const Shape shape{rows, row.size()};
  const bool is_text = row.type() == Type::text;
  void* to = is_text ? call.scratch.take<std::string_view>(product_of(shape))
                     : call.allocate(output, row.type(), shape).bytes();
  const size_t bytes = row.size() * size_of(row.type());
  for (int64_t r = 0; bytes && r < rows; ++r) {
    std::memcpy(static_cast<char*>(to) + r * bytes, row.bytes(), bytes);
  }
  if (is_text) call.write_texts(output, shape, static_cast<std::string_view*>(to));
}

class PredictionHead {
 public:
  explicit PredictionHead(const Attrs& attrs) : binary_(attrs.integers("binary")) {
    const std::vector<Type> row_types = attrs.types("Trows");
    std::vector<Type> types;
    size_t rows = 0;
    for (const std::string& name : attrs.texts("kinds")) {
      const auto* found = std::find(std::begin(kKinds), std::end(kKinds), name);
      require(found != std::end(kKinds), "unknown kind of output: ", name);
      const Kind kind = kinds_.emplace_back(static_cast<Kind>(found - kKinds));
      require(kind != Kind::repeated || rows < row_types.size(), "there are too few rows");
      types.push_back(kind == Kind::repeated    ? row_types[rows++]
                      : kind == Kind::classes   ? Type::text
                      : kind == Kind::class_ids ? Type::int64
                                                : Type::float32);
    }
    require(types == attrs.types("Toutputs") && binary_.size() == kinds_.size(),
            "kinds, binary and Toutputs do not agree");
  }

  void compute(Context& context) const {
    const Tensor input = context.input(0);
    if (input.rank() != 2) fail("logits must be a matrix, but have shape ", input.shape());
    Logits logits{input.data<float>(), input.dim(0), input.dim(1), false};
    const int64_t rows = logits.rows;
    for (size_t i = 0, next_row = 1; i < kinds_.size(); ++i) {
      logits.binary = binary_[i];
      require(!logits.binary || logits.width == 1, "expected one logit for each example");
      const bool picks_class = kinds_[i] == Kind::class_ids || kinds_[i] == Kind::classes;
      require(!picks_class || logits.width > 0, "there are no classes to choose from");
      switch (kinds_[i]) {
        case Kind::logistic:
          write_logistic(logits, context.allocate<float>(i, {rows, logits.width}).data<float>());
          break;
        case Kind::probabilities:
          write_probabilities(
              logits,
              context.allocate<float>(i, {rows, logits.width + logits.binary}).data<float>());
          break;
        case Kind::class_ids: {
          int64_t* ids = context.allocate<int64_t>(i, {rows, 1}).data<int64_t>();
          for (int64_t row = 0; row < rows; ++row) ids[row] = logits.best_class(row);
        } break;
        case Kind::classes:
          write_classes(logits, context, i);
          break;
        case Kind::repeated: {
          const Tensor row = context.input(next_row++);
          write_repeated(row, rows, context, i);
        } break;
      }
    }
  }

 private:
  std::vector<Kind> kinds_;
  std::vector<int64_t> binary_;
};

const Registration<PredictionHead> prediction_head_op(
    {"OpweldPredictionHead",
     {"logits: float", "rows: Trows"},
     {"outputs: Toutputs"},
     {"Trows: list({int32, int64, string}) >= 0", "Toutputs: list(type)", "kinds: list(string)",
      "binary: list(int)"}});

}  // namespace
}  // namespace opweld
