// The CPU's read of quant/codecs/integer.py. planes.h describes the members.
#pragma once

#include "products.h"

namespace rimuru {
namespace {

template <int kCodeBits>
struct Integer : Planes<Integer<kCodeBits>> {
  static constexpr const char* kName = kCodeBits == 4 ? "int4" : "int8";
  static constexpr int kBits = kCodeBits, kFewestTileTokens = kBits == 4 ? 5 : 7;
  static constexpr bool kHasOffsets = true, kFitsByte = true;
  static constexpr float kZero = 1 << (kBits - 1), kByteZero = 0, kByteUnit = 1;

  static bool stores_offsets(const Projection& matrix) { return matrix.parts[2].row_bytes != 0; }

  template <class V, class F>
  RIMURU_INLINE static typename V::Floats scales(const char* page, const Projection& matrix, int64_t group) {
    return load_floats<V, F>(page + matrix.parts[1].at + group * int64_t{sizeof(typename F::Value)});
  }

  template <class V>
  RIMURU_INLINE static typename V::Floats offsets(const char* page, const Projection& matrix, int64_t group,
                                                  typename V::Floats scales) {
    if (!stores_offsets(matrix)) return -kZero * scales;
    return -__builtin_convertvector(V::load_bytes(page + matrix.parts[2].at + group), decltype(scales)) * scales;
  }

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

}  // namespace
}  // namespace rimuru
