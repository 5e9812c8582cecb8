// Four lanes in the compiler's generic vectors, which become SSE2, NEON or scalar code.
#define RIMURU_TARGET
#include "dot_kernel.h"

namespace rimuru {
namespace {

template <class F>
struct Lanes {
  using Weight = F;
  using Staged = Float32;
  typedef float Sum __attribute__((vector_size(16)));
  static constexpr int kValues = 4;
  static constexpr int kTokens = 2;

  static Sum load_staged(const float* values) {
    Sum vector;
    std::memcpy(&vector, values, sizeof vector);
    return vector;
  }
  static Sum load_weights(const typename F::Value* values) {
    float wide[kValues];
#pragma GCC unroll 1  // left a loop, it is vectorised
    for (int i = 0; i < kValues; ++i) wide[i] = F::widen(values[i]);
    return load_staged(wide);
  }
  static Sum accumulate(Sum sum, Sum weights, Sum inputs) { return sum + weights * inputs; }
  static float total(Sum sum) { return (sum[0] + sum[1]) + (sum[2] + sum[3]); }
  static void reduce(Sum a, Sum b, Sum c, Sum d, float* out) {
    out[0] = total(a), out[1] = total(b), out[2] = total(c), out[3] = total(d);
  }
};

}  // namespace

Kernel portable_kernel(Format format) { return dot_kernel<Lanes>(format); }

}  // namespace rimuru
