// Parses serialized `tf.Example`s. TensorFlow's parser is not protobuf's, and this one accepts and
// refuses what that does: a length that runs past its message ends there, only the first packed
// run of a list counts, and a feature that no one asked for may hold anything.
#include <cstring>

#include "core/columns/vocabulary.h"

namespace opweld::columns {
namespace {

// Tags of field 1, and of a field that has a length.
constexpr uint8_t kVarint = 1 << 3, kFixed32 = 1 << 3 | 5;
constexpr uint8_t sized_tag(int field) { return field << 3 | 2; }

[[noreturn]] void malformed() { fail("a serialized tf.Example is malformed"); }

class Wire {
 public:
  explicit Wire(Word bytes) : next_(bytes.data()), end_(next_ + bytes.size()) {}

  bool done() const { return next_ == end_; }
  bool accept(uint8_t tag) { return !done() && *next_ == tag && ++next_; }
  void expect(uint8_t tag) {
    if (!accept(tag)) malformed();
  }

  uint64_t varint() {
    if (!done() && int8_t(*next_) >= 0) return *next_++;
    uint64_t value = 0;
    for (int shift = 0; shift < 70 && !done(); shift += 7) {
      value |= uint64_t(*next_ & 0x7f) << shift;
      if (int8_t(*next_++) >= 0) return value;
    }
    malformed();
  }
  Word take(size_t size) {
    if (size > size_t(end_ - next_)) malformed();
    return Word(std::exchange(next_, next_ + size), size);
  }
  Word sized() { return take(uint32_t(varint())); }
  Wire message() {
    const uint32_t size = varint();
    return Wire(take(std::min<size_t>(size, end_ - next_)));
  }

  void skip_field() {
    const int type = varint() & 7;
    if (type == 0) {
      varint();
    } else if (type == 2) {
      const int32_t size = varint();
      take(std::clamp<int64_t>(size, 0, end_ - next_));
    } else if (type == 1 || type == 5) {
      take(type == 1 ? 8 : 4);
    } else {
      malformed();
    }
  }

 private:
  const char *next_, *end_;
};

// Each calls `add` with the values of a list.
template <class Add>
void read_list(Wire list, Word*, Add add) {
  while (!list.done()) list.expect(sized_tag(1)), add(list.sized());
}

template <class Add>
void read_list(Wire list, int64_t*, Add add) {
  if (list.accept(sized_tag(1))) {
    for (Wire packed = list.message(); !packed.done();) add(packed.varint());
  } else {
    while (!list.done()) list.expect(kVarint), add(list.varint());
  }
}

template <class Add>
void read_list(Wire list, float*, Add add) {
  const auto add_next = [&] {
    float value;
    std::memcpy(&value, list.take(sizeof value).data(), sizeof value);
    add(value);
  };
  if (list.accept(sized_tag(1))) {
    for (uint32_t left = uint32_t(list.varint()) / sizeof(float); left; --left) add_next();
  } else {
    while (!list.done()) list.expect(kFixed32), add_next();
  }
}

// One feature that is asked for.
class Wanted {
 public:
  Wanted(const Field& field, const Steps& steps)
      : key_(field["key"].text()),
        form_(field["form"].choice<Form>({"fixed", "padded", "sparse", "ragged"})),
        list_(1 + field["dtype"].choice<int>({"string", "float32", "int64"})),
        default_(steps.optional(field["default"], kind())),
        shape_(field["shape"].integers(1)),
        stride_(product_of(shape_)) {
    field.require(shape_.size() < 64 && (default_ >= 0 || form_ != Form::padded), "is incomplete");
  }

  Kind kind() const { return list_ == 1 ? Kind::words : list_ == 2 ? Kind::reals : Kind::numbers; }
  // A dense feature without a list does not replace one that came earlier.
  bool takes(Word feature) const { return !feature.empty() || form_ >= Form::sparse; }

  // `features` has each example's `Feature` message. Writes the values, and what places them.
  void read(Request& request, const Word* features, int64_t rows, Tensor* parts) const {
    if (list_ == 1) return read_as<Word>(request, features, rows, parts);
    if (list_ == 2) return read_as<float>(request, features, rows, parts);
    read_as<int64_t>(request, features, rows, parts);
  }

 private:
  enum class Form { fixed, padded, sparse, ragged };

