#include "core/dense/steps.h"

#include <algorithm>
#include <charconv>
#include <stdexcept>
#include <string_view>

#include "core/onednn.h"

namespace opweld::dense {
namespace {

// With every number below this, the product of three fits an int64.
constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxConstant = int64_t{1} << 30;
constexpr int kAny = -1;

struct Spelling {
  std::string_view name;
  Kind kind;
  int operands, parameters;
  Function function{};
  std::optional<Function> reversed{};
};

constexpr Spelling unary(std::string_view name, Function function) {
  return {name, Kind::elementwise, 1, 0, function};
}
constexpr Spelling binary(std::string_view name, Function function, Function reversed) {
  return {name, Kind::elementwise, 2, 0, function, reversed};
}

constexpr Spelling kSpellings[] = {
    {"input", Kind::input, 0, kAny},
    {"constant", Kind::constant, 0, 4},
    {"same_batch", Kind::same_batch, kAny, 0},
    {"matmul", Kind::matmul, kAny, 3},
    {"product", Kind::product, 2, 4},
    {"gather", Kind::gather, 1, kAny},
    {"concat", Kind::concat, kAny, 1},
    {"sum", Kind::sum, 1, 2},
    {"softmax", Kind::softmax, 1, 1},
    {"select", Kind::elementwise, 3, 0, Function::select},
    unary("negate", Function::negate),
    unary("abs", Function::abs),
    unary("square", Function::square),
    unary("sqrt", Function::sqrt),
    unary("exp", Function::exp),
    unary("log", Function::log),
    unary("log1p", Function::log1p),
    unary("tanh", Function::tanh),
    unary("sigmoid", Function::sigmoid),
    unary("erf", Function::erf),
    unary("erfc", Function::erfc),
    unary("relu", Function::relu),
    unary("layer_relu", Function::relu_without_nan),
    binary("add", Function::add, Function::add),
    binary("multiply", Function::multiply, Function::multiply),
    binary("subtract", Function::subtract, Function::subtract_from),
    binary("divide", Function::divide, Function::divide_into),
    binary("maximum", Function::maximum, Function::maximum),
    binary("minimum", Function::minimum, Function::minimum),
    binary("less", Function::less, Function::greater),
    binary("less_equal", Function::less_equal, Function::greater_equal),
    binary("equal", Function::equal, Function::equal),
    binary("not_equal", Function::not_equal, Function::not_equal),
};

class Parser {
 public:
  Parser(std::string_view text, const std::vector<Step>& earlier)
      : text_(text), earlier_(earlier) {}

  Step parse() {
    const std::string_view name = text_.substr(0, text_.find(' '));
    const Spelling* spelling = std::find_if(std::begin(kSpellings), std::end(kSpellings),
                                            [&](const Spelling& s) { return s.name == name; });
    check(spelling != std::end(kSpellings), "has an unknown name");
    step_ = {spelling->kind, spelling->function, spelling->reversed};
    if (step_.function == Function::relu_without_nan && !onednn_is_active()) {
      step_.function = Function::relu;
    }

    const size_t colon = std::min(text_.find(':'), text_.size());
    for (int64_t operand : numbers(text_.substr(name.size(), colon - name.size()))) {
      check(operand < static_cast<int64_t>(earlier_.size()), "reads a later step");
      check(earlier_[operand].kind != Kind::same_batch, "reads a step that has no value");
      step_.operands.push_back(operand);
    }
    step_.parameters = numbers(text_.substr(std::min(colon + 1, text_.size())));
    check(fits(spelling->operands, operand_count()), "has the wrong number of operands");
    check(fits(spelling->parameters, step_.parameters.size()),
          "has the wrong number of parameters");
    step_.width = width();
    check(step_.width > 0 && (step_.kind == Kind::constant || step_.width <= kMaxWidth),
          "is empty or too wide");
    return step_;
  }

 private:
  void check(bool condition, const char* problem) const {
    if (condition) return;
    throw std::invalid_argument("step '" + std::string(text_.substr(0, 60)) + "' " + problem);
  }

