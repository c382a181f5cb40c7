#include "core/fields.h"

#include <cstring>

namespace opweld {
namespace {

constexpr std::string_view kMagic = "opweld plan";
constexpr uint64_t kVersion = 1;
constexpr int kDeepest = 64;

// Plans are little-endian, as are all the machines that we build for.
template <class T>
T load(const void* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

}  // namespace

Document::Document(std::string_view encoded, std::string_view op) : rest_(encoded) {
  require(encoded.substr(0, kMagic.size()) == kMagic, "this is not an opweld plan");
  take(kMagic.size());
  const uint64_t version = take_count();
  require(version == kVersion, "the plan's encoding has version ", version,
          ", but this library reads version ", kVersion, ": use the library made with the model");
  const std::string_view meant_for = take(take_count());
  require(meant_for == op, "the plan is for ", meant_for.substr(0, 80), ", not for ", op);
  parse(root_, 0);
  require(rest_.empty(), "the plan has bytes after its end");
}

std::string_view Document::take(uint64_t bytes) {
  require(bytes <= rest_.size(), "the plan ends too early");
  const std::string_view taken = rest_.substr(0, bytes);
  rest_.remove_prefix(bytes);
  return taken;
}

uint64_t Document::take_count() { return load<uint32_t>(take(4).data()); }

void Document::parse(Field& field, int depth) {
  require(depth < kDeepest, "the plan is nested too deeply");
  switch (field.tag_ = take(1)[0]) {
    case 'n':
    case 't':
    case 'f':
      return;
    case 'i':
    case 'd':
      field.number_ = load<int64_t>(take(8).data());
      return;
    case 'e':
      take(take_count());  // The enum's class.
      [[fallthrough]];
    case 's':
    case 'b':
      field.text_ = take(take_count());
      return;
    case 'r':
      field.text_ = take(take_count());
      [[fallthrough]];
    case 'l':
      return parse_children(field, depth);
    case 'a':
      field.number_ = take_count();
      field.require(field.number_ < static_cast<int>(Type::text), "is an array of no known type");
      parse_children(field, depth);
      field.text_ = take(times(product_of(field.shape()), size_of(Type(field.number_))));
      return;
    default:
      field.refuse("is of no known type");
  }
}

void Document::parse_children(Field& field, int depth) {
  const uint64_t count = take_count();
  require((owed_ += count) <= rest_.size(), "the plan ends too early");
  field.children_.resize(count);
  for (Field& child : field.children_) {
    --owed_;
    child.parent_ = &field;
    if (field.tag_ == 'r') child.name_ = take(take_count());
    parse(child, depth + 1);
  }
}

void Document::require_read(const Field& field) {
  for (const Field& child : field.children_) {
    child.require(field.tag_ != 'r' || child.read_ || child.is_none(), "is not known");
    require_read(child);
  }
}

std::string Field::path() const {
  if (!parent_) return "plan";
  std::string text = parent_->path();
  if (parent_->tag_ == 'r') {
    append(text += '.', name_.substr(0, 80));
  } else {
    append(text, Shape{this - parent_->children_.data()});
  }
  return text;
}

void Field::expect(bool found, const char* what) const { require(found, "is not ", what); }

const Field& Field::operator[](std::string_view name) const {
  expect(tag_ == 'r', "a record");
  for (const Field& child : children_) {
    if (child.name_ != name) continue;
    child.read_ = true;
    return child;
  }
  refuse("has no field ", name);
}

std::string_view Field::kind() const {
  expect(tag_ == 'r', "a record");
  return text_;
}

bool Field::flag() const {
  expect(tag_ == 't' || tag_ == 'f', "true or false");
  return tag_ == 't';
}

int64_t Field::integer(int64_t lowest, int64_t highest) const {
  expect(tag_ == 'i', "an integer");
  require(number_ >= lowest, "is ", number_, ", but must be at least ", lowest);
  require(number_ <= highest, "is ", number_, ", but must be at most ", highest);
  return number_;
}

double Field::real() const {
  expect(tag_ == 'd' || tag_ == 'i', "a number");
  return tag_ == 'd' ? load<double>(&number_) : number_;
}

std::string_view Field::text() const {
  expect(tag_ == 's' || tag_ == 'b' || tag_ == 'e', "text");
  return text_;
}

int Field::position_in(const std::string_view* names, int count) const {
  const std::string_view name = text();
  for (int position = 0; position < count; ++position) {
    if (names[position] == name) return position;
  }
  refuse("is '", name.substr(0, 80), "', which is not known");
}

Field::Items Field::items() const {
  expect(tag_ == 'l', "a list");
  return {children_.data(), children_.data() + children_.size()};
}

const Field& Field::Items::operator[](int64_t index) const {
  if (index < 0 || index >= size()) fail("a list of the plan has no item ", index);
  return first[index];
}

std::vector<int64_t> Field::integers(int64_t lowest, int64_t highest) const {
  std::vector<int64_t> values;
  if (tag_ != 'a') {
    for (const Field& item : items()) values.push_back(item.integer(lowest, highest));
    return values;
  }
  const Type type = Type(number_);
  expect(type == Type::int32 || type == Type::int64, "an array of integers");
  for (size_t at = 0; at < text_.size(); at += size_of(type)) {
    values.push_back(type == Type::int32 ? load<int32_t>(&text_[at]) : load<int64_t>(&text_[at]));
    require(values.back() >= lowest && values.back() <= highest, "holds ", values.back(),
            ", which is out of range");
  }
  return values;
}

std::vector<float> Field::reals() const {
  std::vector<float> values;
  if (tag_ != 'a') {
    for (const Field& item : items()) values.push_back(item.real());
    return values;
  }
  expect(Type(number_) == Type::float32, "an array of float32");
  values.resize(text_.size() / sizeof(float));
  if (!values.empty()) std::memcpy(values.data(), text_.data(), text_.size());
  return values;
}

Shape Field::shape() const {
  expect(tag_ == 'a', "an array");
  Shape dims;
  for (const Field& dim : children_) dims.push_back(dim.integer(0));
  return dims;
}

}  // namespace opweld
