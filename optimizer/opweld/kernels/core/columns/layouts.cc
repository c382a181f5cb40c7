#include "core/columns/layouts.h"

#include "core/columns/hashing.h"

namespace opweld::columns {
namespace {

Step dense(Script& script) {
  const int64_t index = script.integer(), batch_rank = script.at_least(1);
  return [=](Request& request) {
    const Input& input = request.input(index);
    check(batch_rank <= input.rank, "a feature has too few dimensions");
    const int64_t rows = product_of(input.dims, batch_rank);
    const int64_t per_row = product_of(input.dims + batch_rank, input.rank - batch_rank);
    return Slot{{}, {input.dims, int(batch_rank), rows, input.size, nullptr, per_row}};
  };
}

// What SparseToDense demands.
void validate(const int64_t* indices, int64_t count, const int64_t* dims, int64_t rank) {
  for (const int64_t* index = indices; index < indices + count * rank; index += rank) {
    for (int64_t axis = 0; axis < rank; ++axis) {
      if (outside(index[axis], dims[axis])) reject_range("sparse index", index[axis], dims[axis]);
    }
    check(
        index == indices || std::lexicographical_compare(index - rank, index, index, index + rank),
        "sparse indices are repeated or out of order");
  }
}

int64_t* first_column(Request& request, const int64_t* matrix, int64_t count, int64_t width) {
  int64_t* column = request.scratch.take<int64_t>(count);
  for (int64_t i = 0; i < count; ++i) column[i] = matrix[i * width];
  return column;
}

// The rows after a SparseReshape to a matrix, which looks only at each entry's flat position.
int64_t* reshaped_rows(Request& request, const int64_t* indices, int64_t count, const int64_t* dims,
                       int64_t rank, int64_t row_size) {
  check(!count || row_size, "a sparse feature has entries, but an empty shape");
  int64_t* rows = request.scratch.take<int64_t>(count);
  for (int64_t i = 0; i < count; ++i) {
    uint64_t flat = 0;
    for (int64_t axis = 0; axis < rank; ++axis) flat = flat * dims[axis] + indices[i * rank + axis];
    rows[i] = static_cast<int64_t>(flat) / row_size;
  }
  return rows;
}

Step sparse(Script& script) {
  const int64_t index = script.integer(), shape = script.integer(), batch_rank = script.at_least(1);
  return [=, validated = script.flag()](Request& request) {
    const Input& input = request.input(index);
    const int64_t rank = request.input(shape).size;
    check(input.rank == 2 && request.input(shape).rank == 1 && input.dims[1] == rank &&
              batch_rank <= rank,
          "a sparse feature's indices do not fit its shape");
    const int64_t *indices = request.integers(index), *dims = request.integers(shape);
    const int64_t count = input.dims[0], rows = product_of(dims, batch_rank);
    const int64_t row_size = product_of(dims + batch_rank, rank - batch_rank);
    times(rows, row_size);
    if (validated) validate(indices, count, dims, rank);
    const int64_t* row_of = rank == 2 && batch_rank == 1
                                ? first_column(request, indices, count, rank)
                                : reshaped_rows(request, indices, count, dims, rank, row_size);
    return Slot{{}, {dims, int(batch_rank), rows, count, row_of}};
  };
}

// Row numbers are a vector, or the first column of a matrix.
Step segments(Script& script) {
  const int64_t index = script.integer(), limit = script.integer();
  return [=](Request& request) {
    const Input& input = request.input(index);
    check(input.rank == 1 || (input.rank == 2 && input.dims[1] > 0),
          "row numbers have a bad shape");
    const int64_t count = input.dims[0];
    const int64_t* row_of =
        first_column(request, request.integers(index), count, input.rank == 2 ? input.dims[1] : 1);
    if (limit < 0) return Slot{{}, {nullptr, 1, Layout::kUnknown, count, row_of}};
    check(request.input(limit).size == 1, "the number of rows is not a scalar");
    const int64_t* rows = request.integers(limit);
    return Slot{{}, {rows, 1, product_of(rows, 1), count, row_of}};
  };
}

Step ragged(Script& script) {
  return [index = script.integer()](Request& request) {
    const int64_t rows = request.input(index).size - 1;
    check(request.input(index).rank == 1 && rows >= 0, "row splits are not a vector, or are empty");
    const int64_t* splits = request.integers(index);
    // TensorFlow repeats each row's number by an int32.
    const auto length = [&](int64_t row) {
      return std::max(0, static_cast<int32_t>(uint64_t(splits[row + 1]) - splits[row]));
    };
    int64_t count = 0;
    for (int64_t row = 0; row < rows; ++row) count += length(row);
    int64_t* row_of = request.scratch.take<int64_t>(count);
    int64_t* next = row_of;
    for (int64_t row = 0; row < rows; ++row) next = std::fill_n(next, length(row), row);
    return Slot{{}, {request.scratch.filled(1, rows), 1, rows, count, row_of}};
  };
}

struct Crossed {
  int64_t layout, values, keep;
};

// A feature's values row by row: those of row r are from `starts[r]` to `starts[r + 1]`.
struct Runs {
  int64_t *starts, *values;