  static bool fits(int expected, int count) {
    return expected == kAny ? count > 0 : count == expected;
  }
  int operand_count() const { return step_.operands.size(); }
  const Step& operand(int i) const { return earlier_[step_.operands[i]]; }

  std::vector<int64_t> numbers(std::string_view text) const {
    std::vector<int64_t> values;
    for (const char *at = text.data(), *end = at + text.size(); at < end;) {
      if (*at == ' ') {
        ++at;
        continue;
      }
      int64_t value = -1;
      at = std::from_chars(at, end, value).ptr;
      check(value >= 0 && value <= kMaxConstant, "has a bad number");
      values.push_back(value);
    }
    return values;
  }

  // A parameter that counts something.
  int64_t extent(size_t i) const {
    check(
        i < step_.parameters.size() && step_.parameters[i] > 0 && step_.parameters[i] <= kMaxWidth,
        "has a bad size");
    return step_.parameters[i];
  }

  // How many groups of `size` values a row of an operand has.
  int64_t groups(int i, int64_t size) const {
    check(operand(i).kind != Kind::constant, "cannot read a constant there");
    check(operand(i).width % size == 0, "does not divide its operand");
    return operand(i).width / size;
  }

  int64_t width() const {
    int64_t total = 0;
    switch (step_.kind) {
      case Kind::input:
        total = 1;
        for (size_t i = 1; i < step_.parameters.size() && total <= kMaxWidth; ++i)
          total *= extent(i);
        return total;
      case Kind::constant:
        return step_.parameters[2];
      case Kind::same_batch:
        return 1;
      case Kind::elementwise:
        return elementwise_width();
      case Kind::matmul:
        return matmul_width();
      case Kind::product:
        total = groups(0, extent(0) * extent(1));
        check(total == groups(1, extent(1) * extent(2)), "has unequal numbers of matrices");
        return total * extent(0) * extent(2);
      case Kind::gather:
        return gather_width();
      case Kind::concat:
        for (int i = 0; i < operand_count(); ++i) total += groups(i, extent(0)) * extent(0);
        return total;
      case Kind::sum:
        return groups(0, extent(0) * extent(1)) * extent(1);
      case Kind::softmax:
        return groups(0, extent(0)) * extent(0);
    }
    return 0;
  }

  int64_t elementwise_width() const {
    int64_t width = 0;
    for (int i = 0; i < operand_count(); ++i) {
      if (operand(i).kind != Kind::constant) width = operand(i).width;
    }
    for (int i = 0; i < operand_count(); ++i) {
      const bool repeats = operand(i).kind == Kind::constant && width % operand(i).width == 0;
      check(repeats || operand(i).width == width, "has operands of unequal width");
    }
    return width;
  }

  int64_t matmul_width() const {
    const int64_t depth = extent(0), columns = extent(1), sizes[] = {0, depth * columns, columns};
    check(operand_count() == 2 || operand_count() == 3, "has the wrong number of operands");
    for (int i = 1; i < operand_count(); ++i) {
      check(operand(i).kind == Kind::constant && operand(i).width == sizes[i], "has bad weights");
    }
    return groups(0, depth) * columns;
  }

  int64_t gather_width() const {
    const std::vector<int64_t>& parameters = step_.parameters;
    const int64_t length = extent(0), available = groups(0, 1);
    for (size_t i = 2; i < parameters.size(); ++i) {
      check(parameters[i] + (length - 1) * parameters[1] < available, "reads past its operand");
    }
    return length * (static_cast<int64_t>(parameters.size()) - 2);
  }

  std::string_view text_;
  const std::vector<Step>& earlier_;
  Step step_{};
};

}  // namespace

std::vector<Step> parse_steps(const std::vector<std::string>& texts) {
  std::vector<Step> steps;
  for (const std::string& text : texts) steps.push_back(Parser(text, steps).parse());
  const Kind last = steps.empty() ? Kind::input : steps.back().kind;
  if (last == Kind::input || last == Kind::constant || last == Kind::same_batch) {
    throw std::invalid_argument("the last step must compute something");
  }
  return steps;
}

}  // namespace opweld::dense
