// The steps that say which row each entry of a feature belongs to.
#include "core/columns/hashing.h"
#include "core/columns/steps.h"

namespace opweld::columns {
namespace {

// `find` gives the layout, and may put a value for each entry in the slot's tensor.
template <class Find>
Step layout_step(Find find) {
  return {Kind::layout, [find](Request& request) {
            Slot slot;
            slot.layout = new (request.scratch.take<Layout>(1)) Layout(find(request, slot.tensor));
            return slot;
          }};
}

Step dense(const Field& field, const Steps& steps) {
  const int source = steps.tensor(field["source"]);
  const bool pools = !field["pooled"].is_none();
  const int64_t pooled = pools ? field["pooled"].integer(-64, 64) : 0;
  return layout_step([=, moves = Moves(field["moves"], steps)](Request& request, Tensor&) {
    const Dims dims = moves(request, dims_of(request[source]));
    const int64_t count = request[source].size();
    if (!pools) return Layout{dims, count, count, 1};
    const int axis = dims.axis(pooled);
    if (product_of(dims.sizes + axis + 1, dims.rank - axis - 1) != 1) {
      fail("a feature of shape ", dims.shape(), " has too many dimensions");
    }
    const Dims batch = dims.spliced(request.scratch, axis, 1, nullptr, 0);
    return Layout{batch, batch.size(), count, dims.sizes[axis]};
  });
}

// What SparseToDense demands.
void validate(const int64_t* indices, int64_t count, const int64_t* dims, int64_t rank) {
  for (const int64_t* index = indices; index < indices + count * rank; index += rank) {
    for (int64_t axis = 0; axis < rank; ++axis)
      check_range("sparse index", index[axis], dims[axis]);
    require(
        index == indices || std::lexicographical_compare(index - rank, index, index, index + rank),
        "sparse indices are repeated or out of order");
  }
}

// The rows are the first column of `numbers`, which may be a vector.
Layout numbered(Request& request, Dims batch, const Tensor& numbers) {
  Layout layout{batch, batch.size(), numbers.dim(0)};
  const int64_t *given = numbers.data<int64_t>(), width = numbers.rank() == 2 ? numbers.dim(1) : 1;
  int64_t* rows = request.scratch.take<int64_t>(layout.count);
  for (int64_t i = 0; i < layout.count; ++i) rows[i] = given[i * width];
  layout.row_of = rows;
  return layout;
}

Step sparse(const Field& field, const Steps& steps) {
  const int given = steps.slot(field["indices"], Kind::numbers);
  const int shape = steps.slot(field["dense_shape"], Kind::numbers);
  const int batch_rank = field["batch_rank"].integer(1, 64);
  const int declared = field["rank"].is_none() ? 0 : field["rank"].integer(1, 64);
  return layout_step([=, validated = field["validated"].flag()](Request& request, Tensor&) {
    const int64_t rank = request[shape].size();
    require(request[given].rank() == 2 && request[shape].rank() == 1 &&
                request[given].dim(1) == rank && batch_rank <= rank,
            "a sparse feature's indices do not fit its shape");
    const int64_t *indices = request[given].data<int64_t>(), *dims = request[shape].data<int64_t>();
    const Layout layout = numbered(request, {dims, batch_rank}, request[given]);
    const int64_t row_size = product_of(dims + batch_rank, rank - batch_rank);
    times(layout.rows, row_size);
    require(!declared || (rank >= declared && product_of(dims + declared, rank - declared) == 1),
            "a sparse feature has another rank than the declared one");
    if (validated) validate(indices, layout.count, dims, rank);
    if (rank == 2 && batch_rank == 1) return layout;
    // A SparseReshape to a matrix looks only at each entry's flat position.
    require(!layout.count || row_size, "a sparse feature has entries, but an empty shape");
    for (int64_t i = 0; i < layout.count; ++i) {
      uint64_t flat = 0;
      for (int axis = 0; axis < rank; ++axis) flat = flat * dims[axis] + indices[i * rank + axis];
      const_cast<int64_t*>(layout.row_of)[i] = static_cast<int64_t>(flat) / row_size;
    }
    return layout;
  });
}

Step segments(const Field& field, const Steps& steps) {
  const int given = steps.slot(field["rows"], Kind::numbers);
  const int count = steps.optional(field["count"], Kind::numbers);
  return layout_step([=](Request& request, Tensor&) {
    const Tensor& rows = request[given];
    require(rows.rank() == 1 || (rows.rank() == 2 && rows.dim(1)), "row numbers have a bad shape");
    if (count < 0) return numbered(request, {}, rows);
    require(request[count].size() == 1, "the number of rows is not a scalar");
    return numbered(request, {request[count].data<int64_t>(), 1}, rows);
  });
}

Step ragged(const Field& field, const Steps& steps) {
  return layout_step(
      [given = steps.slot(field["splits"], Kind::numbers)](Request& request, Tensor&) {
        const int64_t rows = request[given].size() - 1, *splits = request[given].data<int64_t>();
        require(request[given].rank() == 1, "row splits are not a vector, or are empty");
        int64_t* starts = request.scratch.take<int64_t>(rows + 1);
        starts[0] = 0;
        for (int64_t row = 0; row < rows; ++row) {
          // TensorFlow repeats each row's number by an int32.
          const int32_t length = uint64_t(splits[row + 1]) - splits[row];
          starts[row + 1] = starts[row] + std::max(0, length);
        }
        return Layout{request.vector_of(rows), rows, starts[rows], 0, starts, starts + 1};
      });
}

Step offsets(const Field& field, const Steps& steps) {
  const int given = steps.slot(field["offsets"], Kind::numbers);
  const int values = steps.tensor(field["values"]);
  return layout_step([=, closed = field["closed"].flag()](Request& request, Tensor&) {
    const int64_t size = request[given].size(), count = request[values].size();
    const int64_t rows = size - (closed && size), *offsets = request[given].data<int64_t>();
    require(request[given].rank() == 1 && request[values].rank() == 1,
            "offsets and their values must be vectors");
    int64_t* starts = request.scratch.take<int64_t>(size + 1);
    for (int64_t i = 0; i < size; ++i) {
      starts[i] = std::clamp<int64_t>(offsets[i] + (offsets[i] < 0 ? count : 0), 0, count);
    }
    starts[size] = count;
    return Layout{request.vector_of(rows), rows, count, 0, starts, starts + 1};
  });
}

// Extends each hash of a row by each of its values in one more feature.
void cross_with(Request& request, const Entries& feature, Layout& layout, const int64_t*& hashes) {
  const Runs runs = feature.runs(request, Order::cut);
  const int64_t* values = runs.pick(request.scratch, request.keys(feature.ids));
  int64_t* starts = request.scratch.filled<int64_t>(runs.rows + 1, 0);
  for (int64_t row = 0; row < runs.rows; ++row) {
    const int64_t length = times(layout.end(row) - layout.start(row), runs.length(row));
    require(!__builtin_add_overflow(starts[row], length, starts + row + 1), "too many crosses");
  }
  int64_t *longer = request.scratch.take<int64_t>(starts[runs.rows]), *next = longer;
  for (int64_t row = 0; row < runs.rows; ++row) {
    for (int64_t i = layout.start(row); i < layout.end(row); ++i) {
      for (int64_t j = runs.starts[row]; j < runs.starts[row + 1]; ++j) {
        *next++ = extend_cross(hashes[i], values[j]);
      }
    }
  }
  layout = {layout.batch, layout.rows, next - longer, 0, starts, starts + 1};
  hashes = longer;
}

Step cross(const Field& field, const Steps& steps) {
  std::vector<Entries> features;
  for (const Field& feature : field["features"].items()) features.emplace_back(feature, steps);
  field.require(!features.empty(), "crosses nothing");
  return layout_step([=, key = field["key"].integer()](Request& request, Tensor& values) {
    const int64_t rows = request.layout(features[0].layout).rows;
    for (const Entries& feature : features) {
      require(request.layout(feature.layout).rows == rows,
              "crossed features have different batch sizes");
    }
    Layout layout{request.vector_of(rows), rows, rows, 1};
    const int64_t* hashes = request.scratch.filled(rows, key);
    for (const Entries& feature : features) cross_with(request, feature, layout, hashes);
    values = Tensor(Type::int64, hashes, request.vector_of(layout.count).sizes, 1);
    return layout;
  });
}

}  // namespace

Step read_layout(const Field& field, const Steps& steps) {
  if (field.is("Dense")) return dense(field, steps);
  if (field.is("Sparse")) return sparse(field, steps);
  if (field.is("Segments")) return segments(field, steps);
  if (field.is("Ragged")) return ragged(field, steps);
  if (field.is("Offsets")) return offsets(field, steps);
  if (field.is("Cross")) return cross(field, steps);
  return {};
}

}  // namespace opweld::columns
