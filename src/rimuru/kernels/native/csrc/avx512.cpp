#include "kernel.h"

#ifdef RIMURU_HAS_AVX512
#define RIMURU_TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,fma")))
#include "avx512_vectors.h"
#include "codecs/registry.h"
#include "dot_kernel.h"
#include "instruction_sets.h"

namespace rimuru {
namespace {

template <class F>
struct Lanes : Vectors {
  using Weight = F;
  using Staged = Float32;
  static constexpr int kValues = 16;

  RIMURU_TARGET static __m512 load_staged(const float* values) { return _mm512_loadu_ps(values); }
  RIMURU_TARGET static __m512 load_weights(const typename F::Value* values) {
    return load_floats<Vectors, F>(reinterpret_cast<const char*>(values));
  }
  RIMURU_TARGET static Sum accumulate(Sum sum, __m512 weights, __m512 inputs) {
    return _mm512_fmadd_ps(weights, inputs, sum);
  }
};

}  // namespace

Kernel avx512_kernel(Dtype dtype, const Projection& matrix) {
  if (matrix.plain()) return dot_kernel<Lanes>(dtype);
  if (LosslessCodecs::has(matrix)) return lossless_kernel<Lanes<BFloat16>>(matrix);
  const Kernel in_floats = float_kernel<Vectors>(dtype, matrix);
  return can_use_avx512_vnni() ? avx512_vnni_kernel(dtype, matrix).value_or(in_floats) : in_floats;
}

}  // namespace rimuru
#endif
