// The CPU's reads of quant/codecs/minifloat.py. planes.h describes the members.
#pragma once

#include "products.h"

namespace rimuru {
namespace {

// With its exponent widened by zeros, a code is a float16 that is too small by `kUnit`, which scales make up.
// Subnormal codes become subnormal halves, which convert at full speed where subnormal floats would not.
template <int kExponentBits, int kFractionBits>
struct Minifloat {
  static constexpr int kBits = 1 + kExponentBits + kFractionBits;
  static constexpr bool kHasOffsets = false;
  static constexpr float kZero = 0, kUnit = 1 << (16 - (1 << (kExponentBits - 1)));

  template <class V, int kPlane>
  RIMURU_INLINE static typename V::Floats decode(const char* words) {
    constexpr int16_t kKept = -0x8000 | ((1 << (kBits - 1)) - 1) << (10 - kFractionBits);
    const auto at_top = load<typename V::Shorts>(words) << (16 - (kPlane + 1) * kBits);
    return V::from_halves(at_top >> (5 - kExponentBits) & kKept);
  }
};

struct Fp8 : Minifloat<4, 3>, Planes<Fp8> {
  static constexpr const char* kName = "fp8";
  static constexpr int kFewestTileTokens = 4;
  static constexpr bool kFitsByte = false;

  template <class V, class F>
  RIMURU_INLINE static typename V::Floats scales(const char* page, const Projection& matrix, int64_t group) {
    return load_floats<V, Float32>(page + matrix.parts[1].at + group * int64_t{sizeof(float)}) * kUnit;
  }
};

struct Fp4 : Minifloat<2, 1>, Planes<Fp4> {
  static constexpr const char* kName = "fp4";
  static constexpr int kFewestTileTokens = 5;
  static constexpr bool kFitsByte = true;
  static constexpr float kByteZero = 12, kByteUnit = 0.5f / kUnit;

  // 2^(byte - 127). The least, which is subnormal, reads as 0.
  template <class V, class F>
  RIMURU_INLINE static typename V::Floats scales(const char* page, const Projection& matrix, int64_t group) {
    return (typename V::Floats)(V::load_bytes(page + matrix.parts[1].at + group) << 23) * kUnit;
  }

  template <class V>
  RIMURU_INLINE static typename V::Words to_bytes(typename V::Words codes) {
    static constexpr uint8_t kBytes[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return V::pick_bytes(V::repeat(kBytes), codes);
  }
};

}  // namespace
}  // namespace rimuru
