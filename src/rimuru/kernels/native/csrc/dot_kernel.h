// The vector kernel for plain pages: dot products of four rows with a few tokens, all held in registers.
// Compiled once for each instruction set, as epilogue.h is. `Lanes` describes the set and the format:
//   Weight, Staged    formats of the weights and of the staged activations
//   kValues           values in one operand
//   kTokens           tokens whose sums fit in the registers
//   load_weights, load_staged, accumulate, and reduce, which totals each of four Sum vectors
#pragma once

#include <type_traits>

#include "epilogue.h"
#include "prefetch.h"

namespace rimuru {
namespace {

template <class Lanes>
struct DotKernel {
  using Weight = typename Lanes::Weight::Value;
  using Staged = typename Lanes::Staged::Value;
  using Sum = typename Lanes::Sum;
  using Ahead = Prefetcher<kDotPrefetch, kDotStreams>;
  static constexpr int kRows = 4;
  static constexpr int kLineValues = kLineBytes / sizeof(Weight);
  static_assert(kDotBlockRows % kRows == 0 && kDotBlockRows <= kMaxBlockRows);

  // The extra line keeps tokens out of each other's cache sets.
  static int64_t staged_stride(int length) {
    return round_up(length, kLineValues) + kLineBytes / sizeof(Staged);
  }

  RIMURU_TARGET static void stage(const char* const* inputs, int tokens, const Projection& matrix,
                                  char* staged) {
    const int length = matrix.length;
    const int64_t stride = staged_stride(length);
    for (int token = 0; token < tokens; ++token) {
      const Weight* input = reinterpret_cast<const Weight*>(inputs[token]);
      Staged* row = reinterpret_cast<Staged*>(staged) + token * stride;
      if constexpr (std::is_same_v<Weight, Staged>) {
        std::memcpy(row, input, length * sizeof(Staged));
      } else {
        for (int i = 0; i < length; ++i) row[i] = to_float<typename Lanes::Weight>(input[i]);
      }
      std::memset(row + length, 0, (stride - length) * sizeof(Staged));
    }
  }

  template <int kTokens>
  RIMURU_TARGET __attribute__((always_inline)) static void add_line(const Weight* const (&rows)[kRows],
                                                                    int64_t column, const Staged* x,
                                                                    int64_t stride,
                                                                    Sum (&sums)[kTokens][kRows]) {
#pragma GCC unroll 1
    for (int64_t i = 0; i < kLineValues; i += Lanes::kValues) {
      decltype(Lanes::load_staged(x)) inputs[kTokens];
#pragma GCC unroll 8
      for (int token = 0; token < kTokens; ++token)
        inputs[token] = Lanes::load_staged(x + token * stride + i);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const auto weights = Lanes::load_weights(rows[row] + column + i);
#pragma GCC unroll 8
        for (int token = 0; token < kTokens; ++token) {
          sums[token][row] = Lanes::accumulate(sums[token][row], weights, inputs[token]);
        }
      }
    }
  }

  // Four rows by the first min(tokens, kTokens) tokens of `x`. `tails` holds the rows' last, partial line.
  template <int kTokens>
  RIMURU_TARGET static void multiply_tile(const Weight* const (&rows)[kRows],
                                          const Weight* const (&tails)[kRows], int length, const Staged* x,
                                          int tokens, Ahead& ahead, float* out) {
    if constexpr (kTokens > 1) {
      if (tokens < kTokens) return multiply_tile<kTokens - 1>(rows, tails, length, x, tokens, ahead, out);
    }
    const int64_t stride = staged_stride(length);
    Ahead in_registers = ahead;
    Sum sums[kTokens][kRows] = {};
    int64_t column = 0;
    for (; column + kLineValues <= length; column += kLineValues) {
      in_registers.step();
      add_line(rows, column, x + column, stride, sums);
    }
    if (column < length) add_line(tails, 0, x + column, stride, sums);
    ahead = in_registers;
#pragma GCC unroll 8
    for (int token = 0; token < kTokens; ++token) {
      Lanes::reduce(sums[token][0], sums[token][1], sums[token][2], sums[token][3],
                    out + token * kDotBlockRows);
    }
  }

  RIMURU_TARGET static void multiply(const Block& block, const Block& next, const char* staged, int tokens,
                                     float* sums, float* /*scratch*/) {
    constexpr int kTiles = kDotBlockRows / kRows;  // in each half
    const int whole = block.length / kLineValues * kLineValues;
    // Bytes past a row's end may be NaN or unmapped, so its partial line is read from a padded copy.
    Weight padded[2][kDotBlockRows][kLineValues];
    const Weight *rows[2][kTiles][kRows], *tails[2][kTiles][kRows];
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < kDotBlockRows; ++i) {
        const char* start = block.halves[half] + (i < block.rows ? i : 0) * block.row_bytes;
        const Weight* row = rows[half][i / kRows][i % kRows] = reinterpret_cast<const Weight*>(start);
        tails[half][i / kRows][i % kRows] = padded[half][i];
        if (whole < block.length) {
          std::memset(padded[half][i], 0, kLineBytes);
          std::memcpy(padded[half][i], row + whole, (block.length - whole) * sizeof(Weight));
        }
      }
    }
    Ahead ahead(next, divide_up(tokens, Lanes::kTokens) * 2 * kTiles * divide_up(block.length, kLineValues));
    for (int token = 0; token < tokens; token += Lanes::kTokens) {
      const Staged* x = reinterpret_cast<const Staged*>(staged) + token * staged_stride(block.length);
      for (int half = 0; half < 2; ++half) {
        for (int tile = 0; tile < kTiles; ++tile) {
          multiply_tile<Lanes::kTokens>(rows[half][tile], tails[half][tile], block.length, x, tokens - token,
                                        ahead, sums + (half * tokens + token) * kDotBlockRows + tile * kRows);
        }
      }
    }
  }

  static Kernel describe() {
    return with_epilogue<typename Lanes::Weight, kDotBlockRows>(Lanes::kTokens, stage, multiply);
  }
};

template <template <class> class Lanes>
Kernel dot_kernel(Dtype dtype) {
  return with_dtype(dtype, [](auto type) { return DotKernel<Lanes<decltype(type)>>::describe(); });
}

}  // namespace
}  // namespace rimuru
