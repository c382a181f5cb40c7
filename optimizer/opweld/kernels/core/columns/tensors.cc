// The op's inputs, and the steps that rearrange or convert whole tensors.
#include <cstring>

#include "core/columns/steps.h"

namespace opweld::columns {
namespace {

template <class From, class To>
Slot converted(Request& request, const Tensor& given) {
  return request.generate<To>(given,
                              [values = given.data<From>()](int64_t i) { return values[i]; });
}

Step feature(const Field& field) {
  constexpr std::pair<Type, Kind> kTypes[] = {{Type::int32, Kind::numbers},
                                              {Type::int64, Kind::numbers},
                                              {Type::boolean, Kind::numbers},
                                              {Type::float32, Kind::reals},
                                              {Type::text, Kind::words}};
  const auto known =
      kTypes[field["dtype"].choice<int>({"int32", "int64", "bool", "float32", "string"})];
  return {known.second, [type = known.first, index = field["tensor"].integer(0)](Request& request) {
            const Tensor given = request.call.input(index);
            if (given.type() != type) fail("input ", index, " is not ", name_of(type));
            if (type == Type::int32) return converted<int32_t, int64_t>(request, given);
            return type == Type::boolean ? converted<bool, int64_t>(request, given) : Slot{given};
          }};
}

Step view(const Field& field, const Steps& steps) {
  const int slot = steps.tensor(field["tensor"]);
  return {steps[slot].kind, [slot, moves = Moves(field["moves"])](Request& request) {
            const Dims dims = moves(request.scratch, dims_of(request[slot]));
            return Slot{Tensor(request[slot].type(), request[slot].bytes(), dims.sizes, dims.rank)};
          }};
}

// Copies `count` runs of `size` bytes that are `stride` apart. The usual sizes need no call.
void copy_runs(const char* from, int64_t stride, int64_t count, int64_t size, char* to) {
  const auto copy = [&](auto known) {
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * known, from + i * stride, known);
  };
  if (size == 4) return copy(std::integral_constant<int64_t, 4>());
  if (size == 8) return copy(std::integral_constant<int64_t, 8>());
  if (size == 16) return copy(std::integral_constant<int64_t, 16>());
  copy(size);
}

Step slice(const Field& field, const Steps& steps) {
  const int slot = steps.tensor(field["tensor"]);
  const int64_t given_axis = field["axis"].integer(-64, 64);
  const int64_t start = field["start"].is_none() ? 0 : field["start"].integer();
  const int64_t stop = field["stop"].is_none() ? INT64_MAX : field["stop"].integer();
  return {steps[slot].kind, [=](Request& request) {
            const Tensor& given = request[slot];
            const int axis = dims_of(given).axis(given_axis);
            const int64_t size = given.dim(axis);
            const auto place = [=](int64_t at) {
              return std::clamp<int64_t>(at < 0 ? at + size : at, 0, size);
            };
            const int64_t length = std::max<int64_t>(0, place(stop) - place(start));
            const Dims dims = dims_of(given).spliced(request.scratch, axis, 1, &length, 1);
            char* result = request.scratch.take<char>(dims.size() * size_of(given.type()));
            if (dims.size()) {
              const int64_t outer = product_of(dims.sizes, axis);
              const int64_t unit = given.size() / outer / size * size_of(given.type());
              const char* first = static_cast<const char*>(given.bytes()) + place(start) * unit;
              copy_runs(first, size * unit, outer, length * unit, result);
            }
            return Slot{Tensor(given.type(), result, dims.sizes, dims.rank)};
          }};
}

Step real(int slot) {
  return {Kind::reals,
          [slot](Request& request) { return converted<int64_t, float>(request, request[slot]); }};
}

}  // namespace

Step read_tensor(const Field& field, const Steps& steps) {
  if (field.is("Feature")) return feature(field);
  if (field.is("View")) return view(field, steps);
  if (field.is("Slice")) return slice(field, steps);
  if (field.is("Real")) return real(steps.slot(field["number"], Kind::numbers));
  return {};
}

}  // namespace opweld::columns
