// The quantised formats, each written once for all instruction sets. Compiled for each, as epilogue.h is.
//
// Kernels read a row in spans of 32 codes, which never straddle two groups. A span is 16 words of 16 bits:
// its first 16 codes are the words' lowest bits (plane 0), and the rest lie just above them (plane 1).
//
// A format gives:
//   kBits, kZero       kZero holds where the page has no zeros; a format whose kZero is 0 never has any
//   Scale<F>           how its scales are stored beside activations of type F
//   decode<V, kPlane>  one plane of V::kLanes words, divided by kUnit
//   kFitsByte          whether its values are small multiples of one number. If so, for integer_product.h:
//   to_bytes<V>        from codes, one to a byte, to bytes for which decode = (byte - kByteZero) * kByteUnit
//
// `V` describes an instruction set:
//   kLanes, and the vectors Floats, Ints and Shorts of as many lanes
//   load_bytes, load_words  unsigned, each into one lane of Ints
//   from_halves             Shorts that hold float16
//   kLooksUp, look_up       picks from 16 floats by the lowest four bits of each lane
#pragma once

#include <type_traits>

#include "kernel.h"

#define RIMURU_INLINE RIMURU_TARGET __attribute__((always_inline)) inline

namespace rimuru {
namespace {

constexpr int kSpanCodes = 32, kSpanWords = 16;

template <class Vector>
RIMURU_INLINE Vector load(const void* memory) {
  Vector vector;
  std::memcpy(&vector, memory, sizeof vector);
  return vector;
}

template <int kCodeBits>
struct Integer {
  static constexpr int kBits = kCodeBits;
  static constexpr float kZero = 1 << (kBits - 1), kUnit = 1;
  template <class F>
  using Scale = F;
  static constexpr bool kFitsByte = true;
  static constexpr float kByteZero = 0, kByteUnit = 1;

  template <class V>
  RIMURU_INLINE static typename V::Words to_bytes(typename V::Words codes) {
    return codes;
  }

  template <class V, int kPlane>
  RIMURU_INLINE static typename V::Floats decode(const char* words) {
    auto codes = V::load_words(words) >> kPlane * kBits;
    if constexpr ((kPlane + 1) * kBits < 16) codes &= (1 << kBits) - 1;
    return __builtin_convertvector(codes, typename V::Floats);
  }
};

// With its exponent widened by zeros, a code is a float16 that is too small by a constant factor.
// Subnormal codes become subnormal halves, which convert at full speed where subnormal floats would not.
template <int kExponentBits, int kFractionBits, class StoredScale>
struct Minifloat {
  static constexpr int kBits = 1 + kExponentBits + kFractionBits;
  static constexpr float kZero = 0, kUnit = 1 << (16 - (1 << (kExponentBits - 1)));
  template <class F>
  using Scale = StoredScale;
  static constexpr bool kFitsByte = false;

  template <class V, int kPlane>
  RIMURU_INLINE static typename V::Floats decode(const char* words) {
    constexpr int16_t kKept = -0x8000 | ((1 << (kBits - 1)) - 1) << (10 - kFractionBits);
    const auto at_top = load<typename V::Shorts>(words) << (16 - (kPlane + 1) * kBits);
    return V::from_halves(at_top >> (5 - kExponentBits) & kKept);
  }
};

// 2^(byte - 127). The least, which is subnormal, reads as 0.
struct PowerOfTwo {
  using Value = uint8_t;
};

struct Fp4 : Minifloat<2, 1, PowerOfTwo> {
  static constexpr bool kFitsByte = true;
  static constexpr float kByteZero = 12, kByteUnit = 0.5f / kUnit;

  template <class V>
  RIMURU_INLINE static typename V::Words to_bytes(typename V::Words codes) {
    static constexpr uint8_t kBytes[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return V::pick_bytes(V::repeat(kBytes), codes);
  }
};

// Calls `use` with a value of the format's type.
template <class Use>
auto with_code(Code code, Use use) {
  if (code == Code::kInt4) return use(Integer<4>{});
  if (code == Code::kInt8) return use(Integer<8>{});
  if (code == Code::kFp8) return use(Minifloat<4, 3, Float32>{});
  return use(Fp4{});
}

// Bytes from a row's start. Two spans of four-bit codes share their words, and the second is read one byte
// further on. The byte that this adds at the end is never used, and is in the page: scales follow codes.
template <class C>
constexpr uint32_t span_offset(uint32_t span) {
  return C::kBits == 8 ? span * 2 * kSpanWords : (span & ~1u) * kSpanWords + (span & 1);
}

// Turns one group's codes into weights: decoded * scale + offset.
template <class V, class C>
class Decoder {
 public:
  using Floats = typename V::Floats;
  static constexpr bool kHasTable = V::kLooksUp && C::kBits == 4;

  Decoder() = default;
  RIMURU_INLINE Decoder(const float* scale, const float* offset) : scale_(*scale - Floats{}) {
    if constexpr (C::kZero != 0) offset_ = *offset - Floats{};
  }

  // The weight for each of the 16 codes.
  RIMURU_INLINE Floats table() const {
    static constexpr uint16_t kCodes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return computed<0>(reinterpret_cast<const char*>(kCodes));
  }

  template <int kPlane>
  RIMURU_INLINE Floats weights(const char* words) const {
    if constexpr (kHasTable) {
      return V::look_up(table(), V::load_words(words) >> kPlane * C::kBits);
    } else {
      return computed<kPlane>(words);
    }
  }

 private:
  template <int kPlane>
  RIMURU_INLINE Floats computed(const char* words) const {
    const Floats scaled = C::template decode<V, kPlane>(words) * scale_;
    return C::kZero != 0 ? scaled + offset_ : scaled;
  }

  Floats scale_, offset_{};
};

}  // namespace
}  // namespace rimuru
