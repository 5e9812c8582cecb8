// Activations as 16-bit integers, in the order in which integer_product.h and byte_product.h take codes.
//
// A step is 8 * V::kLanes columns. Each lane takes eight of them from one span: four neighbours in plane 0,
// and the four above those in plane 1, or the next four where scales change within a span. The eight share a
// power of two, so each is off by up to about 2^-15 of their largest, and all together by less than rounding
// to float16 may move that one. An outlier blurs only seven others. NaN or infinity makes the lane's factor NaN.
#pragma once

#include <algorithm>
#include <iterator>

#include "factors.h"

namespace rimuru {
namespace {

constexpr int kLaneCodes = 8;

constexpr int span_of_lane(int lane) { return lane / 8 * 2 + lane / 2 % 2; }

// The first of a lane's four in a plane.
template <int kGroup>
constexpr int column_of(int lane, int plane) {
  if (kGroup < kSpanCodes) return column_of<kSpanCodes>(lane / 4 * 4 + lane % 2 * 2 + plane, lane / 2 % 2);
  return span_of_lane(lane) * kSpanCodes + plane * kSpanWords + lane / 4 % 2 * 8 + lane % 2 * 4;
}

// One token's step. A value is (256 * high + low) * factor, where both digits are signed bytes.
template <class V>
struct FixedPoint {
  typename V::Words high[2], low[2];  // by plane
  typename V::Floats factor, total;   // `total` is the sum of the lane's values
};

// The first of the two 16-bit floats in each lane.
template <class V, class F>
RIMURU_INLINE typename V::Floats widen_first(typename V::Words pairs) {
  if constexpr (std::is_same_v<F, BFloat16>) return (typename V::Floats)(pairs << 16);
  return V::from_halves(__builtin_convertvector(pairs, typename V::Shorts));
}

// The step from column `first` on, of a `row` of type F that has zeros beyond its `length`.
template <class V, class F, int kGroup = kSpanCodes>
RIMURU_INLINE FixedPoint<V> to_fixed_point(const char* row, int first, int length) {
  using Floats = typename V::Floats;
  using Words = typename V::Words;
  using Value = typename F::Value;
  const Value* step = reinterpret_cast<const Value*>(row) + first;
  Value padded[kLaneCodes * V::kLanes];
  if (length - first < kLaneCodes * V::kLanes) {
    std::fill(std::copy_n(step, std::max(length - first, 0), padded), std::end(padded), Value{});
    step = padded;
  }
  Floats values[kLaneCodes];
  Words largest{};  // as bits, in which order NaN lies beyond infinity
#pragma GCC unroll 4
  for (int i = 0; i < kLaneCodes; i += 2) {
    uint32_t pairs[V::kLanes];
#pragma GCC unroll 16
    for (int lane = 0; lane < V::kLanes; ++lane) {
      pairs[lane] = load<uint32_t>(step + column_of<kGroup>(lane, i / 4) + i % 4);
    }
    for (int j = 0; j < 2; ++j) {
      values[i + j] = widen_first<V, F>(load<Words>(pairs) >> 16 * j);
      const Words magnitude = (Words)values[i + j] & 0x7fffffff;
      largest = magnitude > largest ? magnitude : largest;
    }
  }
  // The digits reach 32639, just short of 2^15 * 255 / 256, so from that fraction on the next exponent holds.
  // The least exponent keeps the factor normal, even times a format's kByteUnit.
  constexpr uint32_t kLeastExponent = 32, kPoint = 14;
  Words exponent = (largest + (1 << 16)) >> 23;
  exponent = exponent < kLeastExponent ? kLeastExponent : exponent;
  const Floats inverse = (Floats)((2 * 127 + kPoint - exponent) << 23);

  FixedPoint<V> fixed{};
  fixed.factor = (Floats)(largest < 0x7f800000 ? (exponent - kPoint) << 23 : 0x7fc00000);
#pragma GCC unroll 8
  for (int i = 0; i < kLaneCodes; ++i) {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    const Floats shifted = values[i] * inverse + 0x1.8p23f;
    fixed.low[i / 4] |= ((Words)shifted & 0xff) << i % 4 * 8;
    fixed.high[i / 4] |= (((Words)shifted + 0x80) >> 8 & 0xff) << i % 4 * 8;
    fixed.total += shifted - 0x1.8p23f;
  }
  fixed.total *= fixed.factor;
  return fixed;
}

}  // namespace
}  // namespace rimuru
