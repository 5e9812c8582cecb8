#include "kernel.h"

#ifdef RIMURU_HAS_AVX2
#include <immintrin.h>

#define RIMURU_TARGET __attribute__((target("avx2,fma,f16c")))
#include "codecs/registry.h"
#include "dot_kernel.h"

namespace rimuru {
namespace {

struct Vectors {
  using Floats = __m256;
  using Sum = Floats;
  typedef int32_t Ints __attribute__((vector_size(32)));
  typedef int16_t Shorts __attribute__((vector_size(16)));
  typedef int16_t Pairs __attribute__((vector_size(32)));
  typedef uint16_t UnsignedPairs __attribute__((vector_size(32)));
  static constexpr int kLanes = 8, kDecodedTokens = 4;
  static constexpr bool kLooksUp = false, kMultipliesPairs = true;

  RIMURU_TARGET static Ints load_bytes(const void* bytes) {
    return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(bytes)));
  }
  RIMURU_TARGET static Ints load_words(const void* words) {
    return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(words)));
  }
  RIMURU_TARGET static Floats from_halves(Shorts halves) { return _mm256_cvtph_ps((__m128i)halves); }
  RIMURU_TARGET static Floats pick_floats(Floats table, Ints indices) {
    return _mm256_permutevar8x32_ps(table, (__m256i)indices);
  }
  RIMURU_TARGET static UnsignedPairs load_planes(const void* words) { return load<UnsignedPairs>(words); }
  RIMURU_TARGET static Pairs pick_pairs(const uint8_t (&table)[16], Pairs indices) {
    return (Pairs)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)(indices | -0x8000));
  }
  RIMURU_TARGET static Pairs widen_octets(const uint64_t (&octets)[2]) {
    return (Pairs)_mm256_cvtepu8_epi16(_mm_set_epi64x(octets[1], octets[0]));
  }
  RIMURU_TARGET static Ints multiply_pairs(Pairs a, Pairs b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
  RIMURU_TARGET static void reduce(Sum a, Sum b, Sum c, Sum d, float* out) {
    const __m256 totals = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    _mm_storeu_ps(out, _mm256_castps256_ps128(totals) + _mm256_extractf128_ps(totals, 1));
  }
};

struct ByteVectors : Vectors {
  typedef uint32_t Words __attribute__((vector_size(32)));
  static constexpr int kMaxCodeBits = 6;  // wider codes would overflow the sums of 16 bits
  static constexpr int kRowsTogether = 2;

  RIMURU_TARGET static Words pick_bytes(Words table, Words indices) {
    return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
  }
  RIMURU_TARGET static Words repeat(const uint8_t (&bytes)[16]) {
    return (Words)_mm256_broadcastsi128_si256(load<__m128i>(bytes));
  }
  RIMURU_INLINE static void unzip(Words (&both)[2]) {
    const __m256 first = (__m256)both[0], second = (__m256)both[1];
    both[0] = (Words)_mm256_shuffle_ps(first, second, 0x88);
    both[1] = (Words)_mm256_shuffle_ps(first, second, 0xdd);
  }
  RIMURU_INLINE static void dot(const Words (*codes)[2], const Words (&high)[2], const Words (&low)[2],
                                Ints (&sums)[kRowsTogether]) {
    for (int i = 0; i < kRowsTogether; ++i) sums[i] = times(codes[i], high, 256) + times(codes[i], low, 1);
  }

 private:
  RIMURU_TARGET static Ints times(const Words (&codes)[2], const Words (&digits)[2], int16_t worth) {
    const __m256i sums = _mm256_add_epi16(_mm256_maddubs_epi16((__m256i)codes[0], (__m256i)digits[0]),
                                          _mm256_maddubs_epi16((__m256i)codes[1], (__m256i)digits[1]));
    return (Ints)_mm256_madd_epi16(sums, _mm256_set1_epi16(worth));
  }
};

template <class F>
struct Lanes : Vectors {
  using Weight = F;
  using Staged = Float32;
  static constexpr int kValues = 8;
  static constexpr int kTokens = 3;

  RIMURU_TARGET static __m256 load_staged(const float* values) { return _mm256_loadu_ps(values); }
  RIMURU_TARGET static __m256 load_weights(const typename F::Value* values) {
    return load_floats<Vectors, F>(reinterpret_cast<const char*>(values));
  }
  RIMURU_TARGET static Sum accumulate(Sum sum, __m256 weights, __m256 inputs) {
    return _mm256_fmadd_ps(weights, inputs, sum);
  }
};

}  // namespace

Kernel avx2_kernel(Dtype dtype, const Projection& matrix) {
  if (matrix.plain()) return dot_kernel<Lanes>(dtype);
  if (LosslessCodecs::has(matrix)) return lossless_kernel<Lanes<BFloat16>>(matrix);
  return integer_kernel<ByteVectors>(dtype, matrix).value_or(float_kernel<Vectors>(dtype, matrix));
}

}  // namespace rimuru
#endif
