// What an instruction set provides: the product of a few weight rows with a few tokens.
#pragma once

#include <cstdint>

#include "formats.h"
#include "tuning.h"

#if defined(__x86_64__)
#define RIMURU_HAS_AVX2 1
#if defined(__clang__) ? __clang_major__ >= 9 : __GNUC__ >= 10
#define RIMURU_HAS_AVX512 1
#endif
#if defined(__linux__) && (defined(__clang__) ? __clang_major__ >= 12 : __GNUC__ >= 11)
#define RIMURU_HAS_AMX 1
#endif
#endif

namespace rimuru {

constexpr int kLineBytes = 64;
constexpr int kMaxBlockRows = 16;

constexpr int64_t divide_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return divide_up(value, unit) * unit; }

// The same `rows` consecutive rows of both halves of a projection. Empty when `rows` is 0.
struct Block {
  const char* halves[2];
  int64_t row_bytes;
  int length;
  int rows;
};

// Bytes that any kernel may use for one staged token.
constexpr int64_t max_staged_bytes(int length) { return round_up(length, 32) * sizeof(float) + kLineBytes; }

// `sums` is [2 halves, tokens, block_rows]; entries past a block's own rows mean nothing.
struct Kernel {
  int block_rows;
  int tokens_per_read;  // roughly how many tokens' arithmetic takes as long as reading the weights

  // Copies the tokens' activations, `length` values each, into the layout that `multiply` reads.
  void (*stage)(const char* const* inputs, int tokens, int length, char* staged);
  // Also prefetches `next`.
  void (*multiply)(const Block& block, const Block& next, const char* staged, int tokens, float* sums);
  // Replaces the first half by silu(first) * second.
  void (*activate)(float* sums, int tokens);
  // Rounds `rows` sums of each token of one half into outputs[token][column...].
  void (*store)(const float* half, int tokens, int rows, char* const* outputs, int column);
};

Kernel portable_kernel(Format format);
Kernel avx2_kernel(Format format);
Kernel avx512_kernel(Format format);
Kernel amx_kernel();  // bfloat16 only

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

}  // namespace rimuru
