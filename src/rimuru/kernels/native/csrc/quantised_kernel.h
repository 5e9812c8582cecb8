// The vector kernel for quantised pages: four rows are decoded in registers and multiplied with a few
// tokens in float32. Beside what codes.h lists, `V` gives `reduce` as in dot_kernel.h, and kDecodedTokens,
// the tokens whose sums fit in the registers.
#pragma once

#include <algorithm>

#include "epilogue.h"
#include "factors.h"

namespace rimuru {
namespace {

// What does not depend on the activations' type.
template <class V, class C>
struct QuantisedTile {
  using Floats = typename V::Floats;
  using Ahead = Prefetcher<kQuantisedPrefetch, kQuantisedStreams>;
  static constexpr int kRows = 4;
  static_assert(kQuantisedBlockRows % kRows == 0 && kQuantisedBlockRows <= kMaxBlockRows);

  // The extra line keeps tokens out of each other's cache sets.
  static int64_t staged_stride(int length) {
    return round_up(length, kSpanCodes) + kLineBytes / sizeof(float);
  }

  template <int kPlane, int kTokens>
  RIMURU_INLINE static void add_plane(const Decoder<V, C>& decoder, const char* words, const float* x,
                                      int64_t stride, Floats (&sums)[kTokens]) {
    const Floats weights = decoder.template weights<kPlane>(words);
#pragma GCC unroll 8
    for (int token = 0; token < kTokens; ++token) {
      sums[token] += weights * load<Floats>(x + token * stride + kPlane * kSpanWords);
    }
  }

  // Rows from `first` on of one half, by the first min(tokens, kTokens) tokens of `x`.
  template <int kTokens>
  RIMURU_TARGET static void multiply(const Block& block, int half, int first, const Factors& factors,
                                     const float* x, int tokens, Ahead& ahead, float* out) {
    if constexpr (kTokens > 1) {
      if (tokens < kTokens) return multiply<kTokens - 1>(block, half, first, factors, x, tokens, ahead, out);
    }
    const char* rows[kRows];
    int64_t first_groups[kRows];
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = std::min(first + i, block.rows - 1);
      rows[i] = block.halves[half] + row * block.row_bytes;
      first_groups[i] = row * block.matrix->groups;
    }
    const int64_t stride = staged_stride(block.length);
    const uint32_t spans = divide_up(block.length, kSpanCodes), group_spans = block.matrix->group / kSpanCodes;
    const float *scales = factors.scales, *offsets = factors.offsets;
    Ahead in_registers = ahead;
    Floats sums[kRows][kTokens] = {};
    for (uint32_t span = 0; span < spans; ++scales, ++offsets) {
      Decoder<V, C> decoders[kRows];
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) decoders[i] = {scales + first_groups[i], offsets + first_groups[i]};
      const uint32_t end = std::min(spans, span + group_spans);
      do {
        in_registers.step();
#pragma GCC unroll 1
        for (int word = 0; word < kSpanWords; word += V::kLanes) {
#pragma GCC unroll 8
          for (int i = 0; i < kRows; ++i) {
            const char* words = rows[i] + span_offset<C>(span) + 2 * word;
            add_plane<0>(decoders[i], words, x + word, stride, sums[i]);
            add_plane<1>(decoders[i], words, x + word, stride, sums[i]);
          }
        }
        x += kSpanCodes;
      } while (++span < end);
    }
    ahead = in_registers;
#pragma GCC unroll 8
    for (int token = 0; token < kTokens; ++token) {
      V::reduce(sums[0][token], sums[1][token], sums[2][token], sums[3][token],
                out + token * kQuantisedBlockRows);
    }
  }
};

template <class V, class C, class F>
struct QuantisedKernel {
  using Tile = QuantisedTile<V, C>;

  RIMURU_TARGET static void stage(const char* const* inputs, int tokens, int length, char* staged) {
    const int64_t stride = Tile::staged_stride(length);
    for (int token = 0; token < tokens; ++token) {
      const auto* input = reinterpret_cast<const typename F::Value*>(inputs[token]);
      float* row = reinterpret_cast<float*>(staged) + token * stride;
      int i = 0;
      for (; i + V::kLanes <= length; i += V::kLanes) {
        const auto values = load_floats<V, F>(reinterpret_cast<const char*>(input + i));
        std::memcpy(row + i, &values, sizeof values);
      }
      for (; i < length; ++i) row[i] = to_float<F>(input[i]);
      std::memset(row + length, 0, (stride - length) * sizeof(float));
    }
  }

  RIMURU_TARGET static void multiply(const Block& block, const Block& next, const char* staged, int tokens,
                                     float* sums, float* scratch) {
    prefetch_factors<C, F>(next);
    const Factors factors[] = {widen_factors<V, C, F>(block, 0, scratch),
                               widen_factors<V, C, F>(block, 1, scratch)};
    const int64_t tiles = divide_up(tokens, V::kDecodedTokens) * 2 * divide_up(block.rows, Tile::kRows);
    typename Tile::Ahead ahead(next, tiles * divide_up(block.length, kSpanCodes));
    for (int token = 0; token < tokens; token += V::kDecodedTokens) {
      const float* x = reinterpret_cast<const float*>(staged) + token * Tile::staged_stride(block.length);
      for (int half = 0; half < 2; ++half) {
        float* out = sums + (half * tokens + token) * kQuantisedBlockRows;
        for (int row = 0; row < block.rows; row += Tile::kRows) {
          Tile::template multiply<V::kDecodedTokens>(block, half, row, factors[half], x, tokens - token, ahead,
                                                     out + row);
        }
      }
    }
  }
};

template <class V>
Kernel quantised_kernel(Dtype dtype, Code code) {
  return with_dtype(dtype, [&](auto type) {
    return with_code(code, [](auto format) {
      using F = decltype(type);
      using Chosen = QuantisedKernel<V, decltype(format), F>;
      return with_epilogue<F, kQuantisedBlockRows>(V::kDecodedTokens / 2, Chosen::stage, Chosen::multiply);
    });
  });
}

}  // namespace
}  // namespace rimuru
