// The hashes behind TensorFlow's bucket ops. Their values are part of every trained model.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

// FarmHash, as TensorFlow exports it.
namespace util {
__attribute__((visibility("default"))) uint64_t Fingerprint64(const char* text, size_t length);
}

namespace opweld::columns {

// As in StringToHashBucketFast.
inline uint64_t fingerprint(std::string_view text) {
  return util::Fingerprint64(text.data(), text.size());
}

// How SparseCross adds one more feature to a hash.
inline uint64_t extend_cross(uint64_t hash, uint64_t feature) {
  constexpr uint64_t kFactor = 0xc6a4a7935bd1e995;
  const auto fold = [](uint64_t x) { return x ^ (x >> 47); };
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
