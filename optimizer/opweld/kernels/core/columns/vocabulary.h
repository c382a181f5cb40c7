#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "core/columns/hashing.h"

namespace opweld::columns {

// A fixed map to ids, with open addressing. Words are placed by their fingerprints, which a
// column with out-of-vocabulary buckets needs anyway.
template <class Key>
class Vocabulary {
 public:
  explicit Vocabulary(std::vector<std::pair<Key, int64_t>> entries) : entries_(std::move(entries)) {
    while ((uint64_t{1} << bits_) < 3 * entries_.size()) ++bits_;
    places_.assign(uint64_t{1} << bits_, kFree);
    for (size_t index = 0; index < entries_.size(); ++index) {
      size_t place = first_place(hash_of(entries_[index].first));
      while (places_[place] != kFree) place = next_place(place);
      places_[place] = index;
    }
  }

  template <class Query>
  int64_t find(Query key, uint64_t hash, int64_t otherwise) const {
    for (size_t place = first_place(hash); places_[place] != kFree; place = next_place(place)) {
      const auto& entry = entries_[places_[place]];
      if (entry.first == key) return entry.second;
    }
    return otherwise;
  }

 private:
  static constexpr uint32_t kFree = ~uint32_t{0};

  static uint64_t hash_of(const std::string& word) { return fingerprint(word); }
  static uint64_t hash_of(int64_t number) { return number; }
  size_t first_place(uint64_t hash) const { return hash * 0x9e3779b97f4a7c15 >> (64 - bits_); }
  size_t next_place(size_t place) const { return (place + 1) & (places_.size() - 1); }

  std::vector<std::pair<Key, int64_t>> entries_;
  std::vector<uint32_t> places_;
  int bits_ = 1;
};

}  // namespace opweld::columns
