#pragma once

#include "core/columns/hashing.h"
#include "core/columns/steps.h"

namespace opweld::columns {

// A fixed map to ids, with open addressing. A word's key is its fingerprint, which a column with
// out-of-vocabulary buckets needs anyway.
class Vocabulary {
 public:
  explicit Vocabulary(const Field& field) : has_words_(!field["words"].is_none()) {
    const std::vector<int64_t> keys = field["keys"].integers(), ids = field["ids"].integers();
    field.require(keys.size() == ids.size(), "has more or fewer keys than ids");
    if (has_words_) words_ = field["words"].text();
    while ((uint64_t{1} << bits_) < 3 * keys.size()) ++bits_;
    places_.assign(uint64_t{1} << bits_, kFree);
    uint32_t start = 0;
    for (size_t i = 0; i < keys.size(); ++i) {
      const uint64_t size = has_words_ ? keys[i] : 0;
      field.require(size <= words_.size() - start, "has too few words");
      const int64_t key = has_words_ ? fingerprint(Word(words_).substr(start, size)) : keys[i];
      size_t place = first_place(key);
      while (places_[place] != kFree) place = next_place(place);
      places_[place] = i;
      entries_.push_back({key, ids[i], start, uint32_t(size)});
      start += size;
    }
  }

  bool has_words() const { return has_words_; }

  // `word` is empty if the keys are numbers.
  int64_t find(int64_t key, Word word, int64_t otherwise) const {
    for (size_t place = first_place(key); places_[place] != kFree; place = next_place(place)) {
      const Entry& entry = entries_[places_[place]];
      if (entry.key == key && Word(words_.data() + entry.start, entry.size) == word)
        return entry.id;
    }
    return otherwise;
  }

 private:
  struct Entry {
    int64_t key, id;
    uint32_t start, size;
  };
  static constexpr uint32_t kFree = ~uint32_t{0};

  size_t first_place(uint64_t key) const { return key * 0x9e3779b97f4a7c15 >> (64 - bits_); }
  size_t next_place(size_t place) const { return (place + 1) & (places_.size() - 1); }

  bool has_words_;
  std::string words_;
  std::vector<Entry> entries_;
  std::vector<uint32_t> places_;
  int bits_ = 1;
};

}  // namespace opweld::columns
