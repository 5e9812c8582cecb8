#include "kernel.h"

#ifdef RIMURU_HAS_AVX512
#define RIMURU_TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,avx512bf16,fma")))
#include "avx512_vectors.h"
#include "codecs/registry.h"
#include "dot_kernel.h"

namespace rimuru {
namespace {

struct Lanes : Vectors {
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

std::optional<Kernel> avx512_bf16_kernel(const Projection& matrix) {
  if (matrix.plain()) return DotKernel<Lanes>::describe();
  if (LosslessCodecs::has(matrix)) return lossless_kernel<Lanes>(matrix);
  return std::nullopt;
}

}  // namespace rimuru
#endif
