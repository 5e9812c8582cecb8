// A block's scales and zeros, widened to the floats that a `Decoder` takes.
#pragma once

#include "codes.h"
#include "prefetch.h"

namespace rimuru {
namespace {

// V::kLanes values of type F.
template <class V, class F>
RIMURU_INLINE typename V::Floats load_floats(const char* values) {
  using Floats = typename V::Floats;
  if constexpr (std::is_same_v<F, PowerOfTwo>) return (Floats)(V::load_bytes(values) << 23);
  if constexpr (std::is_same_v<F, BFloat16>) return (Floats)(V::load_words(values) << 16);
  if constexpr (std::is_same_v<F, Float16>) return V::from_halves(load<typename V::Shorts>(values));
  return load<Floats>(values);
}

// Each is [rows, groups], of one half.
struct Factors {
  const float *scales, *offsets;
};

// Works backwards in whole vectors, so the last one begins early: in the page, where codes come before the
// scales, and in the slack that `max_factors` leaves.
template <class V, class C, class F>
RIMURU_INLINE Factors widen_factors(const Block& block, int half, float* scratch) {
  using Scale = typename C::template Scale<F>;
  using Floats = typename V::Floats;
  const Projection& matrix = *block.matrix;
  const int64_t first = block.first_row(half) * matrix.groups, count = int64_t{block.rows} * matrix.groups;
  float* scales = scratch + half * 2 * (count + kMaxLanes) + kMaxLanes;
  float* offsets = scales + count + kMaxLanes;
  const char* stored = block.page + matrix.scales_at;
  const char* zeros = matrix.zeros_at == Projection::kAbsent ? nullptr : block.page + matrix.zeros_at;
  for (int64_t i = count - V::kLanes; i > -V::kLanes; i -= V::kLanes) {
    const Floats scale =
        load_floats<V, Scale>(stored + (first + i) * int64_t{sizeof(typename Scale::Value)}) * C::kUnit;
    std::memcpy(scales + i, &scale, sizeof scale);
    if constexpr (C::kZero != 0) {
      Floats zero = C::kZero - Floats{};
      if (zeros) zero = __builtin_convertvector(V::load_bytes(zeros + first + i), Floats);
      const Floats offset = -zero * scale;
      std::memcpy(offsets + i, &offset, sizeof offset);
    }
  }
  return {scales, offsets};
}

template <class C, class F>
RIMURU_INLINE void prefetch_factors(const Block& block) {
  if (block.rows == 0) return;
  constexpr int64_t kScaleBytes = sizeof(typename C::template Scale<F>::Value);
  const Projection& matrix = *block.matrix;
  for (int half = 0; half < 2; ++half) {
    const int64_t first = block.first_row(half) * matrix.groups, count = int64_t{block.rows} * matrix.groups;
    prefetch(block.page + matrix.scales_at + first * kScaleBytes, count * kScaleBytes);
    if (matrix.zeros_at != Projection::kAbsent) prefetch(block.page + matrix.zeros_at + first, count);
  }
}

}  // namespace
}  // namespace rimuru
