// The rows of pair_product.h as the tile kernel takes them, in the manner of tile_weights.h.
#pragma once

#include "../amx_weights.h"
#include "pair_product.h"

namespace rimuru {
namespace {

template <class C>
class DecodedPairs {
 public:
  static constexpr int kChunkSteps = kQuadColumns / kStepValues;

  RIMURU_INLINE DecodedPairs(const Block& block, const Block& next, int passes, float* scratch)
      : block_(block),
        steps_(divide_up(block.length, kStepValues)),
        groups_(round_up(padded_length(*block.matrix) / C::kGroup, Vectors::kLanes)),
        factors_(scratch),
        ahead_(next, passes * divide_up(steps_, kChunkSteps) * 2 * block.rows) {
    prefetch_small_parts(next);
    const Projection matrix = *block.matrix;
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < block.rows; ++i, scratch += 2 * groups_) {
        const typename C::Row row(block.page, matrix, block.first_row(half) + i);
        for (int group = 0; group < groups_; group += Vectors::kLanes) {
          const GroupFactors<Vectors> factors = row.template factors<Vectors>(group);
          store(scratch + group, factors.scales);
          store(scratch + groups_ + group, factors.offsets);
        }
      }
    }
  }

  struct Buffer {
    explicit Buffer(const Block&) {}
    __m512i steps[2 * kChunkSteps][2][kTile];  // [step, half, row]
  };

  RIMURU_INLINE Step at(int step, Buffer& buffer) {
    if (step % kChunkSteps == 0) {
      expose(&buffer);
      if (step == 0) decode_chunk(0, buffer);
      if (step + kChunkSteps < steps_) decode_chunk(step + kChunkSteps, buffer);
      expose(&buffer);
    }
    const auto& halves = buffer.steps[step % (2 * kChunkSteps)];
    return {halves[0], halves[1], kLineBytes};
  }

 private:
  RIMURU_INLINE __m512 weights(__m256i values, const float* scale) const {
    return _mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(values)) * scale[0] + scale[groups_];
  }

  RIMURU_TARGET void decode_chunk(unsigned first, Buffer& buffer) {
    const Projection matrix = *block_.matrix;
    const unsigned column = first * kStepValues, quad = column / kQuadColumns % 4 * kQuadColumns;
    const float* scales = factors_ + column / C::kGroup;
    auto* out = buffer.steps + first % (2 * kChunkSteps);
    Ahead ahead = ahead_;
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < block_.rows; ++i, scales += 2 * groups_) {
        ahead.step();
        const typename C::Row row(block_.page, matrix, block_.first_row(half) + i);
#pragma GCC unroll 2
        for (int step = 0; step < kChunkSteps; ++step) {
          const int within = step * kStepValues;
          const __m512i values = (__m512i)row.template values<Vectors>(column / kStepColumns, quad + within);
          out[step][half][i] = (__m512i)_mm512_cvtne2ps_pbh(
              weights(_mm512_extracti64x4_epi64(values, 1), scales + (within + kStepValues / 2) / C::kGroup),
              weights(_mm512_castsi512_si256(values), scales + within / C::kGroup));
        }
      }
    }
    ahead_ = ahead;
  }

  const Block& block_;
  const int steps_, groups_;
  const float* const factors_;  // [half, row, scales and offsets, groups_]
  Ahead ahead_;
};

}  // namespace
}  // namespace rimuru
