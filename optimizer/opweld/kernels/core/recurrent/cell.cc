#include "core/recurrent/cell.h"

#include <utility>

namespace opweld {
namespace {

constexpr int64_t kWidest = 1 << 20;
const CellKind* last_offered = nullptr;

}  // namespace

Cell::Cell(const Field& plan) : states(plan["states"].integers(1, kWidest)) {
  for (int64_t width : states) state_width += width;
  const Field &weights = plan["input_weights"], &slope = plan["gate_slope"];
  bias = plan["bias"].reals();
  features = columns = bias.size();
  plan["bias"].require(columns > 0, "is empty");
  if (!weights.is_none()) {
    const Shape shape = weights.shape();
    weights.require(shape.size() == 2 && shape[0] > 0, "is not a matrix");
    features = shape[0];
    input = PackedMatrix({floats(weights, {features, columns}).data(), columns}, features, columns);
  }
  gate_slope = slope.is_none() ? __builtin_nanf("") : slope.real();
}

std::vector<float> Cell::floats(const Field& field, const Shape& shape) {
  field.require(field.shape() == shape, "has shape ", field.shape(), " instead of ", shape);
  return field.reals();
}

const CellKind* offer_cell(const CellKind* kind) { return std::exchange(last_offered, kind); }

Cell* load_cell(const Field& plan) {
  for (const CellKind* kind = last_offered; kind; kind = kind->next) {
    if (plan["kind"].text() == kind->name) return kind->build(plan);
  }
  plan["kind"].refuse("names no cell that this library has");
}

}  // namespace opweld
