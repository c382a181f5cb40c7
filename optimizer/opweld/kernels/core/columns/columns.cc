// The columns op. Its steps turn the features into ids, once for all the tables that use them.
// Each output is then a group of parts, side by side or summed.
#include <optional>

#include "core/columns/lookup.h"

namespace opweld::columns {
namespace {

// A column, or else floats, which may be multiplied by `matrix_`.
class Part {
 public:
  Part(const Field& part, const Steps& steps, bool is_added) : moves_(part["moves"]) {
    const Field& value = part["value"];
    if (value.is("Column")) {
      lookup_.emplace(value, steps);
      return;
    }
    floats_ = steps.slot(value["tensor"], Kind::reals);
    earlier_moves_.emplace(value["moves"]);
    matrix_ = value["matrix"].reals();
    units_ = value["units"].integer(!matrix_.empty(), matrix_.size());
    value.require(!units_ || (is_added && matrix_.size() % units_ == 0), "has a bad matrix");
  }

  Dims dims(Request& request) const {
    if (lookup_) return moves_(request.scratch, lookup_->dims(request));
    const Dims given = (*earlier_moves_)(request.scratch, dims_of(request[floats_]));
    if (units_ && (given.rank != 2 || given.sizes[1] != depth())) {
      fail("a feature of shape ", given.shape(), " does not fit its ", depth(), " weights");
    }
    return moves_(request.scratch,
                  units_ ? given.spliced(request.scratch, 1, 1, &units_, 1) : given);
  }

  Bags gather(Request& request) const { return lookup_ ? lookup_->gather(request) : Bags{}; }

  // All its floats, as `rows` rows of `width`.
  void write(Request& request, const Bags& bags, int64_t rows, int64_t width, bool add,
             Destination to) const {
    if (lookup_ && (width == lookup_->width() || width == to.stride)) {
      return lookup_->write(request, bags, add,
                            {to.data, width == to.stride ? lookup_->width() : to.stride});
    }
    float* floats = lookup_ || units_ ? request.scratch.take<float>(rows * width)
                                      : request[floats_].data<float>();
    if (lookup_) lookup_->write(request, bags, false, {floats, lookup_->width()});
    if (units_) multiply(request[floats_].data<float>(), rows * width / units_, floats);
    write_matrix(floats, rows, width, add, to);
  }

 private:
  int64_t depth() const { return matrix_.size() / units_; }

  void multiply(const float* x, int64_t rows, float* product) const {
    for (int64_t k = 0, depth = this->depth(); k < depth; ++k) {
      for (int64_t j = 0; j < units_; ++j) {
        const float factor = matrix_[k * units_ + j];
        for (int64_t i = 0; i < rows; ++i) {
          float& total = product[i * units_ + j];
          total = x[i * depth + k] * factor + (k ? total : 0);
        }
      }
    }
  }

  Moves moves_;
  std::optional<Lookup> lookup_;
  std::optional<Moves> earlier_moves_;
  int floats_ = -1;
  int64_t units_ = 0;
  std::vector<float> matrix_;
};

// What joining a group's shapes has found: the size of each part, and the rows that they share.
struct Sizes {
  int64_t* of_part;
  int64_t rows = -1;
};

// The shape of a group, or of a group within it.
class Join {
 public:
  Join(const Field& group, const Steps& steps, std::vector<Part>& parts)
      : op_(group["join"].choice<Op>({"concat", "stack", "add"})),
        axis_(group["axis"].integer(-64, 64)),
        moves_(group["moves"]),
        bias_(group["bias"].reals()) {
    for (const Field& member : group["members"].items()) {
      if (member.is("Group")) {
        members_.push_back(-1);
        inner_.emplace_back(member, steps, parts);
        member.require(!adds() && !inner_.back().adds(), "is a sum within a group, or in a sum");
      } else {
        members_.push_back(parts.size());
        parts.emplace_back(member, steps, adds());
      }
    }
    group.require(!members_.empty() && (adds() || bias_.empty()), "is empty, or has a stray bias");
  }

  bool adds() const { return op_ == Op::add; }
  const std::vector<float>& bias() const { return bias_; }

  Dims dims(Request& request, const std::vector<Part>& parts, Sizes& sizes) const {
    Dims first;
    int axis = -1;
    int64_t joined = 0;
    auto inner = inner_.begin();
    for (const int& at : members_) {
      const Dims next = at < 0 ? inner++->dims(request, parts, sizes) : parts[at].dims(request);
      if (at >= 0) sizes.of_part[at] = next.size();
      if (&at == members_.data()) first = next, axis = adds() ? -1 : first.axis(axis_, stacks());
      bool fits = next.rank == first.rank;
      for (int i = 0; fits && i < first.rank; ++i) {
        fits = next.sizes[i] == first.sizes[i] || (i == axis && !stacks());
      }
      if (!fits) fail("columns of shapes ", first.shape(), " and ", next.shape(), " do not fit");
      require(!__builtin_add_overflow(joined, op_ == Op::concat ? next.sizes[axis] : 1, &joined),
              "a size is invalid");
    }
    if (adds()) return moves_(request.scratch, first);
    const int64_t rows = product_of(first.sizes, axis);
    require(sizes.rows < 0 || sizes.rows == rows, "the features do not have the declared shapes");
    sizes.rows = rows;
    return moves_(request.scratch, first.spliced(request.scratch, axis, !stacks(), &joined, 1));
  }

 private:
  enum class Op { concat, stack, add };
  bool stacks() const { return op_ == Op::stack; }

  Op op_;
  int64_t axis_;
  Moves moves_;
  std::vector<float> bias_;
  // The position of a part, or -1 for the next of `inner_`.
  std::vector<int> members_;
  std::vector<Join> inner_;
};

class Group {
 public:
  Group(const Field& group, const Steps& steps) : join_(group, steps, parts_) {}

  void write(Request& request, int output) const {
    const int count = parts_.size();
    Sizes sizes{request.scratch.take<int64_t>(count)};
    const Shape shape = join_.dims(request, parts_, sizes).shape();
    const Tensor result = request.call.allocate<float>(output, shape);
    // All rows are found before any is read, so that the columns wait for memory together.
    Bags* bags = request.scratch.take<Bags>(count);
    for (int i = 0; i < count; ++i) bags[i] = parts_[i].gather(request);
    if (!result.size()) return;

    const int64_t rows = join_.adds() ? 1 : sizes.rows;
    Destination to{result.data<float>(), result.size() / rows};
    for (int i = 0; i < count; ++i) {
      const int64_t width = sizes.of_part[i] / rows;
      if (width) parts_[i].write(request, bags[i], rows, width, join_.adds() && i, to);
      if (!join_.adds()) to.data += width;
    }
    const std::vector<float>& bias = join_.bias();
    for (size_t j = 0; j < bias.size(); ++j) {
      for (int64_t i = j; i < result.size(); i += bias.size()) to.data[i] += bias[j];
    }
  }

 private:
  std::vector<Part> parts_;
  Join join_;
};

class Columns : public Kernel {
 public:
  explicit Columns(const Field& plan) : steps_(plan["steps"]) {
    for (const Field& group : plan["outputs"].items()) groups_.emplace_back(group, steps_);
  }

  void run(Call& call) const override {
    require(call.output_count() == int(groups_.size()), "the plan has another number of outputs");
    Request request = steps_.run(call);
    for (size_t output = 0; output < groups_.size(); ++output)
      groups_[output].write(request, output);
  }

 private:
  Steps steps_;
  std::vector<Group> groups_;
};

const Offer<Columns> columns_op("OpweldColumns2");

}  // namespace
}  // namespace opweld::columns
