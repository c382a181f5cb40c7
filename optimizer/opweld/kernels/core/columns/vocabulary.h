#pragma once

#include "core/columns/hashing.h"
#include "core/columns/steps.h"

namespace opweld::columns {

// A fixed map to ids, with open addressing. A word's key is its fingerprint, which a column with
// out-of-vocabulary buckets needs anyway.
class Vocabulary {
 public:
  Vocabulary() = default;
  explicit Vocabulary(const Field& field) : has_words_(!field["words"].is_none()) {
    const std::vector<int64_t> keys = field["keys"].integers(), ids = field["ids"].integers();
    field.require(keys.size() == ids.size(), "has more or fewer keys than ids");
    Word words = has_words_ ? field["words"].text() : Word();
    for (size_t i = 0; i < keys.size(); ++i) {
      const uint64_t size = has_words_ ? keys[i] : 0;
      field.require(size <= words.size(), "has too few words");
      has_words_ ? add(words.substr(0, size), ids[i]) : insert({keys[i], ids[i]});
      words.remove_prefix(size);
    }
  }

  void add(Word word, int64_t id) {
    insert({int64_t(fingerprint(word)), id, uint32_t(words_.size()), uint32_t(word.size())});
    words_ += word;
  }

  bool has_words() const { return has_words_; }

  // `word` is empty if the keys are numbers.
  int64_t find(int64_t key, Word word, int64_t otherwise) const {
    for (size_t place = first_place(key); places_[place] != kFree; place = next_place(place)) {
      const Entry& entry = entries_[places_[place]];
      if (entry.key == key && spells(entry, word)) return entry.id;
    }
    return otherwise;
  }

 private:
  struct Entry {
    int64_t key, id;
    uint32_t start, size;
  };
  static constexpr uint32_t kFree = ~uint32_t{0};

  // Most words are short, and a call of `memcmp` takes longer than they do.
  bool spells(const Entry& entry, Word word) const {
    const char *known = words_.data() + entry.start, *given = word.data();
    const size_t size = word.size();
    const auto ends_match = [&](auto width) {
      return !std::memcmp(known, given, width) &&
             !std::memcmp(known + size - width, given + size - width, width);
    };
    if (size != entry.size || size == 0) return size == entry.size;
    if (size > 16 || size < 2) return !std::memcmp(known, given, size);
    if (size >= 8) return ends_match(std::integral_constant<size_t, 8>());
    if (size >= 4) return ends_match(std::integral_constant<size_t, 4>());
    return ends_match(std::integral_constant<size_t, 2>());
  }
  void insert(Entry entry) {
    entries_.push_back(entry);
    const bool grows = places_.size() < 3 * entries_.size();
    if (grows) places_.assign(size_t{1} << ++bits_, kFree);
    for (size_t i = grows ? 0 : entries_.size() - 1; i < entries_.size(); ++i) {
      size_t place = first_place(entries_[i].key);
      while (places_[place] != kFree) place = next_place(place);
      places_[place] = i;
    }
  }
  size_t first_place(uint64_t key) const { return key * 0x9e3779b97f4a7c15 >> (64 - bits_); }
  size_t next_place(size_t place) const { return (place + 1) & (places_.size() - 1); }

  bool has_words_ = true;
  std::string words_;
  std::vector<Entry> entries_;
  std::vector<uint32_t> places_ = {kFree, kFree};
  int bits_ = 1;
};

}  // namespace opweld::columns
