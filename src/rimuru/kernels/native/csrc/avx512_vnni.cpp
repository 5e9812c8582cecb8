#include "kernel.h"

#ifdef RIMURU_HAS_AVX512
#define RIMURU_TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,fma")))
#include "avx512_vectors.h"
#include "codecs/registry.h"

namespace rimuru {
namespace {

struct ByteVectors : Vectors {
  typedef uint32_t Words __attribute__((vector_size(64)));
  static constexpr int kMaxCodeBits = 8, kRowsTogether = 4;

  RIMURU_TARGET static Words pick_bytes(Words table, Words indices) {
    return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
  }
  RIMURU_TARGET static Words repeat(const uint8_t (&bytes)[16]) {
    return (Words)_mm512_broadcast_i32x4(load<__m128i>(bytes));
  }
  RIMURU_TARGET static Words rotate(Words words, Words counts) {
    return (Words)_mm512_rolv_epi32((__m512i)words, (__m512i)counts);
  }
  RIMURU_INLINE static void unzip(Words (&both)[2]) {
    const __m512 first = (__m512)both[0], second = (__m512)both[1];
    both[0] = (Words)_mm512_shuffle_ps(first, second, 0x88);
    both[1] = (Words)_mm512_shuffle_ps(first, second, 0xdd);
  }
  template <int kPlane>
  RIMURU_TARGET static Words gather_plane(Words first, Words second) {
    const __m512i eighths = _mm512_setr_epi64(0, 4, 2, 6, 8, 12, 10, 14) + kPlane;
    return (Words)_mm512_permutex2var_epi64((__m512i)first, eighths, (__m512i)second);
  }
  RIMURU_INLINE static void dot(const Words (*codes)[2], const Words (&high)[2], const Words (&low)[2],
                                Ints (&sums)[kRowsTogether]) {
    for (Ints& sum : sums) sum = Ints{};
    add(codes, high, sums);
    for (Ints& sum : sums) sum *= 256;
    add(codes, low, sums);
  }

 private:
  RIMURU_INLINE static void add(const Words (*codes)[2], const Words (&digits)[2], Ints* sums) {
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kRowsTogether; ++i) {
      const int row = i % kRowsTogether, plane = i / kRowsTogether;
      sums[row] =
          (Ints)_mm512_dpbusd_epi32((__m512i)sums[row], (__m512i)codes[row][plane], (__m512i)digits[plane]);
    }
  }
};

}  // namespace

std::optional<Kernel> avx512_vnni_kernel(Dtype dtype, const Projection& matrix) {
  return integer_kernel<ByteVectors>(dtype, matrix);
}

}  // namespace rimuru
#endif
