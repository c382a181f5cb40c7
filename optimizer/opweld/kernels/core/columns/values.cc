#include "core/columns/values.h"

#include <charconv>

#include "core/columns/hashing.h"
#include "core/columns/vocabulary.h"

namespace opweld::columns {
namespace {

template <class Compute>
Slot generate(Request& request, int64_t count, Compute compute) {
  int64_t* result = request.scratch.take<int64_t>(count);
  for (int64_t i = 0; i < count; ++i) result[i] = compute(i);
  return {{Values::numbers, result, count}};
}

template <class Compute>
Step for_numbers(int64_t operand, Compute compute) {
  return [=](Request& request) {
    const Values& values = request.values(operand);
    const int64_t* numbers = values.number_data();
    return generate(request, values.count, [&](int64_t i) { return compute(numbers[i]); });
  };
}

template <class Compute>
Step for_words(int64_t operand, Compute compute) {
  return [=](Request& request) {
    const Values& values = request.values(operand);
    const std::string_view* words = values.word_data();
    return generate(request, values.count, [&](int64_t i) { return compute(words[i]); });
  };
}

// Numbers, or one literal for every entry.
class Operand {
 public:
  Operand(const Values& values, int64_t count)
      : data_(static_cast<const int64_t*>(values.data)),
        mask_(values.kind == Values::literal ? 0 : -1) {
    check(!mask_ || (values.kind == Values::numbers && values.count == count),
          "a feature's values differ in number");
  }
  int64_t operator[](int64_t i) const { return data_[i & mask_]; }

