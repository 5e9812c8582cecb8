#include "kernel.h"

#ifdef RIMURU_HAS_AVX2
#include <immintrin.h>

#define RIMURU_TARGET __attribute__((target("avx2,fma,f16c")))
#include "dot_kernel.h"
#include "quantised_kernel.h"

namespace rimuru {
namespace {

struct Vectors {
  using Floats = __m256;
  using Sum = Floats;
  typedef int32_t Ints __attribute__((vector_size(32)));
  typedef int16_t Shorts __attribute__((vector_size(16)));
  static constexpr int kLanes = 8, kDecodedTokens = 4;
  static constexpr bool kLooksUp = false;

  RIMURU_TARGET static Ints load_bytes(const void* bytes) {
    return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(bytes)));
  }
  RIMURU_TARGET static Ints load_words(const void* words) {
    return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(words)));
  }
  RIMURU_TARGET static Floats from_halves(Shorts halves) { return _mm256_cvtph_ps((__m128i)halves); }
  RIMURU_TARGET static void reduce(Sum a, Sum b, Sum c, Sum d, float* out) {
    const __m256 totals = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    _mm_storeu_ps(out, _mm256_castps256_ps128(totals) + _mm256_extractf128_ps(totals, 1));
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

Kernel avx2_kernel(Dtype dtype, Code code) {
  return code == Code::kPlain ? dot_kernel<Lanes>(dtype) : quantised_kernel<Vectors>(dtype, code);
}

}  // namespace rimuru
#endif
