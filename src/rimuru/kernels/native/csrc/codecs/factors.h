// A block's scales and offsets, widened to the floats that a `Decoder` takes.
#pragma once

#include "planes.h"

namespace rimuru {
namespace {

// Each is [rows, groups], of one half.
struct Factors {
  const float *scales, *offsets;
};

// Works backwards in whole vectors, so the last one begins early: in the page, where codes come before the
// scales, and in the slack that `max_factors` leaves.
template <class V, class C, class F>
RIMURU_INLINE Factors widen_factors(const Block& block, int half, float* scratch) {
  const Projection matrix = *block.matrix;  // a copy, which the stores below cannot change
  const int64_t groups = groups_of(matrix), first = block.first_row(half) * groups, count = block.rows * groups;
  const char* page = block.page;
  float* scales = scratch + half * 2 * (count + kMaxLanes) + kMaxLanes;
  float* offsets = scales + count + kMaxLanes;
  for (int64_t i = count - V::kLanes; i > -V::kLanes; i -= V::kLanes) {
    const auto scale = C::template scales<V, F>(page, matrix, first + i);
    std::memcpy(scales + i, &scale, sizeof scale);
    if constexpr (C::kHasOffsets) {
      const auto offset = C::template offsets<V>(page, matrix, first + i, scale);
      std::memcpy(offsets + i, &offset, sizeof offset);
    }
  }
  return {scales, offsets};
}

}  // namespace
}  // namespace rimuru
