// The compiler's generic vectors, which become SSE2, NEON or scalar code.
#define RIMURU_TARGET
#include "codecs/registry.h"
#include "dot_kernel.h"

namespace rimuru {
namespace {

struct Vectors {
  typedef float Floats __attribute__((vector_size(16)));
  using Sum = Floats;
  typedef int32_t Ints __attribute__((vector_size(16)));
  typedef uint32_t Words __attribute__((vector_size(16)));
  typedef int16_t Shorts __attribute__((vector_size(8)));
  typedef int16_t Pairs __attribute__((vector_size(16)));
  typedef uint16_t UnsignedPairs __attribute__((vector_size(16)));
  static constexpr int kLanes = 4, kDecodedTokens = 2;
  static constexpr bool kLooksUp = false, kMultipliesPairs = false;

  static Ints load_bytes(const void* bytes) {
    typedef uint8_t Narrow __attribute__((vector_size(4)));
    return __builtin_convertvector(load<Narrow>(bytes), Ints);
  }
  static Ints load_words(const void* words) {
    typedef uint16_t Narrow __attribute__((vector_size(8)));
    return __builtin_convertvector(load<Narrow>(words), Ints);
  }
  static Floats from_halves(Shorts halves) { return Float16::widen<Floats>((Words)load_words(&halves)); }
  static Floats pick_floats(Floats table, Ints at) { return Floats{table[at[0]], table[at[1]], table[at[2]], table[at[3]]}; }
  static UnsignedPairs load_planes(const void* words) { return load<UnsignedPairs>(words); }
  static Pairs pick_pairs(const uint8_t (&table)[16], Pairs indices) {
    for (int lane = 0; lane < 2 * kLanes; ++lane) indices[lane] = table[indices[lane]];
    return indices;
  }
  static Pairs widen_octets(const uint64_t (&octets)[1]) {
    typedef uint8_t Narrow __attribute__((vector_size(8)));
    return __builtin_convertvector(load<Narrow>(octets), Pairs);
  }
  static float total(Sum sum) { return (sum[0] + sum[1]) + (sum[2] + sum[3]); }
  static void reduce(Sum a, Sum b, Sum c, Sum d, float* out) {
    out[0] = total(a), out[1] = total(b), out[2] = total(c), out[3] = total(d);
  }
};

// Weights and activations are loaded alike, so the order of values within an operand does not matter.
template <class F>
struct Lanes : Vectors {
  using Weight = F;
  using Staged = F;
  struct Operand {
    Floats first, second;
  };
  static constexpr int kValues = 8;
  static constexpr int kTokens = 2;

  static Operand load_staged(const typename F::Value* values) {
    Words words;
    std::memcpy(&words, values, sizeof words);
    if constexpr (std::is_same_v<F, Float32>) {
      Floats more;
      std::memcpy(&more, values + 4, sizeof more);
      return {bit_cast<Floats>(words), more};
    } else {
      return {F::template widen<Floats>(words), F::template widen<Floats>(words >> 16)};
    }
  }
  static Operand load_weights(const typename F::Value* values) { return load_staged(values); }
  static Sum accumulate(Sum sum, Operand weights, Operand inputs) {
    return sum + (weights.first * inputs.first + weights.second * inputs.second);
  }
};

}  // namespace

Kernel portable_kernel(Dtype dtype, const Projection& matrix) {
  if (LosslessCodecs::has(matrix)) return lossless_kernel<Lanes<BFloat16>>(matrix);
  return matrix.plain() ? dot_kernel<Lanes>(dtype) : float_kernel<Vectors>(dtype, matrix);
}

}  // namespace rimuru