 private:
  const int64_t* data_;
  int64_t mask_;
};

template <class Compute>
Step binary(Script& script, Compute compute) {
  const int64_t left = script.integer(), right = script.integer();
  return [=](Request& request) {
    const int64_t count = std::max(request.values(left).count, request.values(right).count);
    const Operand a(request.values(left), count), b(request.values(right), count);
    return generate(request, count, [&](int64_t i) { return compute(a[i], b[i]); });
  };
}

Step select(Script& script) {
  const int64_t condition = script.integer(), left = script.integer(), right = script.integer();
  return [=](Request& request) {
    const int64_t count = request.values(condition).count;
    const int64_t* flags = request.values(condition).number_data();
    const Operand a(request.values(left), count), b(request.values(right), count);
    return generate(request, count, [&](int64_t i) {
      const int64_t chosen = -int64_t{flags[i] != 0};
      return (a[i] & chosen) | (b[i] & ~chosen);
    });
  };
}

Step literal(Script& script) {
  return [value = script.integer()](Request&) { return Slot{{Values::literal, &value, 0}}; };
}

Step feature(Script& script) {
  return [index = script.integer()](Request& request) {
    const Input& input = request.input(index);
    if (input.type == Type::text) return Slot{{Values::words, input.data, input.size}};
    return Slot{{Values::numbers, request.integers(index), input.size}};
  };
}

// Like TensorFlow's Cast, this leaves a float that does not fit to the CPU's own conversion.
template <class Integer>
Step truncate(Script& script) {
  return [index = script.integer()](Request& request) {
    const float* reals = request.input(index).reals();
    return generate(request, request.input(index).size,
                    [&](int64_t i) { return static_cast<Integer>(reals[i]); });
  };
}

Step bucketize(Script& script) {
  const int64_t index = script.integer();
  return [index, boundaries = script.reals()](Request& request) {
    const auto bucket = [&](float x) {
      return std::upper_bound(boundaries.begin(), boundaries.end(), x) - boundaries.begin();
    };
    const Input& input = request.input(index);
    if (input.type == Type::float32) {
      return generate(request, input.size, [&](int64_t i) { return bucket(input.reals()[i]); });
    }
    const int64_t* numbers = request.integers(index);
    return generate(request, input.size, [&](int64_t i) { return bucket(numbers[i]); });
  };
}

// Gives each of a row's `width` values its own range of ids.
Step spread(Script& script) {
  const int64_t operand = script.integer(), width = script.at_least(1);
  const uint64_t stride = script.integer();
  return [=](Request& request) {
    const int64_t* numbers = request.values(operand).number_data();
    return generate(request, request.values(operand).count,
                    [&](int64_t i) { return numbers[i] + stride * (i % width); });
  };
}

Step decimal(Script& script) {
  return [operand = script.integer()](Request& request) {
    constexpr int kLongest = 20;
    const int64_t count = request.values(operand).count;
    const int64_t* numbers = request.values(operand).number_data();
    auto* words = request.scratch.take<std::string_view>(count);
    char* next = request.scratch.take<char>(times(count, kLongest));
    for (int64_t i = 0; i < count; ++i) {
      char* end = std::to_chars(next, next + kLongest, numbers[i]).ptr;
      words[i] = std::string_view(next, end - next);
      next = end;
    }
    return Slot{{Values::words, words, count}};
  };
}

Step compare_word(Script& script) {
  const int64_t operand = script.integer();
  const bool equal = script.flag();
  const std::string word = script.word();
  if (word.empty()) {
    return for_words(operand, [=](std::string_view text) { return text.empty() == equal; });
  }
  return for_words(operand, [=](std::string_view text) { return (text == word) == equal; });
}

template <class ReadKey>
auto read_vocabulary(Script& script, ReadKey read_key) {
  return Vocabulary(script.list([&] {
    auto key = read_key();
    return std::pair(std::move(key), script.integer());
  }));
}

Step find_word(Script& script) {
  const int64_t operand = script.integer(), hashed = script.integer(), otherwise = script.integer();
  return [=, known = read_vocabulary(script, [&] { return script.word(); })](Request& request) {
    const int64_t count = request.values(operand).count;
    const std::string_view* words = request.values(operand).word_data();
    const Operand hashes(request.values(hashed), count);
    return generate(request, count,
                    [&](int64_t i) { return known.find(words[i], hashes[i], otherwise); });
  };
}

Step find_number(Script& script) {
  const int64_t operand = script.integer(), otherwise = script.integer();
  const auto known = read_vocabulary(script, [&] { return script.integer(); });
  return for_numbers(operand, [=](int64_t x) { return known.find(x, x, otherwise); });
}

Step salted_hash(Script& script) {
  const int64_t operand = script.integer(), key0 = script.integer(), key1 = script.integer();
  return for_words(operand, [=](std::string_view text) { return siphash(key0, key1, text); });
}

Step bucket(Script& script) {
  const int64_t operand = script.integer();
  return for_numbers(operand, Modulus(script.at_least(1)));
}

// Python never asks for a divisor below one, which TensorFlow treats otherwise.
int64_t floor_mod(int64_t x, int64_t divisor) {
  check(divisor > 0, "the plan divides by a number that is not positive");
  return x % divisor + (x % divisor < 0 ? divisor : 0);
}

Step read_arithmetic(const std::string& name, Script& script) {
  if (name == "AddV2") return binary(script, std::plus<uint64_t>());
  if (name == "Sub") return binary(script, std::minus<uint64_t>());
  if (name == "Mul") return binary(script, std::multiplies<uint64_t>());
  if (name == "FloorMod") return binary(script, floor_mod);
  if (name == "Minimum") return binary(script, [](int64_t a, int64_t b) { return a < b ? a : b; });
  if (name == "Maximum") return binary(script, [](int64_t a, int64_t b) { return a > b ? a : b; });
  if (name == "Equal") return binary(script, std::equal_to<int64_t>());
  if (name == "NotEqual") return binary(script, std::not_equal_to<int64_t>());
  if (name == "Less") return binary(script, std::less<int64_t>());
  if (name == "GreaterEqual") return binary(script, std::greater_equal<int64_t>());
  if (name == "Select") return select(script);
  if (name == "Int32") return for_numbers(script.integer(), [](int64_t x) { return int32_t(x); });
  return {};
}

}  // namespace

Step read_value_step(const std::string& name, Script& script) {
  if (name == "literal") return literal(script);
  if (name == "feature") return feature(script);
  if (name == "truncate32") return truncate<int32_t>(script);
  if (name == "truncate64") return truncate<int64_t>(script);
  if (name == "bucketize") return bucketize(script);
  if (name == "spread") return spread(script);
  if (name == "decimal") return decimal(script);
  if (name == "compare_word") return compare_word(script);
  if (name == "find_word") return find_word(script);
  if (name == "find_number") return find_number(script);
  if (name == "siphash") return salted_hash(script);
  if (name == "bucket") return bucket(script);
  if (name == "fingerprint") {
    return for_words(script.integer(), [](std::string_view text) { return fingerprint(text); });
  }
  return read_arithmetic(name, script);
}

}  // namespace opweld::columns
