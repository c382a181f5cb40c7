// The steps that take strings apart, as TensorFlow's ops of the same purpose do.
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "core/columns/steps.h"

namespace opweld::columns {
namespace {

using ByteSet = std::array<bool, 256>;

ByteSet set_of(Word bytes) {
  ByteSet set{};
  for (uint8_t byte : bytes) set[byte] = true;
  return set;
}

bool is_space(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }
char lowered(char c) { return c >= 'A' && c <= 'Z' ? c + ('a' - 'A') : c; }

class Splitter {
 public:
  explicit Splitter(const Field& field)
      : at_(field["at"].choice<At>({"any", "whole"})),
        separator_(field["separator"].text()),
        cuts_(set_of(separator_.empty() ? " \t\n\v\f\r" : separator_)),
        skips_empty_(field["skips_empty"].flag()),
        most_cuts_(field["most_cuts"].integer()) {}

  // Writes at most one word for each byte of `text`, and one more.
  Word* operator()(Word text, Word* next) const {
    if (at_ == At::any && (text.empty() || separator_.empty())) {
      for (size_t i = 0; i < text.size(); ++i) *next++ = text.substr(i, 1);
      return next;
    }
    const bool spaces = separator_.empty(), skips = skips_empty_ || spaces;
    const size_t width = at_ == At::whole && !spaces ? separator_.size() : 1;
    for (int64_t cuts = 0; cuts != most_cuts_;) {
      const size_t end = first_cut(text);
      if (end == Word::npos && skips && text.empty()) return next;
      if (end == Word::npos && !spaces) break;
      if (end || !skips) *next++ = text.substr(0, end), ++cuts;
      text.remove_prefix(end == Word::npos ? text.size() : end + width);
      while (spaces && !text.empty() && is_space(text[0])) text.remove_prefix(1);
    }
    *next++ = text;
    return next;
  }

 private:
  enum class At { any, whole };

  size_t first_cut(Word text) const {
    if (separator_.size() == 1) return text.find(separator_[0]);
    if (at_ == At::whole && !separator_.empty()) return text.find(separator_);
    for (size_t i = 0; i < text.size(); ++i) {
      if (cuts_[uint8_t(text[i])]) return i;
    }
    return Word::npos;
  }

