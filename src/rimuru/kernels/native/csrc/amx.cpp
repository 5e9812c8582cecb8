// The tile kernel. Weights are the left operand, and amx_weights.h says where they are loaded from.
// Activations are the right one, in panels of up to 16 tokens: [panel, step, 16 pairs of values, token, 2].
//
// Tiles 0 and 1 hold the two halves' sums for one panel, 2 and 3 for the next;
// 4 and 5 hold the halves' weights, 6 and 7 the two panels' activations.
#include "kernel.h"

#ifdef RIMURU_HAS_AMX
#include <immintrin.h>

#define RIMURU_TARGET \
  __attribute__((target("amx-tile,amx-bf16,avx512f,avx512bw,avx512vl,avx512dq,avx512bf16,fma")))
#define RIMURU_TILES
#include "amx_weights.h"
#include "codecs/registry.h"
#include "epilogue.h"

namespace rimuru {
namespace {

constexpr int kPairBytes = 4;
static_assert(kTile <= kMaxBlockRows && kMinGroupTokens % kTile == 0 && kMaxGroupTokens % kTile == 0);

struct alignas(kLineBytes) TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// Narrow panels keep a few tokens in the L1 cache; a power of two keeps each tile row within one line.
int panel_tokens(int tokens) {
  int count = 1;
  while (count < tokens && count < kTile) count *= 2;
  return count;
}

// Four perfect shuffles transpose 16 by 16 words.
RIMURU_INLINE void transpose(__m512i (&rows)[kTile]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(kTile / 2));
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    __m512i shuffled[kTile];
    for (int i = 0; i < kTile / 2; ++i) {
      shuffled[2 * i] = _mm512_permutex2var_epi32(rows[i], low, rows[i + kTile / 2]);
      shuffled[2 * i + 1] = _mm512_permutex2var_epi32(rows[i], high, rows[i + kTile / 2]);
    }
    for (int i = 0; i < kTile; ++i) rows[i] = shuffled[i];
  }
}

RIMURU_TARGET void stage(const char* const* inputs, int tokens, const Projection& matrix, char* staged) {
  const int length = matrix.length, panel = panel_tokens(tokens);
  const __mmask16 in_panel = (1u << panel) - 1;
  for (int first = 0; first < tokens; first += panel) {
    for (int column = 0; column < length; column += kStepValues) {
      __m512i words[kTile];
      for (int i = 0; i < kTile; ++i) {
        words[i] = first + i < tokens ? load_step(inputs[first + i], column, length) : _mm512_setzero_si512();
      }
      transpose(words);
      for (int i = 0; i < kTile; ++i, staged += panel * kPairBytes) {
        _mm512_mask_storeu_epi32(staged, in_panel, words[i]);
      }
    }
  }
}

RIMURU_TARGET void configure(int rows, int panel) {
  TileConfig config;
  for (int tile = 0; tile < 8; ++tile) {
    config.rows[tile] = tile < 6 ? rows : kTile;
    config.row_bytes[tile] = tile == 4 || tile == 5 ? kLineBytes : panel * kPairBytes;
  }
  expose(&config);
  _tile_loadconfig(&config);
  expose(&config);
}

// `second_panel` may be null.
RIMURU_INLINE void add_step(const Step& weights, const char* first_panel, const char* second_panel,
                            int64_t pair_row_bytes) {
  _tile_loadd(6, first_panel, pair_row_bytes);
  _tile_stream_loadd(4, weights.first_half, weights.row_bytes);
  _tile_dpbf16ps(0, 4, 6);
  _tile_stream_loadd(5, weights.second_half, weights.row_bytes);
  _tile_dpbf16ps(1, 5, 6);
  if (second_panel) {
    _tile_loadd(7, second_panel, pair_row_bytes);
    _tile_dpbf16ps(2, 4, 7);
    _tile_dpbf16ps(3, 5, 7);
  }
}

// From a stored tile, [row, token], to [token, row].
RIMURU_TARGET void write_sums(const __m512i* tile, int tokens, float* sums) {
  __m512i words[kTile];
  for (int i = 0; i < kTile; ++i) words[i] = tile[i];
  transpose(words);
  for (int i = 0; i < kTile; ++i) {
    if (i < tokens) _mm512_storeu_si512(sums + i * kTile, words[i]);
  }
}

template <class Weights>
RIMURU_TARGET void multiply(const Block& block, const Block& next, const char* staged, int tokens,
                            float* sums, float* scratch) {
  const int panel = panel_tokens(tokens);
  const int steps = divide_up(block.length, kStepValues);
  const int64_t pair_row_bytes = panel * kPairBytes, step_bytes = kTile * pair_row_bytes;
  const int64_t panel_bytes = steps * step_bytes;

  Weights weights(block, next, divide_up(tokens, 2 * kTile), scratch);
  typename Weights::Buffer buffer(block);
  __m512i results[2][2][kTile] = {};  // [panel, half, row]
  expose(results);

  configure(block.rows, panel);
  for (int first = 0; first < tokens; first += 2 * kTile, staged += 2 * panel_bytes) {
    const int panels = tokens - first > kTile ? 2 : 1;
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int step = 0; step < steps; ++step) {
      const char* x = staged + step * step_bytes;
      const char* more_x = panels == 2 ? x + panel_bytes : nullptr;
      add_step(weights.at(step, buffer), x, more_x, pair_row_bytes);
    }
    _tile_stored(0, results[0][0], kLineBytes);
    _tile_stored(1, results[0][1], kLineBytes);
    if (panels == 2) {
      _tile_stored(2, results[1][0], kLineBytes);
      _tile_stored(3, results[1][1], kLineBytes);
    }
    expose(results);
    for (int i = 0; i < panels; ++i) {
      const int token = first + i * kTile;
      for (int half = 0; half < 2; ++half) {
        write_sums(results[i][half], tokens - token, sums + (half * tokens + token) * kTile);
      }
    }
  }
  // The thread may be torch's, whose libraries configure the tiles in their own way.
  _tile_release();
}

}  // namespace

Kernel amx_kernel(const Projection& matrix) {
  const auto from = [](int tokens, Kernel kernel) { return kernel.fewest_tokens = tokens, kernel; };
  if (matrix.plain()) {
    return from(kAmxMinTokens, with_epilogue<BFloat16, kTile>(64, stage, multiply<PlainWeights>));
  }
  const auto decoding = [&](auto codec) {
    using C = decltype(codec);
    return from(C::kFewestTileTokens,
                with_epilogue<BFloat16, kTile>(16, stage, multiply<typename C::TileWeights>));
  };
  return LosslessCodecs::has(matrix) ? LosslessCodecs::find<Kernel>(matrix, decoding)
                                     : Codecs::find<Kernel>(matrix, decoding);
}

}  // namespace rimuru
#endif
