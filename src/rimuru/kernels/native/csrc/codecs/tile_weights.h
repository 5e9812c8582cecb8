// Planes as the tile kernel takes them.
#pragma once

#include "../amx_weights.h"
#include "factors.h"

namespace rimuru {
namespace {

// Tiles load only from memory, so codes are decoded into a buffer that stays in the L1 cache, a chunk of
// steps at a time. Decoding keeps one chunk ahead, since a tile load must wait for stores to reach the cache.
template <class C>
class DecodedWeights {
 public:
  static constexpr int kChunkSteps = 4;
  static_assert(kStepValues == kSpanCodes);

  RIMURU_INLINE DecodedWeights(const Block& block, const Block& next, int passes, float* scratch)
      : block_(block),
        steps_(divide_up(block.length, kStepValues)),
        ahead_(next, passes * divide_up(steps_, kChunkSteps) * 2 * block.rows) {
    prefetch_small_parts(next);
    for (int half = 0; half < 2; ++half) {
      factors_[half] = widen_factors<Vectors, C, BFloat16>(block, half, scratch);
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
  using GroupDecoder = Decoder<Vectors, C>;

  RIMURU_INLINE static __m512i decode_span(const GroupDecoder& decoder, const char* words) {
    if constexpr (GroupDecoder::kHasTable) {
      // The look-up takes five bits of each lane, so the table is there twice.
      const __m512i table = (__m512i)_mm512_cvtne2ps_pbh(decoder.table(), decoder.table());
      const __m512i shifts = _mm512_maskz_set1_epi16(~0u << kSpanWords, C::kBits);
      const __m512i twice = _mm512_broadcast_i64x4(load<__m256i>(words));
      return _mm512_permutexvar_epi16(_mm512_srlv_epi16(twice, shifts), table);
    } else {
      return (__m512i)_mm512_cvtne2ps_pbh(decoder.template weights<1>(words),
                                          decoder.template weights<0>(words));
    }
  }

  RIMURU_TARGET void decode_chunk(int first, Buffer& buffer) {
    const int count = std::min(kChunkSteps, steps_ - first), rows = block_.rows;
    const int64_t row_bytes = block_.row_bytes, row_groups = groups_of(*block_.matrix);
    int groups[kChunkSteps];
    for (int i = 0; i < kChunkSteps; ++i) groups[i] = (first + i) * kSpanCodes / group_of(*block_.matrix);
    const bool one_group = count == kChunkSteps && groups[0] == groups[kChunkSteps - 1];
    auto* out = buffer.steps + first % (2 * kChunkSteps);
    Ahead ahead = ahead_;
    for (int half = 0; half < 2; ++half) {
      const char* codes = block_.halves[half] + span_offset<C>(first);
      const float *scales = factors_[half].scales, *offsets = factors_[half].offsets;
      for (int row = 0; row < rows; ++row, codes += row_bytes, scales += row_groups, offsets += row_groups) {
        ahead.step();
        if (one_group) {
          const GroupDecoder decoder(scales + groups[0], offsets + groups[0]);
#pragma GCC unroll 4
          for (int i = 0; i < kChunkSteps; ++i) {
            out[i][half][row] = decode_span(decoder, codes + span_offset<C>(i));
          }
        } else {
#pragma GCC unroll 4
          for (int i = 0; i < count; ++i) {
            const GroupDecoder decoder(scales + groups[i], offsets + groups[i]);
            out[i][half][row] = decode_span(decoder, codes + span_offset<C>(i));
          }
        }
      }
    }
    ahead_ = ahead;
  }

  const Block& block_;
  const int steps_;
  Ahead ahead_;
  Factors factors_[2];
};

}  // namespace
}  // namespace rimuru