  At at_;
  std::string separator_;
  ByteSet cuts_;
  bool skips_empty_;
  int64_t most_cuts_;
};

int64_t bytes_in(const Tensor& texts) {
  int64_t bytes = 0;
  for (int64_t i = 0; i < texts.size(); ++i) bytes += texts.data<Word>()[i].size();
  return bytes;
}

Step split(const Field& field, const Steps& steps) {
  const auto run = [slot = steps.slot(field["text"], Kind::words),
                    cut = Splitter(field)](Request& request) {
    const Tensor& texts = request[slot];
    if (texts.rank() != 1)
      fail("strings to split must be a vector, but have shape ", texts.shape());
    const int64_t rows = texts.size();
    Word* words = request.scratch.take<Word>(bytes_in(texts) + rows);
    int64_t* starts = request.scratch.filled<int64_t>(rows + 1, 0);
    for (int64_t row = 0; row < rows; ++row) {
      starts[row + 1] = cut(texts.data<Word>()[row], words + starts[row]) - words;
    }
    Tensor* parts = request.scratch.take<Tensor>(3);
    write_sparse(request, Type::text, words, starts, rows, parts);
    return Slot{{}, nullptr, nullptr, parts};
  };
  return {Kind::parts, run, {}, {Kind::words, Kind::numbers, Kind::numbers}};
}

Step cleaned(const Field& field, const Steps& steps) {
  const int slot = steps.slot(field["text"], Kind::words);
  const bool lowers = field["lowers"].flag();
  return {Kind::words, [=, dropped = set_of(field["dropped"].text())](Request& request) {
            const Word* texts = request[slot].data<Word>();
            char* next = request.scratch.take<char>(bytes_in(request[slot]));
            return request.generate<Word>(request[slot], [&](int64_t i) {
              char* start = next;
              for (char c : texts[i]) *next = lowers ? lowered(c) : c, next += !dropped[uint8_t(c)];
              return Word(start, next - start);
            });
          }};
}

// Drops `prefix`, in either case, if `text` begins with it.
bool consume(Word& text, Word prefix) {
  const auto same = [](char wanted, char c) { return wanted == lowered(c); };
  if (text.size() < prefix.size() ||
      !std::equal(prefix.begin(), prefix.end(), text.begin(), same)) {
    return false;
  }
  text.remove_prefix(prefix.size());
  return true;
}

bool consume_minus(Word& text) { return !consume(text, "+") && consume(text, "-"); }

bool is_digit(char c, bool hex = false) {
  return (c >= '0' && c <= '9') || (hex && lowered(c) >= 'a' && lowered(c) <= 'f');
}

bool read_named(Word text, float& value) {
  value = INFINITY;
  if (consume(text, "infinity") || consume(text, "inf")) return text.empty();
  value = NAN;
  if (!consume(text, "nan")) return false;
  const auto is_name = [](char c) {
    return is_digit(c) || c == '_' || (lowered(c) >= 'a' && lowered(c) <= 'z');
  };
  return text.empty() || (consume(text, "(") && !text.empty() && text.back() == ')' &&
                          std::all_of(text.begin(), text.end() - 1, is_name));
}

// Decimal or hexadecimal, without a sign.
bool read_real(Scratch& scratch, Word text, float& value) {
  constexpr float kPowers[] = {1, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7};
  if (!text.empty() && !is_digit(text[0]) && text[0] != '.') return read_named(text, value);
  const bool hex = consume(text, "0x");
  const Word given = text;
  int64_t digits = 0, point = -1, exponent = 0;
  uint32_t whole = 0;
  for (; !text.empty(); text.remove_prefix(1)) {
    if (is_digit(text[0], hex)) {
      whole = whole * 10 + (text[0] - '0'), ++digits;
    } else if (text[0] != '.' || std::exchange(point, digits) >= 0) {
      break;
    }
  }
  const int64_t fraction = point < 0 ? 0 : digits - point;
  if (!digits) return false;
  if (text.empty() && !hex && digits <= 7) return value = whole / kPowers[fraction], true;

  // The C library rounds the rest. It is given no point, which would depend on the locale.
  char* plain = scratch.take<char>(digits + 32);
  char* next = std::copy_n("0x", 2 * hex, plain);
  next = std::remove_copy(given.begin(), given.end() - text.size(), next, '.');
  if (consume(text, hex ? "p" : "e")) {
    const int sign = consume_minus(text) ? -1 : 1;
    if (text.empty()) return false;
    for (; !text.empty() && is_digit(text[0]); text.remove_prefix(1)) {
      exponent = std::min<int64_t>(exponent * 10 + (text[0] - '0'), int64_t{1} << 40);
    }
    exponent *= sign;
  }
  *next++ = hex ? 'p' : 'e';
  *std::to_chars(next, next + 24, exponent - fraction * (hex ? 4 : 1)).ptr = '\0';
  value = std::strtof(plain, nullptr);
  return text.empty();
}

template <class T>
T read_number(Scratch& scratch, Word given) {
  Word text = given;
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  const bool negative = consume_minus(text);
  if constexpr (std::is_same_v<T, float>) {
    if (float value; read_real(scratch, text, value)) return negative ? -value : value;
  } else if (!text.empty() && is_digit(text[0])) {
    T value;
    const auto [end, error] = std::from_chars(text.begin() - negative, text.end(), value);
    if (end == text.end() && error == std::errc()) return value;
  }
  fail("'", given.substr(0, 80), "' is not a number of type ", name_of(kTypeOf<T>));
}

template <class T, class Stored>
Step number(int slot, Kind kind) {
  return {kind, [slot](Request& request) {
            const Word* texts = request[slot].data<Word>();
            return request.generate<Stored>(request[slot], [&](int64_t i) {
              return read_number<T>(request.scratch, texts[i]);
            });
          }};
}

}  // namespace

Step read_text(const Field& field, const Steps& steps) {
  if (field.is("Split")) return split(field, steps);
  if (field.is("Cleaned")) return cleaned(field, steps);
  if (!field.is("Number")) return {};
  const int slot = steps.slot(field["text"], Kind::words);
  const int type = field["dtype"].choice<int>({"float32", "int32", "int64"});
  return type == 0   ? number<float, float>(slot, Kind::reals)
         : type == 1 ? number<int32_t, int64_t>(slot, Kind::numbers)
                     : number<int64_t, int64_t>(slot, Kind::numbers);
}

}  // namespace opweld::columns
