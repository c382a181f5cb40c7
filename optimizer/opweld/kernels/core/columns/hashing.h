// The hashes behind TensorFlow's bucket ops. Their values are part of every trained model.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <utility>

namespace opweld::columns {

inline uint64_t fold(uint64_t x) { return x ^ (x >> 47); }

// FarmHash's Fingerprint64, which has one formula for each range of lengths.
class Fingerprint {
 public:
  explicit Fingerprint(std::string_view text) : text_(text.data()), size_(text.size()) {}

  uint64_t value() const {
    const uint64_t factor = kPrimes[2] + 2 * size_;
    if (size_ > 16) return of_longer(factor);
    if (size_ >= 8) {
      const uint64_t first = at(0) + kPrimes[2], last = at(size_ - 8);
      return mix(turn(last, 37) * factor + first, (turn(first, 25) + last) * factor, factor);
    }
    if (size_ >= 4) return mix(size_ + (at<uint32_t>(0) << 3), at<uint32_t>(size_ - 4), factor);
    if (size_ == 0) return kPrimes[2];
    const uint64_t front = at<uint8_t>(0) + (at<uint8_t>(size_ / 2) << 8);
    const uint64_t back = size_ + (at<uint8_t>(size_ - 1) << 2);
    return fold(front * kPrimes[2] ^ back * kPrimes[0]) * kPrimes[2];
  }

 private:
  using Pair = std::pair<uint64_t, uint64_t>;
  static constexpr uint64_t kPrimes[] = {0xc3a5c85c97cb3127, 0xb492b66fbe98f273,
                                         0x9ae16a3b2f90404f};

  template <class Word = uint64_t>
  uint64_t at(size_t offset) const {
    Word word;
    std::memcpy(&word, text_ + offset, sizeof word);
    return word;
  }
  static uint64_t turn(uint64_t x, int bits) { return x >> bits | x << (64 - bits); }
  static uint64_t mix(uint64_t a, uint64_t b, uint64_t factor) {
    return fold((b ^ fold((a ^ b) * factor)) * factor) * factor;
  }

  [[gnu::noinline]] uint64_t of_longer(uint64_t factor) const {
    if (size_ > 64) return of_blocks();
    const auto spin = [](uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t extra) {
      return Pair{turn(a + b, 43) + turn(c, 30) + d, a + turn(b + extra, 18) + c};
    };
    const uint64_t first = at(0) * kPrimes[size_ > 32 ? 2 : 1];
    const Pair outer =
        spin(first, at(8), at(size_ - 8) * factor, at(size_ - 16) * kPrimes[2], kPrimes[2]);
    const uint64_t hash = mix(outer.first, outer.second, factor);
    if (size_ <= 32) return hash;
    const Pair inner = spin(at(16) * factor, at(24), (outer.first + at(size_ - 32)) * factor,
                            (hash + at(size_ - 24)) * factor, first);
    return mix(inner.first, inner.second, factor);
  }

  uint64_t of_blocks() const {
    uint64_t x = 81 * kPrimes[2] + at(0), y = 81 * kPrimes[1] + 113;
    uint64_t z = fold(y * kPrimes[2] + 113) * kPrimes[2];
    Pair low, high;
    const auto half = [&](size_t from, uint64_t a, uint64_t b) {
      const uint64_t start = a + at(from), sum = start + at(from + 8) + at(from + 16);
      return Pair{sum + at(from + 24), turn(b + start + at(from + 24), 21) + turn(sum, 44) + start};
    };
    const auto absorb = [&](size_t from, uint64_t factor, uint64_t weight) {
      x = turn(x + y + low.first + at(from + 8), 37) * factor ^ high.second * weight;
      y = turn(y + low.second + at(from + 48), 42) * factor + low.first * weight + at(from + 40);
      z = turn(z + high.first, 33) * factor;
      low = half(from, low.second * factor, x + high.first);
      high = half(from + 32, z + high.second, y + at(from + 16));
      std::swap(x, z);
    };
    for (size_t from = 0; from + 64 < size_; from += 64) absorb(from, kPrimes[1], 1);
    const uint64_t factor = kPrimes[1] + 2 * (z & 0xff);
    high.first += (size_ - 1) % 64, low.first += high.first, high.first += low.first;
    absorb(size_ - 64, factor, 9);
    return mix(mix(low.first, high.first, factor) + fold(y) * kPrimes[0] + z,
               mix(low.second, high.second, factor) + x, factor);
  }

  const char* text_;
  size_t size_;
};

// As in StringToHashBucketFast.
inline uint64_t fingerprint(std::string_view text) { return Fingerprint(text).value(); }

// How SparseCross adds one more feature to a hash.
inline uint64_t extend_cross(uint64_t hash, uint64_t feature) {
  constexpr uint64_t kFactor = 0xc6a4a7935bd1e995;
  return fold(fold((hash ^ kFactor ^ (fold(feature * kFactor) * kFactor)) * kFactor) * kFactor);
}

// SipHash-2-4, as in StringToHashBucketStrong.
inline uint64_t siphash(uint64_t key0, uint64_t key1, std::string_view text) {
  uint64_t a = key0 ^ 0x736f6d6570736575, b = key1 ^ 0x646f72616e646f6d;
  uint64_t c = key0 ^ 0x6c7967656e657261, d = key1 ^ 0x7465646279746573;
  const auto rotate = [](uint64_t x, int bits) { return x << bits | x >> (64 - bits); };
  const auto mix = [&](int rounds) {
    while (rounds--) {
      a += b, b = rotate(b, 13) ^ a, a = rotate(a, 32);
      c += d, d = rotate(d, 16) ^ c;
      a += d, d = rotate(d, 21) ^ a;
      c += b, b = rotate(b, 17) ^ c, c = rotate(c, 32);
    }
  };
  const auto absorb = [&](uint64_t block) { d ^= block, mix(2), a ^= block; };

  uint64_t last = uint64_t{text.size()} << 56;
  for (uint64_t block; text.size() >= sizeof block; text.remove_prefix(sizeof block)) {
    std::memcpy(&block, text.data(), sizeof block);
    absorb(block);
  }
  for (size_t i = 0; i < text.size(); ++i) last |= uint64_t{uint8_t(text[i])} << (8 * i);
  absorb(last);
  c ^= 0xff;
  mix(4);
  return a ^ b ^ c ^ d;
}

// `x % divisor` by multiplication. The estimated quotient is at most one too small.
class Modulus {
 public:
  explicit Modulus(uint64_t divisor) : divisor_(divisor), inverse_(~uint64_t{0} / divisor) {}

  uint64_t operator()(uint64_t x) const {
    const uint64_t quotient = static_cast<unsigned __int128>(x) * inverse_ >> 64;
    const uint64_t rest = x - quotient * divisor_;
    return rest >= divisor_ ? rest - divisor_ : rest;
  }

 private:
  uint64_t divisor_, inverse_;
};

}  // namespace opweld::columns
