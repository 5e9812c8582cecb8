// The types of activations, biases and plain weights.
#pragma once

#include <cstdint>
#include <cstring>

namespace rimuru {

enum class Dtype : int32_t { kBFloat16, kFloat16, kFloat32 };

constexpr int64_t value_bytes(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

template <class To, class From>
inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// `widen` converts the low half of a 32-bit word, or of each in a vector. `narrow` rounds to nearest even.
// Both only select and never branch, so loops over them vectorise.
struct BFloat16 {
  using Value = uint16_t;

  template <class Real, class Bits>
  static Real widen(Bits bits) {
    return bit_cast<Real>(bits << 16);
  }
  static Value narrow(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct Float16 {
  using Value = uint16_t;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  template <class Real, class Bits>
  static Real widen(Bits bits) {
    const Bits magnitude = bits & 0x7fff;
    const Bits normal = (magnitude << 13) + kRebias;
    // Read as 2^-14 * (1 + fraction), a subnormal is too large by just 2^-14.
    const Bits subnormal = bit_cast<Bits>(bit_cast<Real>(normal + (1 << 23)) - 0x1p-14f);
    const Bits wide = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal + kRebias;
    return bit_cast<Real>((bits & 0x8000) << 16 | wide);
  }
  static Value narrow(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value) & 0x7fffffff;
    const float magnitude = bit_cast<float>(bits);
    // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(magnitude + 0.5f) - bit_cast<uint32_t>(0.5f);
    const uint32_t normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
    const uint32_t finite = magnitude < 0x1p-14f ? subnormal : normal;
    const uint32_t beyond = value != value ? 0x7e00 : 0x7c00;
    return (bit_cast<uint32_t>(value) >> 16 & 0x8000) | (magnitude < 0x1p16f ? finite : beyond);
  }
};

struct Float32 {
  using Value = float;
  static Value narrow(float value) { return value; }
};

template <class F>
inline float to_float(typename F::Value value) {
  if constexpr (sizeof(value) == sizeof(float)) {
    return value;
  } else {
    return F::template widen<float>(uint32_t{value});
  }
}

// Calls `use` with a value of the type that `dtype` names.
template <class Use>
auto with_dtype(Dtype dtype, Use use) {
  if (dtype == Dtype::kBFloat16) return use(BFloat16{});
  if (dtype == Dtype::kFloat16) return use(Float16{});
  return use(Float32{});
}

}  // namespace rimuru
