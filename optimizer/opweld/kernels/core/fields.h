// Reads what `plans/encoding.py` writes. A plan comes from a model file, so nothing is trusted: a
// field that is missing, of another type, out of range or never read is refused by its path.
//
//   const int64_t width = plan["width"].integer(1, 1 << 20);
//   for (const Field& step : plan["steps"].items()) if (step.is("Gather")) ...
#pragma once

#include <initializer_list>

#include "core/tensor.h"

namespace opweld {

// One value of a plan. It and its text last only while the kernel is constructed.
class Field {
 public:
  struct Items {
    const Field *first, *last;

    const Field* begin() const { return first; }
    const Field* end() const { return last; }
    int64_t size() const { return last - first; }
    const Field& operator[](int64_t index) const;
  };

  // A dataclass: its fields, and its class's name.
  const Field& operator[](std::string_view name) const;
  std::string_view kind() const;
  bool is(std::string_view name) const { return tag_ == 'r' && text_ == name; }

  bool is_none() const { return tag_ == 'n'; }
  bool flag() const;
  int64_t integer(int64_t lowest = INT64_MIN, int64_t highest = INT64_MAX) const;
  double real() const;
  // `str`, `bytes`, or the name of an enum's member.
  std::string_view text() const;
  // The position of `text()` among `names`, as an `Enum` whose members are in that order.
  template <class Enum>
  Enum choice(std::initializer_list<std::string_view> names) const {
    return static_cast<Enum>(position_in(names.begin(), names.size()));
  }
  int position_in(const std::string_view* names, int count) const;

  // A tuple or a list.
  Items items() const;
  // A tuple, or all the elements of an array: of int32 or int64, and of float32.
  std::vector<int64_t> integers(int64_t lowest = INT64_MIN, int64_t highest = INT64_MAX) const;
  std::vector<float> reals() const;
  // An array's.
  Shape shape() const;

  // Fails with this field's path, and then the parts.
  template <class... Parts>
  [[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) const {
    detail::fail(path() + " ", {parts...});
  }
  template <class... Parts>
  void require(bool condition, const Parts&... parts) const {
    if (!condition) refuse(parts...);
  }

 private:
  friend class Document;

  void expect(bool found, const char* what) const;
  std::string path() const;

  char tag_ = 'n';
  mutable bool read_ = false;
  // A number's bits, or an array's type.
  int64_t number_ = 0;
  // Its name in its parent; and its own text, class or elements.
  std::string_view name_, text_;
  const Field* parent_ = nullptr;
  // A record's fields, a list's items, or an array's dimensions.
  std::vector<Field> children_;
};

// A parsed plan. It refers to `encoded`.
class Document {
 public:
  Document(std::string_view encoded, std::string_view op);
  Document(const Document&) = delete;

  const Field& plan() const { return root_; }
  // A field that the kernel does not know could change the result. One that is None cannot.
  void require_all_read() const { require_read(root_); }

 private:
  std::string_view take(uint64_t bytes);
  uint64_t take_count();
  void parse(Field& field, int depth);
  void parse_children(Field& field, int depth);
  static void require_read(const Field& field);

  std::string_view rest_;
  // Values that were announced and have not begun. Each needs a byte at least.
  uint64_t owed_ = 0;
  Field root_;
};

}  // namespace opweld
