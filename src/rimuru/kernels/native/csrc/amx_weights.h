// Where the tile kernel finds a block's weights as bfloat16. It asks for the steps of a row in order, in
// `passes` passes, and meanwhile the next block is prefetched.
#pragma once

#include <algorithm>

#include "avx512_vectors.h"
#include "prefetch.h"
#include "vectors.h"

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

}  // namespace
}  // namespace rimuru
