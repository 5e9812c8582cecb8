// What the codecs of quant/codecs/planes.py share. Compiled for each instruction set, as epilogue.h is.
//
// Kernels read a row in spans of 32 codes, which never straddle two groups. A span is 16 words of 16 bits:
// its first 16 codes are the words' lowest bits (plane 0), and the rest lie just above them (plane 1).
// A weight is its decoded code times its group's scale, plus any offset.
//
// Such a codec C derives from Planes<C> (products.h), and gives:
//   kBits
//   decode<V, kPlane>  one plane of V::kLanes words
//   scales<V, F>       of V::kLanes groups, beside activations of type F
//   kHasOffsets        if so, offsets<V> of those groups, and whether a matrix stores_offsets. Where it does
//                      not, each is -kZero times its scale
//   kFitsByte          whether its values are small multiples of one number. If so, for integer_product.h:
//   to_bytes<V>        from codes, one to a byte, to bytes for which decode = (byte - kByteZero) * kByteUnit
#pragma once

#include "../kernel.h"
#include "../vectors.h"

namespace rimuru {
namespace {

constexpr int kSpanCodes = 32, kSpanWords = 16;

inline int group_of(const Projection& matrix) { return matrix.settings[0]; }  // columns that share a scale
inline int groups_of(const Projection& matrix) { return matrix.settings[1]; }  // in a row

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
    if constexpr (C::kHasOffsets) offset_ = *offset - Floats{};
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
    return C::kHasOffsets ? scaled + offset_ : scaled;
  }

  Floats scale_, offset_{};
};

}  // namespace
}  // namespace rimuru
