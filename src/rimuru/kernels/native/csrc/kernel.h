// What an instruction set provides: the product of a few weight rows with a few tokens.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>

#include "page.h"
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
constexpr int kMaxLanes = 16;  // floats in a vector

constexpr int64_t divide_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return divide_up(value, unit) * unit; }

struct alignas(kLineBytes) Line {
  char bytes[kLineBytes];
};
using Lines = std::unique_ptr<Line[]>;

// Left uninitialised, so that pages which are never used take no memory.
inline Lines allocate_lines(int64_t bytes) { return Lines(new Line[divide_up(bytes, kLineBytes)]); }

// How many tokens share one reading of a matrix, where each has `input_bytes`.
constexpr int tokens_that_fit(int64_t input_bytes) {
  const int64_t tokens = kGroupBytes / input_bytes / kMinGroupTokens * kMinGroupTokens;
  return std::clamp<int64_t>(tokens, kMinGroupTokens, kMaxGroupTokens);
}

// Rows in each half of a task that should have about `bytes` of the matrix: one or more whole blocks.
inline int64_t task_rows(const Projection& matrix, int block_rows, int64_t bytes) {
  const int64_t blocks = std::clamp(bytes, kMinTaskBytes, kMaxTaskBytes) / matrix.bytes(block_rows);
  return std::max<int64_t>(blocks, 1) * block_rows;
}

// The same `rows` consecutive rows of both halves of a projection. Empty when `rows` is 0.
struct Block {
  const char* halves[2];
  int64_t row_bytes;
  int length;
  int rows;
  const char* page;
  const Projection* matrix;
  int row;  // within each half

  static Block at(const char* page, const Projection& matrix, int row, int rows) {
    const Part& bulk = matrix.parts[0];
    const char* first = page + bulk.at + row * bulk.row_bytes;
    return {{first, first + matrix.second * bulk.row_bytes}, bulk.row_bytes, matrix.length, rows, page, &matrix, row};
  }

  int64_t first_row(int half) const { return row + half * matrix->second; }
};

// Bytes that any kernel may use for one staged token.
constexpr int64_t max_staged_bytes(int length) { return round_up(length, 256) * 9 / 2 + kLineBytes; }

// Floats that any kernel may use for one block's scales and offsets, and read beyond them: one of each for
// every 16 weights.
constexpr int64_t max_factors(int length) {
  return 4 * kMaxBlockRows * round_up(length, 256) / 16 + 5 * kMaxLanes;
}

// `sums` is [2 halves, tokens, block_rows]; entries past a block's own rows mean nothing.
struct Kernel {
  int block_rows;
  int tokens_per_read;  // roughly how many tokens' arithmetic takes as long as reading the weights

  // Copies the tokens' inputs to `matrix` into the layout that `multiply` reads.
  void (*stage)(const char* const* inputs, int tokens, const Projection& matrix, char* staged);
  // Also prefetches `next`. `scratch` has room for `max_factors`.
  void (*multiply)(const Block& block, const Block& next, const char* staged, int tokens, float* sums,
                   float* scratch);
  // Adds the `rows` values at `bias` to each token of one half.
  void (*add_bias)(float* half, int tokens, int rows, const char* bias);
  // Replaces the first half, the gate, by its activation with the second. Without a gate, each by its own.
  void (*activate)(float* sums, int tokens, Activation activation);
  // Rounds `rows` sums of each token of one half into outputs[token][column...].
  void (*store)(const float* half, int tokens, int rows, char* const* outputs, int column);
  int fewest_tokens = 0;  // with fewer, another kernel is faster
};

Kernel portable_kernel(Dtype dtype, const Projection& matrix);
Kernel avx2_kernel(Dtype dtype, const Projection& matrix);
Kernel avx512_kernel(Dtype dtype, const Projection& matrix);
// Empty where codes and activations cannot be multiplied as integers.
std::optional<Kernel> avx512_vnni_kernel(Dtype dtype, const Projection& matrix);
// Empty unless the weights are plain bfloat16, or unpack to that.
std::optional<Kernel> avx512_bf16_kernel(const Projection& matrix);
Kernel amx_kernel(const Projection& matrix);  // bfloat16 activations only

}  // namespace rimuru
