// Asks memory for weights before they are needed.
#pragma once

#include <algorithm>

#include "kernel.h"

namespace rimuru {

__attribute__((always_inline)) inline void prefetch(const char* start, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += kLineBytes) __builtin_prefetch(start + offset);
  __builtin_prefetch(start + bytes - 1);
}

// One half's rows of every part but the first, such as scales.
__attribute__((always_inline)) inline void prefetch_small_parts(const Block& block, int half) {
  if (block.rows == 0) return;
  for (int i = 1; i < Projection::kMaxParts && block.matrix->parts[i].row_bytes; ++i) {
    const Part& part = block.matrix->parts[i];
    prefetch(block.page + part.at + block.first_row(half) * part.row_bytes, block.rows * part.row_bytes);
  }
}

__attribute__((always_inline)) inline void prefetch_small_parts(const Block& block) {
  for (int half = 0; half < 2; ++half) prefetch_small_parts(block, half);
}

// Spreads the prefetches of a block evenly over `steps` steps of arithmetic. Memory then never idles,
// and it is read in address order whatever order the arithmetic needs.
template <Cache kCache, int kStreams>
class Prefetcher {
 public:
  Prefetcher(const Block& block, int64_t steps)
      : first_(block.halves[0]),
        second_(block.halves[1]),
        stream_bytes_(divide_up(block.rows * block.row_bytes, kStreams)),
        step_bytes_(divide_up(stream_bytes_, steps)) {}

  __attribute__((always_inline)) void step() {
    if constexpr (kCache != Cache::kNone) {
      for (due_ += step_bytes_; done_ < due_; done_ += kPrefetchStride) {
        for (int stream = 0; stream < kStreams; ++stream) {
          __builtin_prefetch(first_ + stream * stream_bytes_ + done_, 0, static_cast<int>(kCache));
          __builtin_prefetch(second_ + stream * stream_bytes_ + done_, 0, static_cast<int>(kCache));
        }
      }
    }
  }

 private:
  const char *first_, *second_;
  int64_t stream_bytes_, step_bytes_;
  int64_t due_ = 0, done_ = 0;
};

// Prefetches a block as `Prefetcher` does, with no branch and few registers, but at most `kLines` lines a
// step from each stream. Decoding leaves room for little else.
template <int kStreams, int kLines>
class SteadyPrefetcher {
 public:
  SteadyPrefetcher(const Block& block, int64_t steps)
      : first_(block.halves[0]),
        to_second_(block.halves[1] - block.halves[0]),
        stream_bytes_(divide_up(block.rows * block.row_bytes, kStreams)),
        step_bytes_(std::min<int64_t>(divide_up(stream_bytes_, steps), kLines * kLineBytes)) {}

  __attribute__((always_inline)) void step() {
    if constexpr (kQuantisedPrefetch != Cache::kNone) {
      for (int i = 0; i < kStreams * kLines; ++i) {
        const char* line = first_ + i / kLines * stream_bytes_ + i % kLines * kLineBytes;
        __builtin_prefetch(line, 0, static_cast<int>(kQuantisedPrefetch));
        __builtin_prefetch(line + to_second_, 0, static_cast<int>(kQuantisedPrefetch));
      }
      first_ += step_bytes_;
    }
  }

 private:
  const char* first_;
  int64_t to_second_, stream_bytes_, step_bytes_;
};

}  // namespace rimuru
