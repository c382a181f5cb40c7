// Each element-wise function of each path, against the C library in double precision.
#include <cfloat>

#include "check.h"
#include "core/dense/elementwise.h"

using namespace opweld;
using dense::Function;

Floats arguments() {
  Floats values = {0,      -0.0f,   NAN,   INFINITY, -INFINITY, 1,    -1,   FLT_MAX, -FLT_MAX,
                   1e-40f, FLT_MIN, 88.7f, 88.8f,    -87.3f,    -103, -105, 3.92f,   0.3f};
  for (float scale : {1e-20f, 1e-4f, 0.5f, 2.0f, 9.0f, 90.0f, 1e6f, 1e30f}) {
    for (float value : random_floats(501, scale)) values.push_back(value);
  }
  return Floats(values);
}

void check_function(Isa isa, const char* name, Function function, double (*reference)(double),
                    double relative = 5e-7) {
  Floats x = arguments(), y(x.size());
  const Function chain[] = {Function::load, function, Function::store};
  dense::Stream streams[] = {{x.data(), x.data(), x.data() + x.size()},
                             {y.data(), y.data(), y.data() + y.size()}};
  dispatch(isa, [&](auto path) { dense::run_chain<path>(chain, 3, streams, x.size()); });
  for (size_t i = 0; i < x.size(); ++i) {
    expect_close(name, i, y[i], reference(x[i]), FLT_MIN, relative);
  }
}

void test(Isa isa) {
  check_function(isa, "exp", Function::exp, std::exp);
  check_function(isa, "log", Function::log, std::log);
  check_function(isa, "log1p", Function::log1p, std::log1p);
  check_function(isa, "sqrt", Function::sqrt, std::sqrt);
  check_function(isa, "tanh", Function::tanh, std::tanh, 1e-6);
  check_function(isa, "erf", Function::erf, std::erf);
  check_function(isa, "erfc", Function::erfc, std::erfc, 1e-5);
  check_function(isa, "abs", Function::abs, std::fabs, 0);
  check_function(isa, "sigmoid", Function::sigmoid,
                 [](double x) { return 1 / (1 + std::exp(-x)); });
  check_function(isa, "relu", Function::relu, [](double x) { return x < 0 ? 0 : x; }, 0);
  check_function(
      isa, "relu_without_nan", Function::relu_without_nan, [](double x) { return x > 0 ? x : 0; },
      0);
}
