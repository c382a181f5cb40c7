// `safe_embedding_lookup_sparse` without weights: negative ids are pruned, empty rows are zeros.
#include <algorithm>
#include <vector>

#include "tensorflow/kunpeng/table.h"

namespace opweld::kunpeng {
namespace {

// A sparse tensor, seen as the matrix whose columns are its last axis.
class Rows {
 public:
  Rows(const Tensor& dense_shape, const Tensor& indices, int64_t entries)
      : dims_(dense_shape.data<int64_t>()),
        indices_(indices.data<int64_t>()),
        rank_(dense_shape.size()) {
    // Like the pruning that this op replaces, it overlooks surplus indices.
    if (dense_shape.rank() != 1 || rank_ < 2 || indices.rank() != 2 || indices.dim(0) < entries ||
        indices.dim(1) != rank_) {
      fail("indices of shape ", indices.shape(), " do not fit ", entries,
           " ids and a dense shape of shape ", dense_shape.shape());
    }
    int64_t size = 1;
    for (int64_t axis = 0; axis < rank_; ++axis) {
      count_ = size;
      require(dims_[axis] >= 0 && !__builtin_mul_overflow(size, dims_[axis], &size),
              "the dense shape is invalid");
    }
    require(size || !entries, "there are ids, but the dense shape is empty");
  }

  int64_t count() const { return count_; }

  int64_t of(int64_t entry) const {
    const int64_t* index = indices_ + entry * rank_;
    const int64_t row = rank_ == 2 ? index[0] : flat_position(index) / dims_[rank_ - 1];
    if (row < 0 || row >= count_) fail("row ", row, " is not in [0, ", count_, ")");
    return row;
  }

 private:
  int64_t flat_position(const int64_t* index) const {
    uint64_t position = 0;
    for (int64_t axis = 0; axis < rank_; ++axis) position = position * dims_[axis] + index[axis];
    return position;
  }

  const int64_t *dims_, *indices_;
  int64_t rank_, count_ = 0;
};

class Embedding {
 public:
  explicit Embedding(const Attrs& attrs) : mean_(is_mean(attrs)) {}

  void compute(Context& context) const {
    const Table table(context, 0);
    const Tensor ids = context.input(1), dense_shape = context.input(2), indices = context.input(3);
    if (ids.rank() != 1) fail("the ids must be a vector, but have shape ", ids.shape());
    const int64_t* id_of = ids.data<int64_t>();
    const int64_t entries = ids.size(), width = table.width();
    const Rows rows(dense_shape, indices, entries);
    float* result = context.allocate<float>(0, {rows.count(), width}).data<float>();
    std::fill_n(result, rows.count() * width, 0);
    std::vector<int64_t> lengths(rows.count());
    for (int64_t entry = 0; entry < entries; ++entry) {
      if (id_of[entry] < 0) continue;
      const int64_t row = rows.of(entry);
      const float* vector = table.row(id_of[entry]);
      for (int64_t i = 0; i < width; ++i) result[row * width + i] += vector[i];
      ++lengths[row];
    }
    for (int64_t row = 0; mean_ && row < rows.count(); ++row) {
      for (int64_t i = 0; lengths[row] > 1 && i < width; ++i) {
        result[row * width + i] /= lengths[row];
      }
    }
  }

 private:
  bool mean_;
};

const Registration<Embedding> embedding_op({"KPFusedEmbedding",
                                            {"table: T_weight", "ids: int64", "dense_shape: int64",
                                             "indices: int64"},
                                            {"output: float"},
                                            {"combiner: int", "T_weight: {resource, float}"}});

}  // namespace
}  // namespace opweld::kunpeng
