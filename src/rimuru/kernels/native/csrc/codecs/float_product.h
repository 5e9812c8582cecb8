// Multiplies a tile in float32, decoding its codes in registers. It serves every format and every type.
// Beside what vectors.h lists, `V` gives `reduce` as in dot_kernel.h, and kDecodedTokens, the size of a panel.
#pragma once

#include "quantised_block.h"

namespace rimuru {
namespace {

template <int kPlane, class V, class C, int kTokens>
RIMURU_INLINE void add_plane(const Decoder<V, C>& decoder, const char* words, const float* x,
                             typename V::Floats (&sums)[kTokens]) {
  const auto weights = decoder.template weights<kPlane>(words);
#pragma GCC unroll 8
  for (int token = 0; token < kTokens; ++token) {
    sums[token] += weights * load<typename V::Floats>(x + token * kSpanCodes + kPlane * kSpanWords);
  }
}

// A staged panel is [spans, tokens, kSpanCodes].
template <class V, class C>
class FloatProduct {
 public:
  static constexpr int kPanel = V::kDecodedTokens, kStepCodes = kSpanCodes;
  using Ahead = SteadyPrefetcher<1, 1>;

  template <class F>
  RIMURU_TARGET static void stage(const char* const* inputs, int tokens, const Projection& matrix,
                                  char* staged) {
    const int length = matrix.length;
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

  FloatProduct(const Projection& matrix, const char* staged)
      : staged_(reinterpret_cast<const float*>(staged)),
        spans_(divide_up(matrix.length, kSpanCodes)),
        group_spans_(group_of(matrix) / kSpanCodes) {}

  template <int kTokens = kPanel>
  RIMURU_TARGET __attribute__((noinline)) void multiply_tile(const Tile& tile, int first, int tokens,
                                                             Ahead& ahead, float* out) const {
    if constexpr (kTokens > 1) {
      if (tokens < kTokens) return multiply_tile<kTokens - 1>(tile, first, tokens, ahead, out);
    }
    constexpr int64_t kSpanInputs = kTokens * kSpanCodes;
    const float* x = staged_ + int64_t{first} * spans_ * kSpanCodes;
    const char* codes = tile.codes;
    const float *scales = tile.factors.scales, *offsets = tile.factors.offsets;
    const float* const end = x + spans_ * kSpanInputs;
    const int64_t row_bytes = tile.row_bytes, row_groups = tile.row_groups;
    const int64_t group_inputs = group_spans_ * kSpanInputs;
    int64_t to_next_span = span_offset<C>(1);
    Ahead in_registers = ahead;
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

 private:
  const float* const staged_;
  const int spans_, group_spans_;
};

}  // namespace
}  // namespace rimuru