  int64_t length(int64_t row) const { return starts[row + 1] - starts[row]; }
};

// Like SparseCross, this stops at the first entry that is out of order.
Runs runs_of(Request& request, const Crossed& feature, int64_t rows) {
  const Layout& layout = request.layout(feature.layout);
  check(layout.rows == rows, "crossed features have different batch sizes");
  check(request.values(feature.values).count == layout.count,
        "a sparse feature has more or fewer values than indices");
  const int64_t* values = request.values(feature.values).number_data();
  const int64_t* keep = request.flags(feature.keep, layout.count);
  Runs runs{request.scratch.take<int64_t>(rows + 1), request.scratch.take<int64_t>(layout.count)};
  int64_t entry = 0, kept = 0;
  for (int64_t row = 0; row < rows; ++row) {
    runs.starts[row] = kept;
    for (; entry < layout.count && layout.row(entry) == row; ++entry) {
      if (!keep || keep[entry]) runs.values[kept++] = values[entry];
    }
  }
  runs.starts[rows] = kept;
  return runs;
}

int64_t combinations(const std::vector<Runs>& features, int64_t row) {
  int64_t count = 1;
  for (const Runs& feature : features) count = times(count, feature.length(row));
  return count;
}

// Expands one hash into a row's combinations, in place and from the back, a feature at a time.
void hash_combinations(const std::vector<Runs>& features, int64_t row, uint64_t key,
                       int64_t* hashes) {
  hashes[0] = key;
  int64_t count = 1;
  for (const Runs& feature : features) {
    const int64_t length = feature.length(row);
    const int64_t* values = feature.values + feature.starts[row];
    for (int64_t i = count - 1; i >= 0; --i) {
      const uint64_t prefix = hashes[i];
      for (int64_t j = 0; j < length; ++j) hashes[i * length + j] = extend_cross(prefix, values[j]);
    }
    count *= length;
  }
}

// Gives both a layout and its values: a hash for each combination of a row's features.
Step cross(Script& script) {
  const uint64_t key = script.integer();
  const auto crossed =
      script.list([&] { return Crossed{script.integer(), script.integer(), script.integer()}; });
  check(!crossed.empty(), "the plan crosses nothing");
  return [=](Request& request) {
    const int64_t rows = request.layout(crossed[0].layout).rows;
    if (outside(rows, int64_t{1} << 40)) reject("a size is invalid");
    std::vector<Runs> features;
    for (const Crossed& feature : crossed) features.push_back(runs_of(request, feature, rows));
    int64_t count = 0;
    for (int64_t row = 0; row < rows; ++row) {
      check(!__builtin_add_overflow(count, combinations(features, row), &count),
            "too many crosses");
    }
    int64_t* hashes = request.scratch.take<int64_t>(count);
    int64_t* row_of = request.scratch.take<int64_t>(count);
    for (int64_t row = 0, next = 0; row < rows; ++row) {
      const int64_t length = combinations(features, row);
      if (length) hash_combinations(features, row, key, hashes + next);
      std::fill_n(row_of + next, length, row);
      next += length;
    }
    const int64_t* batch = request.scratch.filled(1, rows);
    return Slot{{Values::numbers, hashes, count}, {batch, 1, rows, count, row_of}};
  };
}

}  // namespace

Step read_layout_step(const std::string& name, Script& script) {
  if (name == "dense") return dense(script);
  if (name == "sparse") return sparse(script);
  if (name == "segments") return segments(script);
  if (name == "ragged") return ragged(script);
  if (name == "cross") return cross(script);
  return {};
}

}  // namespace opweld::columns
