// The ops that hash one string for each row. An empty string is a missing value.
#include <algorithm>

#include "core/columns/hashing.h"
#include "tensorflow/kunpeng/table.h"

namespace opweld::kunpeng {
namespace {

Tensor strings_of(Context& context) {
  Tensor strings = context.input(0);
  if (strings.rank() != 1) fail("the strings must be a vector, but have shape ", strings.shape());
  return strings;
}

// What SparseFillEmptyRows gives for the hashed strings, and then their dense shape.
class HashAndFill {
 public:
  explicit HashAndFill(const Attrs& attrs) : bucket_of_(attrs.integer("num_buckets")) {}

  void compute(Context& context) const {
    const Tensor strings = strings_of(context);
    const std::string_view* texts = strings.data<std::string_view>();
    const int64_t rows = strings.size();
    int64_t* indices = context.allocate<int64_t>(0, {rows, 2}).data<int64_t>();
    int64_t* ids = context.allocate<int64_t>(1, {rows}).data<int64_t>();
    bool* empty = context.allocate<bool>(2, {rows}).data<bool>();
    int64_t* dense_shape = context.allocate<int64_t>(3, {2}).data<int64_t>();
    for (int64_t row = 0; row < rows; ++row) {
      const std::string_view text = texts[row];
      indices[2 * row] = row;
      indices[2 * row + 1] = 0;
      empty[row] = text.empty();
      ids[row] = text.empty() ? 0 : bucket_of_(columns::fingerprint(text));
    }
    dense_shape[0] = rows;
    dense_shape[1] = 1;
  }

 private:
  columns::Modulus bucket_of_;
};

class HashAndGather {
 public:
  explicit HashAndGather(const Attrs& attrs) : bucket_of_(attrs.integer("num_buckets")) {}

  void compute(Context& context) const {
    const Tensor strings = strings_of(context);
    const std::string_view* texts = strings.data<std::string_view>();
    const Table table(context, 1);
    const int64_t rows = strings.size(), width = table.width();
    float* result = context.allocate<float>(0, {rows, width}).data<float>();
    for (int64_t row = 0; row < rows; ++row, result += width) {
      const std::string_view text = texts[row];
      if (text.empty()) {
        std::fill_n(result, width, 0);
      } else {
        std::copy_n(table.row(bucket_of_(columns::fingerprint(text))), width, result);
      }
    }
  }

 private:
  columns::Modulus bucket_of_;
};

// The sum and the mean of one row are the same, so the combiner is only checked.
class HashAndCombine : public HashAndGather {
 public:
  explicit HashAndCombine(const Attrs& attrs) : HashAndGather(attrs) { is_mean(attrs); }
};

const Registration<HashAndFill> sparse_embedding_op(
    {"KPFusedSparseEmbedding",
     {"strings: string"},
     {"output_indices: int64", "output_values: int64", "empty_row_indicator: bool",
      "output_shape: int64"},
     {"num_buckets: int >= 1"}});

const Registration<HashAndGather> dnn_embedding_op({"KPFusedDnnEmbeddingWithHashBucket",
                                                    {"strings: string", "table: float"},
                                                    {"output: float"},
                                                    {"num_buckets: int >= 1"}});

Registration<HashAndCombine> register_combining(const char* name) {
  return Registration<HashAndCombine>(
      {name,
       {"strings: string", "table: T_weight"},
       {"output: float"},
       {"num_buckets: int >= 1", "combiner: int", "T_weight: {resource, float}"}});
}

const auto embedding_op = register_combining("KPFusedEmbeddingWithHashBucket");
const auto lookup_op = register_combining("KPLookupEmbeddingByHash");

}  // namespace
}  // namespace opweld::kunpeng
