#include "core/recurrent/cell.h"

#include <utility>

namespace opweld {
namespace {

constexpr int64_t kWidest = 1 << 20;
const CellKind* last_offered = nullptr;

}  // namespace

Cell::Cell(const Field& plan) : states(plan["states"].integers(1, kWidest)) {
  for (int64_t width : states) state_width += width;
  const Field& weights = plan["input_weights"];
  const Shape shape = weights.shape();
  weights.require(shape.size() == 2 && shape[0] > 0 && shape[1] > 0, "is not a matrix");
  features = shape[0], columns = shape[1];
  input = PackedMatrix({weights.reals().data(), columns}, features, columns);
  bias = floats(plan["bias"], {columns});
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
