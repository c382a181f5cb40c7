// The general path: the original ops, one after another on whole tensors, with NumPy's rules for
// shapes. It takes the requests whose shapes the steps were not made for, so that the fused op
// answers and refuses what the original ops do. `plans/dense/terms.py` defines the terms.
#pragma once

#include "core/dense/request.h"

namespace opweld::dense {

struct Term {
  int op;
  Spelling spelling;
  std::string text;
  std::vector<int64_t> operands, parameters;
  size_t last_reader;
};

class Terms {
 public:
  // `plan` must outlive it.
  Terms(const Field& terms, const Plan& plan);

  void run(Call& call) const;

 private:
  const Plan& plan_;
  std::vector<Term> terms_;
};

}  // namespace opweld::dense
