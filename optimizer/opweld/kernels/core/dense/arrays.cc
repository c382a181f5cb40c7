#include "core/dense/arrays.h"

#include <algorithm>

#include "core/dense/products.h"
#include "core/dense/request.h"

namespace opweld::dense {
namespace {

constexpr int64_t kMostValues = 1 << 27;
constexpr size_t kMostAxes = 32;

// The bound holds for an empty array too, since its other axes are still looped over.
void check_size(const Shape& shape) {
  int64_t bound = 1;
  for (int64_t size : shape) bound = times(bound, size + !size);
  require(bound <= kMostValues && shape.size() <= kMostAxes, "shape ", shape,
          " is too large for a request whose shapes are not the model's usual ones");
}

Shape broadcast_shape(Shape a, Shape b) {
  if (a.size() < b.size()) a.swap(b);
  for (size_t i = 0, at = a.size() - b.size(); i < b.size(); ++i, ++at) {
    require(a[at] == b[i] || a[at] == 1 || b[i] == 1, "Incompatible shapes: ", a, " vs. ", b);
    if (a[at] == 1) a[at] = b[i];
  }
  return a;
}

// Letters, and negative numbers for the axes that broadcast.
Shape labels_of(std::string_view text, int rank) {
  const size_t dot = text.find('.');
  const int stacked = rank - (int(text.size()) - (dot != text.npos));
  require(dot == text.npos ? stacked == 0 : stacked >= 0, "an operand of rank ", rank,
          " does not fit the product '", text, "'");
  Shape labels;
  for (size_t i = 0; i < text.size(); ++i) {
    if (i != dot) labels.push_back(uint8_t(text[i]));
    for (int axis = -stacked; i == dot && axis < 0; ++axis) labels.push_back(axis);
  }
  return labels;
}

int index_of(const Shape& labels, int64_t label) {
  const auto found = std::find(labels.begin(), labels.end(), label);
  return found == labels.end() ? -1 : found - labels.begin();
}

}  // namespace

Array Array::empty(Shape shape) {
  check_size(shape);
  const auto owner = std::make_shared<Buffer>(product_of(shape));
  return {std::move(shape), owner->data(), owner};
}

Array Array::of(const std::vector<int64_t>& integers) {
  const Array result = empty({int64_t(integers.size())});
  std::copy(integers.begin(), integers.end(), result.mutable_data());
  return result;
}

const float* Array::data() const {
  require(values, "an input is not of a type that the op can read");
  check_size(shape);
  return values;
}

std::vector<int64_t> Array::integers() const {
  const float* from = data();
  std::vector<int64_t> result(size());
  for (int64_t& integer : result) {
    const float value = *from++;
    integer = value > 4e9f    ? int64_t{1} << 32
              : value > -4e9f ? int64_t(value)
                              : -(int64_t{1} << 32);
  }
  return result;
}

Shape Array::strides() const {
  check_size(shape);
  Shape result(rank());
  for (int at = 0; at < rank(); ++at) result[at] = extent(at + 1, rank());
  return result;
}

int Array::axis(int64_t axis, int added) const {
  require(axis >= -rank() - added && axis < rank() + added, "shape ", shape, " has no axis ", axis);
  return axis < 0 ? axis + rank() + added : axis;
}

Array Array::reshaped(Shape sizes) const {
  require(product_of(sizes) == size(), "cannot reshape ", shape, " to ", sizes);
  check_size(sizes);
  return {std::move(sizes), values, owner};
}

Array Array::viewed(Shape sizes, const Shape& steps, int64_t start) const {
  check_size(sizes);
  bool in_order = true;
  for (int64_t at = sizes.size() - 1, run = 1; at >= 0; run *= sizes[at--]) {
    in_order &= sizes[at] == 1 || steps[at] == run;
  }
  if (product_of(sizes) == 0) return empty(sizes);
  if (in_order) return {std::move(sizes), data() + start, owner};
  const Array result = empty(sizes);
  copy_strided(data() + start, sizes.data(), steps.data(), sizes.size(), result.mutable_data());
  return result;
}

Array Array::broadcast(const Shape& sizes) const {
  require(broadcast_shape(shape, sizes) == sizes, "cannot broadcast ", shape, " to ", sizes);
  Shape steps = strides();
  for (int at = 0; at < rank(); ++at) steps[at] *= shape[at] != 1;
  steps.insert(steps.begin(), sizes.size() - rank(), 0);
  return viewed(sizes, steps);
}

Array Array::transposed(const std::vector<int64_t>& order) const {
  const Shape own = strides();
  Shape sizes, steps, seen;
  for (int64_t named : order) {
    const int at = axis(named);
    require(index_of(seen, at) < 0, "an axis appears twice in ", order);
    seen.push_back(at);
    sizes.push_back(shape[at]);
    steps.push_back(own[at]);
  }
  require(sizes.size() == shape.size(), "cannot transpose ", shape, " by ", order);
  return viewed(sizes, steps);
}

Array mapped(Function function, const std::vector<Array>& operands) {
  Shape shape;
  for (const Array& operand : operands) shape = broadcast_shape(shape, operand.shape);
  std::vector<Array> arrays;
  for (const Array& operand : operands) arrays.push_back(operand.broadcast(shape));
  const Array result = arrays.emplace_back(Array::empty(shape));
  std::vector<Stream> streams;
  for (const Array& array : arrays) {
    float* start = const_cast<float*>(array.data());
    streams.push_back({start, start, start + array.size()});
  }
  const Function chain[] = {Function::load, function, Function::store};
  dispatch(active_isa(),
           [&](auto isa) { run_chain<isa>(chain, 3, streams.data(), result.size()); });
  return result;
}

Array reduced(Reduction reduction, const Array& x, int axis) {
  Shape shape = x.shape;
  shape[axis] = 1;
  const Array result = Array::empty(shape);
  dispatch(active_isa(), [&](auto isa) {
    reduce_middle<isa>(reduction, x.data(), x.extent(0, axis), x.shape[axis],
                       x.extent(axis + 1, x.rank()), result.mutable_data());
  });
  return result;
}

Array joined(const std::vector<Array>& parts, int64_t axis) {
  const int at = parts[0].axis(axis), rank = parts[0].rank();
  Shape shape = parts[0].shape;
  int64_t total = 0;
  for (const Array& part : parts) {
    if (part.rank() == rank) total += shape[at] = part.shape[at];
    require(part.shape == shape, "cannot join shapes ", parts[0].shape, " and ", part.shape);
  }
  shape[at] = total;
  const Array result = Array::empty(shape);
  Rows to{result.mutable_data(), result.extent(at, rank)};
  for (const Array& part : parts) {
    const int64_t length = part.extent(at, rank);
    if (part.size() == 0) continue;
    dispatch(active_isa(), [&](auto isa) {
      copy_rows<isa>({part.data(), length}, part.extent(0, at), length, to);
    });
    to.data += length;
  }
  return result;
}

Array taken(const Array& x, const Array& positions, int64_t axis) {
  const int at = x.axis(axis);
  Shape shape = x.shape, starts = positions.integers();
  shape.insert(shape.erase(shape.begin() + at), positions.shape.begin(), positions.shape.end());
  const Array result = Array::empty(shape);
  if (result.size() == 0) return result;
  const int64_t inner = x.extent(at + 1, x.rank());
  for (int64_t& start : starts) {
    require(start >= 0 && start < x.shape[at], "index ", start, " is not in [0, ", x.shape[at],
            ")");
    start *= inner;
  }
  dispatch(active_isa(), [&](auto isa) {
    gather_runs<isa>({x.data(), x.shape[at] * inner}, x.extent(0, at),
                     {starts.data(), int64_t(starts.size()), inner, 1}, result.mutable_data());
  });
  return result;
}

Array einsum(std::string_view equation, const Array& x, const Array& y) {
  const size_t comma = equation.find(','), arrow = equation.find("->");
  require(comma < arrow && arrow != equation.npos, "the product '", equation, "' is malformed");
  const Array* const operands[] = {&x, &y};
  const Shape labels[] = {labels_of(equation.substr(0, comma), x.rank()),
                          labels_of(equation.substr(comma + 1, arrow - comma - 1), y.rank())};
  int64_t stacked = 0;
  for (const Shape& side : labels) {
    for (int64_t label : side) stacked = std::max(stacked, -label);
  }
  const std::string_view text = equation.substr(arrow + 2);
  const Shape wanted = labels_of(text, text.size() - (text.find('.') != text.npos) + stacked);

  // Each label's size and its strides in the operands, sorted by which of the three have it.
  enum { shared, rows, columns, summed };
  Shape names[4], sizes[4], steps[4][2], seen;
  const Shape strides[] = {x.strides(), y.strides()};
  for (const Shape& side : labels) {
    for (int64_t label : side) {
      if (index_of(seen, label) >= 0) continue;
      seen.push_back(label);
      int64_t size[2], step[2];
      bool has[2];
      for (int i = 0; i < 2; ++i) {
        const int at = index_of(labels[i], label);
        size[i] = at < 0 ? 1 : operands[i]->shape[at];
        has[i] = at >= 0 && (label >= 0 || size[i] != 1);
        step[i] = has[i] ? strides[i][at] : 0;
      }
      require(!has[0] || !has[1] || size[0] == size[1], "shapes ", x.shape, " and ", y.shape,
              " do not fit the product '", equation, "'");
      const int kind = index_of(wanted, label) < 0 ? summed
                       : has[0] == has[1]          ? shared
                       : has[0]                    ? rows
                                                   : columns;
      names[kind].push_back(label);
      sizes[kind].push_back(size[!has[0]]);
      for (int i = 0; i < 2; ++i) steps[kind][i].push_back(step[i]);
    }
  }
  const auto all = [](Shape a, const Shape& b, const Shape& c) {
    a.insert(a.end(), b.begin(), b.end());
    a.insert(a.end(), c.begin(), c.end());
    return a;
  };
  const Array left = x.viewed(all(sizes[shared], sizes[rows], sizes[summed]),
                              all(steps[shared][0], steps[rows][0], steps[summed][0]));
  const Array right = y.viewed(all(sizes[shared], sizes[summed], sizes[columns]),
                               all(steps[shared][1], steps[summed][1], steps[columns][1]));
  const Array result = Array::empty(all(sizes[shared], sizes[rows], sizes[columns]));
  const int64_t m = product_of(sizes[rows]), k = product_of(sizes[summed]),
                n = product_of(sizes[columns]);
  for (int64_t i = 0; i * m * n < result.size(); ++i) {
    dispatch(active_isa(), [&](auto isa) {
      multiply_unpacked<isa>({left.data() + i * m * k, k, 1}, {right.data() + i * k * n, n}, m, k,
                             n, {result.mutable_data() + i * m * n, n});
    });
  }
  const Shape have = all(names[shared], names[rows], names[columns]);
  Shape order;
  for (int64_t label : wanted) order.push_back(index_of(have, label));
  return result.transposed(order);
}

}  // namespace opweld::dense
