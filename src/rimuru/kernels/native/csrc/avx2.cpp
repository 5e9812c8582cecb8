#include "kernel.h"

#ifdef RIMURU_HAS_AVX2
#include <immintrin.h>

#define RIMURU_TARGET __attribute__((target("avx2,fma,f16c")))
#include "dot_kernel.h"

namespace rimuru {
namespace {

template <class F>
struct Lanes {
  using Weight = F;
  using Staged = Float32;
  using Sum = __m256;
  static constexpr int kValues = 8;
  static constexpr int kTokens = 3;

  RIMURU_TARGET static __m256 load_staged(const float* values) { return _mm256_loadu_ps(values); }
  RIMURU_TARGET static __m256 load_weights(const typename F::Value* values) {
    if constexpr (std::is_same_v<F, Float32>) {
      return _mm256_loadu_ps(values);
    } else {
      const __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(values));
      if constexpr (std::is_same_v<F, Float16>) return _mm256_cvtph_ps(narrow);
      return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(narrow), 16));
    }
  }
  RIMURU_TARGET static Sum accumulate(Sum sum, __m256 weights, __m256 inputs) {
    return _mm256_fmadd_ps(weights, inputs, sum);
  }
  RIMURU_TARGET static void reduce(Sum a, Sum b, Sum c, Sum d, float* out) {
    const __m256 totals = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    _mm_storeu_ps(out, _mm256_castps256_ps128(totals) + _mm256_extractf128_ps(totals, 1));
  }
};

}  // namespace

Kernel avx2_kernel(Format format) { return dot_kernel<Lanes>(format); }

}  // namespace rimuru
#endif
