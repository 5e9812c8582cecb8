// Where the tile kernel finds a block's weights as bfloat16. It asks for the steps of a row in order, in
// `passes` passes, and meanwhile the next block is prefetched.
#pragma once

#include <algorithm>

#include "avx512_vectors.h"
#include "factors.h"
#include "prefetch.h"

namespace rimuru {
namespace {

constexpr int kTile = 16;        // rows of a tile, and its 32-bit columns
constexpr int kStepValues = 32;  // of each weight row in one tile

using Ahead = Prefetcher<kAmxPrefetch, kAmxStreams>;

// GCC's tile intrinsics do not tell the optimiser which memory they touch.
inline void expose(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

// One step of a row from `column` on, with zeros in place of whatever lies past its end.
RIMURU_TARGET inline __m512i load_step(const char* row, int column, int length) {
  const __mmask32 present = length - column >= kStepValues ? ~0u : (1u << (length - column)) - 1;
  return _mm512_maskz_loadu_epi16(present, row + column * sizeof(BFloat16::Value));
}

struct Step {
  const void *first_half, *second_half;
  int64_t row_bytes;
};

// Straight from the page.
class PlainWeights {
 public:
  RIMURU_INLINE PlainWeights(const Block& block, const Block& next, int passes, float* /*scratch*/)
      : halves_{block.halves[0], block.halves[1]},
        row_bytes_(block.row_bytes),
        whole_steps_(block.length / kStepValues),
        ahead_(next, passes * divide_up(block.length, kStepValues)) {}

  // Bytes past a row's end may be NaN or unmapped, so its partial step is read from a padded copy.
  struct Buffer {
    RIMURU_INLINE explicit Buffer(const Block& block) {
      const int whole = block.length / kStepValues * kStepValues;
      for (int half = 0; half < 2 && whole < block.length; ++half) {
        for (int row = 0; row < block.rows; ++row) {
          tails[half][row] = load_step(block.halves[half] + row * block.row_bytes, whole, block.length);
        }
      }
      expose(tails);
    }
    __m512i tails[2][kTile];
  };

  RIMURU_INLINE Step at(int step, Buffer& buffer) {
    ahead_.step();
    if (step == whole_steps_) return {buffer.tails[0], buffer.tails[1], kLineBytes};
    return {halves_[0] + int64_t{step} * kLineBytes, halves_[1] + int64_t{step} * kLineBytes, row_bytes_};
  }

 private:
  const char* const halves_[2];
  const int64_t row_bytes_;
  const int whole_steps_;
  Ahead ahead_;
};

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
    prefetch_factors<C, BFloat16>(next);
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
    const int64_t row_bytes = block_.row_bytes, row_groups = block_.matrix->groups;
    int groups[kChunkSteps];
    for (int i = 0; i < kChunkSteps; ++i) groups[i] = (first + i) * kSpanCodes / block_.matrix->group;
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
