#include "core/columns/plan.h"

#include "core/columns/layouts.h"
#include "core/columns/values.h"

namespace opweld::columns {
namespace {

Step read_step(Script& script) {
  const std::string name = script.word();
  Step step = read_value_step(name, script);
  if (!step) step = read_layout_step(name, script);
  check(bool(step), "the plan names a step that is not known");
  return step;
}

void add_product(const float* x, const std::vector<float>& matrix, int64_t rows, int64_t width,
                 Destination to) {
  const int64_t depth = matrix.size() / width;
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t j = 0; j < width; ++j) {
      const float factor = matrix[k * width + j];
      for (int64_t i = 0; i < rows; ++i) to.data[i * to.stride + j] += x[i * depth + k] * factor;
    }
  }
}

}  // namespace

Plan::Plan(Script script)
    : steps_(script.list([&] { return read_step(script); })),
      groups_(script.list([&] { return read_group(script); })) {}

Plan::Part Plan::read_part(Script& script) {
  Part part{script.at_least(1)};
  if (script.flag()) {
    part.lookup.emplace(script);
    check(part.width % part.lookup->width() == 0, "the plan splits a table's rows");
  } else {
    part.input = script.integer();
    part.matrix = script.reals();
    check(part.matrix.size() % part.width == 0, "the plan has a matrix of the wrong size");
  }
  return part;
}

Plan::Group Plan::read_group(Script& script) {
  Group group{script.flag(), script.at_least(1), script.integers(), script.reals(),
              script.list([&] { return read_part(script); })};
  group.width = product_of(group.tail.data(), group.tail.size());
  int64_t unused = group.width;
  for (const Part& part : group.parts) {
    check(group.summed ? part.width == group.width : part.width <= unused && part.matrix.empty(),
          "the plan's parts do not fit their group");
    unused = group.summed ? 0 : unused - part.width;
  }
  check(!group.parts.empty() && unused == 0, "the plan's parts do not fill their group");
  check(int64_t(group.bias.size()) == (group.summed ? group.width : 0), "the plan has a bad bias");
  return group;
}

Bags Plan::gather(const Group& group, const Part& part, Request& request) {
  const Input* input = part.lookup ? nullptr : &request.input(part.input);
  const Bags bags = input ? Bags{input->dims, input->rank} : part.lookup->gather(request);
  check(bags.batch_rank >= group.batch_rank, "a feature has too few dimensions");
  const int64_t given = input ? input->size : times(bags.rows, part.lookup->width());
  const int64_t per_row = part.matrix.empty() ? part.width : part.matrix.size() / part.width;
  check(given == times(product_of(bags.batch_dims, group.batch_rank), per_row),
        "a feature does not have the shape that the model declares");
  return bags;
}

void Plan::write(Isa isa, const Group& group, const Part& part, const Bags& bags, int64_t rows,
                 Request& request, Destination to) {
  const float* matrix;
  if (!part.lookup) {
    matrix = request.reals(part.input);
    if (!part.matrix.empty()) return add_product(matrix, part.matrix, rows, part.width, to);
  } else if (const int64_t width = part.lookup->width(); part.width == width && !bags.row_of) {
    return dispatch(
        isa, [&](auto path) { place_rows<path>(bags.vectors, rows, width, group.summed, to); });
  } else if (!group.summed && (part.width == width || part.width == group.width)) {
    return part.lookup->write(isa, request, bags,
                              {to.data, part.width == width ? to.stride : width});
  } else {
    float* combined = request.scratch.take<float>(rows * part.width);
    part.lookup->write(isa, request, bags, {combined, width});
    matrix = combined;
  }
  dispatch(isa, [&](auto path) { place_matrix<path>(matrix, rows, part.width, group.summed, to); });
}

void Plan::run(Isa isa, Request& request, const Allocate& allocate) const {
  request.slots.reserve(steps_.size());
  for (const Step& step : steps_) request.slots.push_back(step(request));

  for (size_t output = 0; output < groups_.size(); ++output) {
    const Group& group = groups_[output];
    // All rows are found before any is read, so that the columns wait for memory together.
    Bags* bags = request.scratch.take<Bags>(group.parts.size());
    for (size_t i = 0; i < group.parts.size(); ++i) {
      bags[i] = gather(group, group.parts[i], request);
      check(std::equal(bags[i].batch_dims, bags[i].batch_dims + group.batch_rank, bags->batch_dims),
            "the columns have different batch sizes");
    }
    std::vector<int64_t> shape(bags->batch_dims, bags->batch_dims + group.batch_rank);
    const int64_t rows = product_of(shape.data(), shape.size());
    shape.insert(shape.end(), group.tail.begin(), group.tail.end());
    Destination to{allocate(output, shape), group.width};
    if (rows == 0) continue;

    if (group.summed) std::fill_n(to.data, rows * group.width, 0);
    for (size_t i = 0; i < group.parts.size(); ++i) {
      write(isa, group, group.parts[i], bags[i], rows, request, to);
      if (!group.summed) to.data += group.parts[i].width;
    }
    for (size_t j = 0; j < group.bias.size(); ++j) {
      for (int64_t i = 0; i < rows; ++i) to.data[i * group.width + j] += group.bias[j];
    }
  }
}

}  // namespace opweld::columns
