// The steps that turn features into ids and flags, each over all entries at once. None can fail
// on a value, so they also run on the entries that a column then drops.
#include <charconv>

#include "core/columns/vocabulary.h"

namespace opweld::columns {
namespace {

// A number for each element of a slot of `T`s.
template <class T, class Compute>
Step for_each(int slot, Compute compute) {
  return {Kind::numbers, [=](Request& request) {
            const T* values = request[slot].data<T>();
            return request.generate(request[slot], [&](int64_t i) { return compute(values[i]); });
          }};
}

// Numbers, or one scalar for every entry.
class Operand {
 public:
  Operand(const Tensor& given, const Tensor& like)
      : data_(given.data<int64_t>()), mask_(given.rank() ? -1 : 0) {
    require(!mask_ || given.size() == like.size(), "a feature's values differ in number");
  }
  int64_t operator[](int64_t i) const { return data_[i & mask_]; }

 private:
  const int64_t* data_;
  int64_t mask_;
};

template <class Compute>
Step binary(int left, int right, Compute compute) {
  return {Kind::numbers, [=](Request& request) {
            const Tensor& like = request[request[left].rank() ? left : right];
            const Operand a(request[left], like), b(request[right], like);
            return request.generate(like, [&](int64_t i) { return compute(a[i], b[i]); });
          }};
}

Step select(int condition, int left, int right) {
  return {Kind::numbers, [=](Request& request) {
            const Tensor& like = request[condition];
            const Operand flags(like, like), a(request[left], like), b(request[right], like);
            return request.generate(like, [&](int64_t i) {
              const int64_t chosen = -int64_t{flags[i] != 0};
              return (a[i] & chosen) | (b[i] & ~chosen);
            });
          }};
}

// Python never asks for a divisor below one, which TensorFlow treats otherwise.
int64_t floor_mod(int64_t x, int64_t divisor) {
  if (divisor <= 0) fail("the plan divides by a number that is not positive");
  return x % divisor + (x % divisor < 0 ? divisor : 0);
}

Step apply(const Field& field, const Steps& steps) {
  const Word op = field["op"].text();
  const Field::Items operands = field["operands"].items();
  field.require(operands.size() == (op == "Int32"    ? 1
                                    : op == "Select" ? 3
                                                     : 2),
                "has bad operands");
  if (steps[steps.slot(operands[0])].kind == Kind::words) {
    const bool equal = field["op"].choice<bool>({"NotEqual", "Equal"});
    const int text = steps.slot(operands[0]);
    const std::string word = steps[steps.slot(operands[1], Kind::words)].word;
    if (word.empty()) return for_each<Word>(text, [=](Word x) { return x.empty() == equal; });
    return for_each<Word>(text, [=](Word x) { return (x == word) == equal; });
  }
  const int a = steps.slot(operands[0], Kind::numbers);
  if (op == "Int32") return for_each<int64_t>(a, [](int64_t x) { return int32_t(x); });
  const int b = steps.slot(operands[1], Kind::numbers);
  if (op == "Select") return select(a, b, steps.slot(operands[2], Kind::numbers));
  if (op == "AddV2") return binary(a, b, std::plus<uint64_t>());
  if (op == "Sub") return binary(a, b, std::minus<uint64_t>());
  if (op == "Mul") return binary(a, b, std::multiplies<uint64_t>());
  if (op == "FloorMod") return binary(a, b, floor_mod);
  if (op == "Minimum") return binary(a, b, [](int64_t x, int64_t y) { return x < y ? x : y; });
  if (op == "Maximum") return binary(a, b, [](int64_t x, int64_t y) { return x > y ? x : y; });
  if (op == "Equal") return binary(a, b, std::equal_to<int64_t>());
  if (op == "NotEqual") return binary(a, b, std::not_equal_to<int64_t>());
  if (op == "Less") return binary(a, b, std::less<int64_t>());
  if (op == "GreaterEqual") return binary(a, b, std::greater_equal<int64_t>());
  field["op"].refuse("is not known");
}

Step literal(int64_t number) {
  return {Kind::numbers, [=](Request&) { return Slot{Tensor(Type::int64, &number, nullptr, 0)}; }};
}

Step word(std::string text) {
  const auto run = [text](Request& request) {
    return Slot{Tensor(Type::text, request.scratch.filled<Word>(1, text), nullptr, 0)};
  };
  return {Kind::words, run, text};
}

// Like a framework's own cast, this leaves a float that does not fit to the CPU's conversion.
Step truncated(const Field& field, const Steps& steps) {
  const int slot = steps.slot(field["tensor"], Kind::reals);
  if (field["dtype"].choice<bool>({"int32", "int64"})) {
    return for_each<float>(slot, [](float x) { return static_cast<int64_t>(x); });
  }
  return for_each<float>(slot, [](float x) { return static_cast<int32_t>(x); });
}

// A binary search without branches. NaN lands in the last bucket.
Step buckets(const Field& field, const Steps& steps) {
  const auto bucket = [boundaries = field["boundaries"].reals()](float x) {
    int64_t first = 0, left = boundaries.size();
    for (; left > 1; left -= left / 2) first += x < boundaries[first + left / 2 - 1] ? 0 : left / 2;
    return first + (left && !(x < boundaries[first]));
  };
  const int slot = steps.slot(field["tensor"]);
  if (steps[slot].kind == Kind::reals) return for_each<float>(slot, bucket);
  return for_each<int64_t>(steps.slot(field["tensor"], Kind::numbers), bucket);
}

Step spread(const Field& field, const Steps& steps) {
  const int slot = steps.slot(field["ids"], Kind::numbers);
  const uint64_t width = field["width"].integer(1), stride = field["stride"].integer();
  return {Kind::numbers, [=](Request& request) {
            const int64_t* ids = request[slot].data<int64_t>();
            return request.generate(request[slot],
                                    [&](int64_t i) { return ids[i] + stride * (i % width); });
          }};
}

Step decimal(int slot) {
  return {Kind::words, [=](Request& request) {
            constexpr int kLongest = 20;
            const int64_t* numbers = request[slot].data<int64_t>();
            char* next = request.scratch.take<char>(times(request[slot].size(), kLongest));
            return request.generate<Word>(request[slot], [&](int64_t i) {
              char* start =
                  std::exchange(next, std::to_chars(next, next + kLongest, numbers[i]).ptr);
              return Word(start, next - start);
            });
          }};
}

Step find(const Field& field, const Steps& steps) {
  const Vocabulary known(field["vocabulary"]);
  const int slot = steps.slot(field["key"], known.has_words() ? Kind::words : Kind::numbers);
  return {Kind::numbers, [=, otherwise = field["default"].integer()](Request& request) {
            const int64_t* keys = request.keys(slot);
            const Word* words = known.has_words() ? request[slot].data<Word>() : nullptr;
            return request.generate(request[slot], [&](int64_t i) {
              return known.find(keys[i], words ? words[i] : Word(), otherwise);
            });
          }};
}

// The keys of a slot of words, or of a cross, modulo the number of buckets.
Step bucketed(const Field& field, int slot) {
  return {Kind::numbers, [=, bucket = Modulus(field["buckets"].integer(1))](Request& request) {
            const int64_t* keys = request.keys(slot);
            return request.generate(request[slot], [&](int64_t i) { return bucket(keys[i]); });
          }};
}

Step hash(const Field& field, const Steps& steps) {
  const int slot = steps.slot(field["text"], Kind::words);
  if (field["key"].is_none()) return bucketed(field, slot);
  const std::vector<int64_t> key = field["key"].integers();
  field["key"].require(key.size() == 2, "is not a pair");
  const Modulus bucket(field["buckets"].integer(1));
  return for_each<Word>(slot, [=](Word x) { return bucket(siphash(key[0], key[1], x)); });
}

}  // namespace

Step read_value(const Field& field, const Steps& steps) {
  if (field.is("Literal")) return literal(field["value"].integer());
  if (field.is("Word")) return word(std::string(field["value"].text()));
  if (field.is("Truncated")) return truncated(field, steps);
  if (field.is("Buckets")) return buckets(field, steps);
  if (field.is("Spread")) return spread(field, steps);
  if (field.is("Decimal")) return decimal(steps.slot(field["number"], Kind::numbers));
  if (field.is("Find")) return find(field, steps);
  if (field.is("Hash")) return hash(field, steps);
  if (field.is("CrossHash")) return bucketed(field, steps.slot(field["cross"], Kind::layout));
  return field.is("Apply") ? apply(field, steps) : Step{};
}

}  // namespace opweld::columns
