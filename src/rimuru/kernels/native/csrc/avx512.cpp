#include "kernel.h"

#ifdef RIMURU_HAS_AVX512
#include <immintrin.h>

#define RIMURU_TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,avx512bf16,fma")))
#include "dot_kernel.h"

namespace rimuru {
namespace {

struct Registers {
  using Sum = __m512;
  static constexpr int kTokens = 6;

  // Within each group of four lanes: a0 + a2, b0 + b2, a1 + a3, b1 + b3.
  RIMURU_TARGET static Sum fold(Sum a, Sum b) { return _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b); }
  RIMURU_TARGET static void reduce(Sum a, Sum b, Sum c, Sum d, float* out) {
    const Sum ab = fold(a, b), cd = fold(c, d);
    const Sum abcd = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
    const __m256 totals = _mm512_castps512_ps256(abcd) + _mm512_extractf32x8_ps(abcd, 1);
    _mm_storeu_ps(out, _mm256_castps256_ps128(totals) + _mm256_extractf128_ps(totals, 1));
  }
};

template <class F>
struct Lanes : Registers {
  using Weight = F;
  using Staged = Float32;
  static constexpr int kValues = 16;

  RIMURU_TARGET static __m512 load_staged(const float* values) { return _mm512_loadu_ps(values); }
  RIMURU_TARGET static __m512 load_weights(const typename F::Value* values) {
    if constexpr (std::is_same_v<F, Float32>) {
      return _mm512_loadu_ps(values);
    } else {
      return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(values)));
    }
  }
  RIMURU_TARGET static Sum accumulate(Sum sum, __m512 weights, __m512 inputs) {
    return _mm512_fmadd_ps(weights, inputs, sum);
  }
};

template <>
struct Lanes<BFloat16> : Registers {
  using Weight = BFloat16;
  using Staged = BFloat16;
  static constexpr int kValues = 32;

  RIMURU_TARGET static __m512bh load_staged(const uint16_t* values) {
    return (__m512bh)_mm512_loadu_si512(values);
  }
  RIMURU_TARGET static __m512bh load_weights(const uint16_t* values) { return load_staged(values); }
  RIMURU_TARGET static Sum accumulate(Sum sum, __m512bh weights, __m512bh inputs) {
    return _mm512_dpbf16_ps(sum, weights, inputs);
  }
};

}  // namespace

Kernel avx512_kernel(Format format) { return dot_kernel<Lanes>(format); }

}  // namespace rimuru
#endif
