// Weight formats: how one value is stored, and where the matrices lie in an expert's page.
#pragma once

#include <cstdint>
#include <cstring>

namespace rimuru {

enum class Format : int32_t { kBFloat16, kFloat16, kFloat32 };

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

// Two runs of rows that kernels multiply side by side: gate and up, or the upper and lower half of down.
struct Projection {
  int64_t offset;  // bytes from the page's start
  int64_t row_bytes;
  int length;  // values in a row
  int rows;    // in each half
  int second;  // the row at which the second half starts

  int64_t bytes(int count) const { return 2 * count * row_bytes; }
};

// gate_up [2 * width, hidden], gate first, then down [hidden, width].
// Where hidden is odd, the halves of down share their middle row, and both give the same result for it.
struct PageLayout {
  PageLayout(Format format, int hidden, int width)
      : value_bytes(format == Format::kFloat32 ? 4 : 2),
        gate_up{0, hidden * value_bytes, hidden, width, width},
        down{gate_up.bytes(width), width * value_bytes, width, (hidden + 1) / 2, hidden / 2},
        bytes(down.offset + hidden * down.row_bytes) {}

  int64_t value_bytes;
  Projection gate_up, down;
  int64_t bytes;
};

}  // namespace rimuru
