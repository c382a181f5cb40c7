// OpweldIndexedProduct: each candidate's matrix times its user's, which is read where it lies.
//
// A user's matrix is packed once for each run of that user's candidates, whose rows then go
// through it as one product.
#include "core/kernel.h"
#include "core/matmul.h"

namespace opweld::ranking {
namespace {

constexpr int kLetters = 26;
constexpr int kDepth = 'k' - 'a', kOfUser = 'm' - 'a', kRows = 'n' - 'a', kOfCandidate = 'p' - 'a';
// Fewer candidates than this are not worth packing a user's matrix on another thread.
constexpr int64_t kLeastInTask = 32;

// An operand by letter. Along a letter that it lacks, it has size 1 and stride 0.
struct Strided {
  float* data;
  int64_t size[kLetters], stride[kLetters] = {};

  Strided(const Tensor& tensor, const std::string& axes) : data(tensor.data<float>()) {
    require(tensor.rank() == int(axes.size()), "an operand of a product has the shape ",
            tensor.shape(), ", which is not of rank ", axes.size());
    for (int64_t& each : size) each = 1;
    for (int64_t axis = tensor.rank() - 1, step = 1; axis >= 0; --axis) {
      const int letter = axes[axis] - 'a';
      size[letter] = tensor.dims()[axis];
      stride[letter] = size[letter] == 1 ? 0 : step;
      step = times(step, size[letter]);
    }
  }

  bool is_dense_along(int letter) const { return stride[letter] <= 1; }
};

class IndexedProduct : public Kernel {
 public:
  explicit IndexedProduct(const Field& plan)
      : x_(plan["x"].text()),
        y_(plan["y"].text()),
        result_(plan["result"].text()),
        broadcasts_(plan["broadcasts"].flag()),
        lenient_(plan["lenient"].flag()) {
    const uint32_t x = letters_in(plan["x"]), y = letters_in(plan["y"]);
    const uint32_t result = letters_in(plan["result"]), shared = x & y & result;
    const uint32_t k = 1 << kDepth, m = 1 << kOfUser, p = 1 << kOfCandidate;
    plan.require((shared & 1 << kRows) && !(shared & (k | m | p)) &&
                     x == (shared | k | (result & m)) && y == (shared | k | (result & p)) &&
                     result == (shared | (x & m) | (y & p)),
                 "has axes that make no product");
    for (char letter : result_) {
      if (letter != 'n' && (shared >> (letter - 'a') & 1)) stacked_.push_back(letter - 'a');
    }
  }

  void run(Call& call) const override {
    const Strided x(call.input(0), x_), y(call.input(1), y_);
    const Tensor index = call.input(2);
    require(index.rank() == 1, "the users' index has the shape ", index.shape());
    require(x.size[kDepth] == y.size[kDepth], "a product's operands have the depths ",
            x.size[kDepth], " and ", y.size[kDepth]);
    Shape shape;
    for (char letter : result_) {
      const int at = letter - 'a';
      const int64_t a = at == kRows ? index.size() : x.size[at], b = y.size[at];
      const bool stretches = at == kOfUser || at == kOfCandidate || broadcasts_;
      if (a != b && !(stretches && (a == 1 || b == 1))) {
        fail("a product's operands have the sizes ", a, " and ", b, " on one axis");
      }
      shape.push_back(a == 1 ? b : a);
    }
    const int64_t* users = users_in(index, x.size[kRows], shape[result_.find('n')], call.scratch);
    const Tensor output = call.allocate<float>(0, shape);
    if (!output.size()) return;
    const Strided result(output, result_);
    if (!x.size[kDepth]) {
      for (int64_t i = 0; i < output.size(); ++i) result.data[i] = 0;
      return;
    }

    const int64_t rows = result.size[kRows];
    const Threads threads = call.threads_for(double(output.size()) * x.size[kDepth]);
    const int64_t share = round_up(ceil_div(rows, threads.count()), kLeastInTask);
    threads.run(ceil_div(rows, share), [&](int64_t task) {
      const int64_t first = task * share;
      run_rows(x, y, result, users, first, first + share < rows ? first + share : rows);
    });
  }

 private:
  static uint32_t letters_in(const Field& axes) {
    uint32_t letters = 0;
    for (char letter : axes.text()) {
      axes.require(letter >= 'a' && letter <= 'z' && !(letters >> (letter - 'a') & 1),
                   "must be distinct small letters");
      letters |= 1 << (letter - 'a');
    }
    return letters;
  }

