// What the kernels that use 512-bit registers share. vectors.h and dot_kernel.h describe the members.
#pragma once

#include <immintrin.h>

namespace rimuru {
namespace {

struct Vectors {
  using Floats = __m512;
  using Sum = Floats;
  typedef int32_t Ints __attribute__((vector_size(64)));
  typedef int16_t Shorts __attribute__((vector_size(32)));
  typedef int16_t Pairs __attribute__((vector_size(64)));
  typedef uint16_t UnsignedPairs __attribute__((vector_size(64)));
  static constexpr int kLanes = 16, kTokens = 6, kDecodedTokens = 4;
  static constexpr bool kLooksUp = true, kMultipliesPairs = true;

  RIMURU_TARGET static Ints load_bytes(const void* bytes) {
    return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(bytes)));
  }
  RIMURU_TARGET static Ints load_words(const void* words) {
    return (Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256(static_cast<const __m256i*>(words)));
  }
  RIMURU_TARGET static Floats from_halves(Shorts halves) { return _mm512_cvtph_ps((__m256i)halves); }
  RIMURU_TARGET static Floats look_up(Floats table, Ints codes) {
    return _mm512_permutexvar_ps((__m512i)codes, table);
  }
  RIMURU_TARGET static Floats pick_floats(Floats table, Ints indices) { return look_up(table, indices); }
  RIMURU_TARGET static UnsignedPairs load_planes(const void* words) {
    return (UnsignedPairs)_mm512_broadcast_i64x4(_mm256_loadu_si256(static_cast<const __m256i*>(words)));
  }
  RIMURU_TARGET static Pairs pick_pairs(const uint8_t (&table)[16], Pairs indices) {
    const __m512i repeated = _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table)));
    return (Pairs)_mm512_maskz_shuffle_epi8(0x5555555555555555, repeated, (__m512i)indices);
  }
  RIMURU_TARGET static Pairs widen_octets(const uint64_t (&octets)[4]) {
    return (Pairs)_mm512_cvtepu8_epi16(_mm256_set_epi64x(octets[3], octets[2], octets[1], octets[0]));
  }
  RIMURU_TARGET static Ints multiply_pairs(Pairs a, Pairs b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

  // Within each group of four lanes: a0 + a2, b0 + b2, a1 + a3, b1 + b3.
  RIMURU_TARGET static Sum fold(Sum a, Sum b) { return _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b); }
  RIMURU_TARGET static void reduce(Sum a, Sum b, Sum c, Sum d, float* out) {
    const Sum ab = fold(a, b), cd = fold(c, d);
    const Sum abcd = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
    const __m256 totals = _mm512_castps512_ps256(abcd) + _mm512_extractf32x8_ps(abcd, 1);
    _mm_storeu_ps(out, _mm256_castps256_ps128(totals) + _mm256_extractf128_ps(totals, 1));
  }
};

}  // namespace
}  // namespace rimuru
