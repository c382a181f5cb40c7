// What one columns op computes. Steps turn the features into ids, once for all the tables that use
// them. Each output is then a group of parts, side by side or summed.
#pragma once

#include <optional>

#include "core/columns/lookup.h"

namespace opweld::columns {

class Plan {
 public:
  using Allocate = std::function<float*(int output, const std::vector<int64_t>& shape)>;

  explicit Plan(Script script);

  int output_count() const { return groups_.size(); }
  // Throws std::invalid_argument for a request that the original graph would reject.
  void run(Isa isa, Request& request, const Allocate& allocate) const;

 private:
  // A column, or else a float input. In a sum, that may be multiplied by `matrix` first.
  struct Part {
    int64_t width;
    std::optional<Lookup> lookup;
    int64_t input = -1;
    std::vector<float> matrix;
  };

  // An output has `batch_rank` dimensions that all its parts agree on, and then `tail`.
  struct Group {
    bool summed;
    int64_t batch_rank;
    std::vector<int64_t> tail;
    std::vector<float> bias;
    std::vector<Part> parts;
    int64_t width;
  };

  static Part read_part(Script& script);
  static Group read_group(Script& script);
  static Bags gather(const Group& group, const Part& part, Request& request);
  static void write(Isa isa, const Group& group, const Part& part, const Bags& bags, int64_t rows,
                    Request& request, Destination to);

  std::vector<Step> steps_;
  std::vector<Group> groups_;
};

}  // namespace opweld::columns