  // The user of each of `rows` candidates.
  const int64_t* users_in(const Tensor& index, int64_t users, int64_t rows,
                          Scratch& scratch) const {
    const int64_t count = index.size();
    int64_t* found = scratch.take<int64_t>(rows > count ? rows : count);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t user =
          index.type() == Type::int32 ? index.data<int32_t>()[i] : index.data<int64_t>()[i];
      const bool valid = user >= 0 && user < users;
      if (!valid && !(lenient_ && users)) fail("user ", user, " is not in [0, ", users, ")");
      found[i] = valid ? user : 0;
    }
    for (int64_t i = count; i < rows; ++i) found[i] = found[0];
    return found;
  }

  void run_rows(const Strided& x, const Strided& y, const Strided& result, const int64_t* users,
                int64_t first, int64_t end) const {
    PackedMatrix matrix(x.size[kDepth], x.size[kOfUser]);
    Scratch scratch;
    const bool in_place = y.is_dense_along(kDepth) && result.is_dense_along(kOfUser);
    float* const buffer = scratch.take<float>(
        in_place ? 0 : times(y.size[kOfCandidate], matrix.depth() + matrix.columns()));
    int64_t stacks = 1;
    for (int letter : stacked_) stacks *= result.size[letter];
    for (int64_t row = first, next; row < end; row = next) {
      for (next = row + 1; next < end && users[next] == users[row];) ++next;
      for (int64_t stack = 0; stack < stacks; ++stack) {
        const auto start = [&](const Strided& of, int64_t at) {
          float* data = of.data + at * of.stride[kRows];
          int64_t rest = stack;
          for (int letter : stacked_) {
            data += rest % result.size[letter] * of.stride[letter];
            rest /= result.size[letter];
          }
          return data;
        };
        pack(x, start(x, users[row]), matrix);
        if (in_place) {
          multiply_in_place(y, start(y, row), next - row, matrix, result, start(result, row));
          continue;
        }
        for (int64_t at = row; at < next; ++at) {
          multiply_through(buffer, y, start(y, at), matrix, result, start(result, at));
        }
      }
    }
  }

  static void pack(const Strided& x, const float* from, PackedMatrix& matrix) {
    if (x.is_dense_along(kOfUser)) return matrix.pack({from, x.stride[kDepth]});
    if (x.is_dense_along(kDepth)) return matrix.pack_transposed({from, x.stride[kOfUser]});
    for (int64_t k = 0; k < matrix.depth(); ++k) {
      for (int64_t m = 0; m < matrix.columns(); ++m) {
        *matrix.at(k, m) = from[k * x.stride[kDepth] + m * x.stride[kOfUser]];
      }
    }
  }

  static void multiply_rows(ConstRows left, int64_t rows, const PackedMatrix& matrix, Rows result) {
    dispatch(active_isa(), [&](auto isa) { multiply<isa>(left, rows, matrix, {}, result); });
  }

  // The rows of each product are whichever there are more of: candidates, or rows of a candidate.
  static void multiply_in_place(const Strided& y, const float* from, int64_t candidates,
                                const PackedMatrix& matrix, const Strided& result, float* to) {
    const int64_t each = y.size[kOfCandidate];
    const bool across = candidates > each;
    const int inner = across ? kRows : kOfCandidate, outer = across ? kOfCandidate : kRows;
    for (int64_t i = 0; i < (across ? each : candidates); ++i) {
      multiply_rows({from + i * y.stride[outer], y.stride[inner]}, across ? candidates : each,
                    matrix, {to + i * result.stride[outer], result.stride[inner]});
    }
  }

  // One candidate, whose operand or result is laid out the other way round.
  static void multiply_through(float* buffer, const Strided& y, const float* from,
                               const PackedMatrix& matrix, const Strided& result, float* to) {
    const int64_t rows = y.size[kOfCandidate], depth = matrix.depth(), columns = matrix.columns();
    const Rows left{buffer, depth}, product{buffer + rows * depth, columns};
    for (int64_t p = 0; p < rows; ++p) {
      for (int64_t k = 0; k < depth; ++k) {
        left[p][k] = from[p * y.stride[kOfCandidate] + k * y.stride[kDepth]];
      }
    }
    multiply_rows(left, rows, matrix, product);
    for (int64_t p = 0; p < rows; ++p) {
      for (int64_t m = 0; m < columns; ++m) {
        to[p * result.stride[kOfCandidate] + m * result.stride[kOfUser]] = product[p][m];
      }
    }
  }

  const std::string x_, y_, result_;
  const bool broadcasts_, lenient_;
  // The letters besides "n" that all three have.
  std::vector<int> stacked_;
};

const Offer<IndexedProduct> indexed_product_op("OpweldIndexedProduct");

}  // namespace
}  // namespace opweld::ranking
