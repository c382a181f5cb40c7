// Reads a field of each kind and puts it out, for `test_fields.py`.
#include <algorithm>

#include "core/kernel.h"

namespace opweld {
namespace {

class Echo : public Kernel {
 public:
  explicit Echo(const Field& plan)
      : integers_(plan["sizes"].integers(0, 1000)), reals_(plan["weights"].reals()) {
    for (int64_t dim : plan["weights"].shape()) integers_.push_back(dim);
    integers_.push_back(plan["mode"].choice<int>({"sum", "mean"}));
    for (const Field& step : plan["steps"].items()) {
      step.require(step.is("Step"), "is a ", step.kind());
      integers_.push_back(step["width"].integer(1, 64));
      integers_.push_back(step["exact"].flag());
      reals_.push_back(step["scale"].is_none() ? 1 : step["scale"].real());
    }
    word_ = plan["word"].text();
  }

  void run(Call& call) const override {
    const Shape integers{int64_t(integers_.size())}, reals{int64_t(reals_.size())};
    std::copy_n(integers_.data(), integers[0], call.allocate<int64_t>(0, integers).data<int64_t>());
    std::copy_n(reals_.data(), reals[0], call.allocate<float>(1, reals).data<float>());
    const Tensor given = call.input(0);
    require(given.size() > 0, "there is no word");
    const std::string_view words[] = {word_, *given.data<std::string_view>()};
    call.write_texts(2, {2}, words);
  }

 private:
  std::vector<int64_t> integers_;
  std::vector<float> reals_;
  std::string word_;
};

const Offer<Echo> echo_op("OpweldEcho");

}  // namespace
}  // namespace opweld
