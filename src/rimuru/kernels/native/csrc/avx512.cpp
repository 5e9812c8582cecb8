#include "kernel.h"

#ifdef RIMURU_HAS_AVX512
#define RIMURU_TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,fma")))
#include "avx512_vectors.h"
#include "dot_kernel.h"
#include "quantised_kernel.h"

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

Kernel avx512_kernel(Dtype dtype, Code code) {
  return code == Code::kPlain ? dot_kernel<Lanes>(dtype) : quantised_kernel<Vectors>(dtype, code);
}

}  // namespace rimuru
#endif