  template <class T>
  void read_as(Request& request, const Word* features, int64_t rows, Tensor* parts) const {
    const bool fixed = form_ == Form::fixed;
    int64_t room = fixed ? times(rows, stride_) : 0, count = 0;
    // No value takes less than one byte, or if it is not an integer, two.
    for (int64_t row = 0; row < rows && !fixed; ++row) room += features[row].size() >> (list_ < 3);
    T* values = request.scratch.take<T>(room);
    int64_t* starts = request.scratch.take<int64_t>(rows + 1);
    starts[0] = 0;
    for (int64_t row = 0; row < rows; starts[++row] = count) {
      if (Wire feature(features[row]); !feature.done()) {
        if (!feature.accept(sized_tag(list_))) refuse(row, "has another type");
        read_list(feature.message(), values, [&](T value) {
          if (count == room) refuse(row, "has too many values");
          values[count++] = value;
        });
      } else if (fixed) {
        if (default_ < 0) refuse(row, "is missing");
        const Tensor& given = request[default_];
        require(given.size() == 1 || given.size() == stride_, "a default has the wrong size");
        for (int64_t i = 0; i < stride_; ++i)
          values[count++] = given.data<T>()[given.size() > 1 ? i : 0];
      }
      const int64_t length = count - starts[row];
      if (fixed ? length != stride_ : stride_ > 1 && length % stride_) {
        refuse(row, "has the wrong number of values");
      }
    }
    place(request, kTypeOf<T>, values, starts, rows, parts);
  }

  void place(Request& request, Type type, const void* values, const int64_t* starts, int64_t rows,
             Tensor* parts) const {
    if (form_ == Form::sparse) return write_sparse(request, type, values, starts, rows, parts);
    Dims dims = request.vector_of(form_ == Form::ragged ? starts[rows] : rows);
    if (form_ == Form::padded) {
      const Tensor wide =
          padded(request, {dims, rows, starts}, type, values, -1, request[default_]);
      const int64_t steps = wide.dim(1) / stride_;
      values = wide.bytes(), dims = dims.spliced(request.scratch, 1, 0, &steps, 1);
    }
    if (form_ != Form::ragged) {
      dims = dims.spliced(request.scratch, dims.rank, 0, shape_.data(), shape_.size());
    }
    parts[0] = Tensor(type, values, dims.sizes, dims.rank);
    parts[1] = parts[2] = Tensor(Type::int64, starts, request.vector_of(rows + 1).sizes, 1);
  }

  [[noreturn]] void refuse(int64_t row, const char* problem) const {
    fail("feature '", key_, "' of example ", row, " ", problem);
  }

  std::string key_;
  Form form_;
  // The field of `Feature` that holds its type of list.
  int list_, default_;
  Shape shape_;
  int64_t stride_;
};

class Parser {
 public:
  Parser(const Field& field, const Steps& steps)
      : slot_(steps.slot(field["serialized"], Kind::words)) {
    for (const Field& feature : field["features"].items()) {
      positions_.add(feature["key"].text(), wanted_.size());
      const Kind values = wanted_.emplace_back(feature, steps).kind();
      kinds.insert(kinds.end(), {values, Kind::numbers, Kind::numbers});
    }
  }

  Slot operator()(Request& request) const {
    const Tensor& given = request[slot_];
    if (given.rank() != 1) fail("the examples must be a vector, but have shape ", given.shape());
    const int64_t rows = given.size(), count = wanted_.size();
    Word* features = request.scratch.filled(times(rows, count), Word());
    for (int64_t row = 0; row < rows; ++row)
      scan(Wire(given.data<Word>()[row]), features + row, rows);
    Tensor* parts = request.scratch.take<Tensor>(3 * count);
    for (int64_t i = 0; i < count; ++i)
      wanted_[i].read(request, features + i * rows, rows, parts + 3 * i);
    return {{}, nullptr, nullptr, parts};
  }

  std::vector<Kind> kinds;

 private:
  // Finds each wanted feature's message. Of several with one key, the last counts.
  void scan(Wire example, Word* features, int64_t stride) const {
    while (!example.done()) {
      if (!example.accept(sized_tag(1))) {
        example.skip_field();
        continue;
      }
      for (Wire entries = example.message(); !entries.done();) {
        entries.expect(sized_tag(1));
        Wire entry = entries.message();
        Word key, feature;
        for (int field = 0; field < 2; ++field) {
          const uint32_t tag = entry.varint();
          if (tag != sized_tag(1) && tag != sized_tag(2)) malformed();
          (tag == sized_tag(1) ? key : feature) = entry.sized();
        }
        if (!entry.done()) malformed();
        const int64_t at = positions_.find(fingerprint(key), key, -1);
        if (at < 0 || !wanted_[at].takes(feature)) continue;
        const uint8_t tag = feature.empty() ? sized_tag(1) : feature[0];
        if (tag != sized_tag(1) && tag != sized_tag(2) && tag != sized_tag(3)) malformed();
        features[at * stride] = feature;
      }
    }
  }

  int slot_;
  Vocabulary positions_;
  std::vector<Wanted> wanted_;
};

}  // namespace

Step read_examples(const Field& field, const Steps& steps) {
  if (!field.is("Examples")) return {};
  const Parser parser(field, steps);
  return {Kind::parts, parser, {}, parser.kinds};
}

}  // namespace opweld::columns
