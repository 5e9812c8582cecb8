// The vector kernel for quantised pages: four rows are decoded in registers and multiplied with a few
// tokens in float32. Beside what codes.h lists, `V` gives `reduce` as in dot_kernel.h, and kDecodedTokens,
// the tokens whose sums fit in the registers.
#pragma once

#include <algorithm>

#include "epilogue.h"
#include "factors.h"
#include "prefetch.h"

namespace rimuru {
namespace {

// Keeps the compiler from tracking a pointer with further registers of its own, which it would then spill.
template <class T>
__attribute__((always_inline)) inline void advance(T*& pointer, int64_t count) {
  pointer += count;
  asm("" : "+r"(pointer));
}

constexpr int kTileRows = 4;
static_assert(kQuantisedBlockRows % kTileRows == 0 && kQuantisedBlockRows <= kMaxBlockRows);

// `kTileRows` rows, or with strides of 0 one row as many times.
struct Tile {
  const char* codes;
  Factors factors;
  int64_t row_bytes, row_groups;
  int spans, group_spans;
};

template <int kPlane, class V, class C, int kTokens>
RIMURU_INLINE void add_plane(const Decoder<V, C>& decoder, const char* words, const float* x,
                             typename V::Floats (&sums)[kTokens]) {
  const auto weights = decoder.template weights<kPlane>(words);
#pragma GCC unroll 8
  for (int token = 0; token < kTokens; ++token) {
    sums[token] += weights * load<typename V::Floats>(x + token * kSpanCodes + kPlane * kSpanWords);
  }
}

// `x` is [spans, tokens, kSpanCodes] with at most kTokens tokens, and `out` is [tokens, kQuantisedBlockRows].
template <class V, class C, int kTokens>
RIMURU_TARGET __attribute__((noinline)) void multiply_tile(const Tile& tile, const float* x, int tokens,
                                                           SteadyPrefetcher& ahead, float* out) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) return multiply_tile<V, C, kTokens - 1>(tile, x, tokens, ahead, out);
  }
  constexpr int64_t kSpanInputs = kTokens * kSpanCodes;
  const char* codes = tile.codes;
  const float *scales = tile.factors.scales, *offsets = tile.factors.offsets;
  const float* const end = x + tile.spans * kSpanInputs;
  const int64_t row_bytes = tile.row_bytes, row_groups = tile.row_groups;
  const int64_t group_inputs = tile.group_spans * kSpanInputs;
  int64_t to_next_span = span_offset<C>(1);
  SteadyPrefetcher in_registers = ahead;
  typename V::Floats sums[kTileRows][kTokens] = {};
  do {
    Decoder<V, C> decoders[kTileRows];
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i) decoders[i] = {scales + i * row_groups, offsets + i * row_groups};
    advance(scales, 1);
    advance(offsets, 1);
    const float* const group_end = std::min(end, x + group_inputs);
    do {
      in_registers.step();
#pragma GCC unroll 1
      for (int word = 0; word < kSpanWords; word += V::kLanes) {
#pragma GCC unroll 8
        for (int i = 0; i < kTileRows; ++i) {
          add_plane<0>(decoders[i], codes + i * row_bytes + 2 * word, x + word, sums[i]);
          add_plane<1>(decoders[i], codes + i * row_bytes + 2 * word, x + word, sums[i]);
        }
      }
      advance(codes, to_next_span);
      advance(x, kSpanInputs);
      to_next_span = span_offset<C>(2) - to_next_span;
    } while (x < group_end);
  } while (x < end);
  ahead = in_registers;
#pragma GCC unroll 8
  for (int token = 0; token < kTokens; ++token) {
    V::reduce(sums[0][token], sums[1][token], sums[2][token], sums[3][token],
              out + token * kQuantisedBlockRows);
  }
}

// Tokens are staged in panels of up to V::kDecodedTokens, each [spans, tokens, kSpanCodes].
template <class V, class C, class F>
struct QuantisedKernel {
  static constexpr int kPanel = V::kDecodedTokens;

  RIMURU_TARGET static void stage(const char* const* inputs, int tokens, int length, char* staged) {
    using Value = typename F::Value;
    float* out = reinterpret_cast<float*>(staged);
    for (int first = 0; first < tokens; first += kPanel) {
      for (int column = 0; column < length; column += kSpanCodes) {
        for (int token = first; token < std::min(tokens, first + kPanel); ++token, out += kSpanCodes) {
          const Value* span = reinterpret_cast<const Value*>(inputs[token]) + column;
          Value padded[kSpanCodes];
          if (length - column < kSpanCodes) {
            std::fill(std::copy_n(span, length - column, padded), padded + kSpanCodes, Value{});
            span = padded;
          }
          for (int i = 0; i < kSpanCodes; i += V::kLanes) {
            const auto values = load_floats<V, F>(reinterpret_cast<const char*>(span + i));
            std::memcpy(out + i, &values, sizeof values);
          }
        }
      }
    }
  }

  RIMURU_TARGET static void multiply(const Block& block, const Block& next, const char* staged, int tokens,
                                     float* sums, float* scratch) {
    prefetch_factors<C, F>(next);
    const Factors factors[] = {widen_factors<V, C, F>(block, 0, scratch),
                               widen_factors<V, C, F>(block, 1, scratch)};
    const int spans = divide_up(block.length, kSpanCodes), group_spans = block.matrix->group / kSpanCodes;
    const int64_t groups = block.matrix->groups;
    const int64_t steps = divide_up(tokens, kPanel) * 2 * divide_up(block.rows, kTileRows) * spans;
    SteadyPrefetcher ahead(next.rows ? next : block, steps);
    for (int first = 0; first < tokens; first += kPanel) {
      const float* x = reinterpret_cast<const float*>(staged) + int64_t{first} * spans * kSpanCodes;
      const int count = std::min(kPanel, tokens - first);
      for (int half = 0; half < 2; ++half) {
        float* out = sums + (half * tokens + first) * kQuantisedBlockRows;
        for (int row = 0; row < block.rows;) {
          const bool whole = row + kTileRows <= block.rows;
          const Tile tile{block.halves[half] + row * block.row_bytes,
                          {factors[half].scales + row * groups, factors[half].offsets + row * groups},
                          whole ? block.row_bytes : 0,
                          whole ? groups : 0,
                          spans,
                          group_spans};
          float alone[kPanel][kQuantisedBlockRows];
          multiply_tile<V, C, kPanel>(tile, x, count, ahead, whole ? out + row : alone[0]);
          for (int i = 0; i < count && !whole; ++i) out[i * kQuantisedBlockRows + row] = alone[i][0];
          row += whole ? kTileRows : 1;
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
