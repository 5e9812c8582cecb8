// Multiplies the rows of pair_product.h as bytes, by the activations of fixed_point.h. With VNNI that takes
// about 60% of the instructions.
//
// Beside what pair_product.h takes, a codec C gives:
//   kBits, kZero, kHasMinimums
//   high_at            for `bytes`
//   bytes<V, kQuad>    a row's codes in the order of fixed_point.h, from a quad within a step of `kStepColumns`
// and `V` gives what integer_product.h takes, and:
//   unzip              within each 128 bits of two vectors: the even lanes of both, and their odd lanes
//   rotate             with 16 lanes: each to the left, by its own count
#pragma once

#include "fixed_point.h"
#include "pair_product.h"

namespace rimuru {
namespace {

// A token is staged as a `FixedPoint` for each piece of its row, and then each group's total.
template <class V, int kGroup>
struct StagedPieces {
  using Piece = FixedPoint<V>;
  static constexpr int kColumns = kLaneCodes * V::kLanes, kGroups = kColumns / kGroup;

  explicit StagedPieces(const Projection& matrix)
      : pieces(divide_up(padded_length(matrix), kColumns)),
        totals_at(pieces * sizeof(Piece)),
        token_bytes(totals_at + round_up(pieces * kGroups, kMaxLanes) * sizeof(float)) {}

  static constexpr int group_of_lane(int lane) { return column_of<kGroup>(lane, 0) / kGroup; }

  // A piece's own totals are multiplied with the codes' zero.
  template <class F>
  RIMURU_TARGET __attribute__((noinline)) void stage(const char* input, int length, float zero, char* out) const {
    float* totals = reinterpret_cast<float*>(out + totals_at);
    std::fill(totals, reinterpret_cast<float*>(out + token_bytes), 0.0f);
    for (int index = 0; index < pieces; ++index, totals += kGroups) {
      Piece piece = to_fixed_point<V, F, kGroup>(input, index * kColumns, length);
      if (zero == 0) {  // only such codes have minimums
#pragma GCC unroll 16
        for (int lane = 0; lane < V::kLanes; ++lane) totals[group_of_lane(lane)] += piece.total[lane];
      }
      piece.total *= -zero;
      reinterpret_cast<Piece*>(out)[index] = piece;
    }
  }

  const int64_t pieces, totals_at, token_bytes;
};

// A row's last piece may reach 64 codes past its end. Those bytes are in the page, as scales follow codes, and
// they meet activations of zero.
template <class V, class C>
class ByteProduct {
 public:
  template <class F>
  static void stage(const char* const* inputs, int tokens, const Projection& matrix, char* staged) {
    const Sizes sizes(matrix);
    for (int token = 0; token < tokens; ++token) {
      sizes.template stage<F>(inputs[token], matrix.length, C::kZero, staged + token * sizes.token_bytes);
    }
  }

  RIMURU_TARGET static void multiply(const Block& block, const Block& next, const char* staged, int tokens,
                                     float* sums, float* scratch) {
    const Sizes sizes(*block.matrix);
    const WidenedRows<V, C> widened(*block.matrix, scratch);
    const int64_t tiles = 2 * divide_up(block.rows, kRows) * divide_up(tokens, kPanel);
    Ahead ahead(next.rows ? next : block, tiles * divide_up(block.length, kStepColumns));
    for (int half = 0; half < 2; ++half) {
      prefetch_small_parts(next, half);  // which keeps memory busy while the scales are widened
      widened.template fill<C::kHasMinimums>(block, half);
      for (int row = 0; row < block.rows; row += kRows) {
        Tile tile{{}, C::high_at(*block.matrix), widened.scales + row * widened.groups, widened.groups,
                  widened.to_offsets};
        for (int i = 0; i < kRows; ++i) {
          tile.codes[i] = block.halves[half] + std::min(row + i, block.rows - 1) * block.row_bytes;
        }
        for (int first = 0; first < tokens; first += kPanel) {
          multiply_tile(tile, sizes, staged + first * sizes.token_bytes, tokens - first, ahead,
                        sums + (half * tokens + first) * kQuantisedBlockRows + row);
        }
      }
    }
  }

 private:
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  using Sizes = StagedPieces<V, C::kGroup>;
  using Piece = typename Sizes::Piece;
  static constexpr int kRows = 4, kPanel = V::kLanes / 4, kStepPieces = kStepColumns / Sizes::kColumns;
  // A tile's step reads `kBits` lines for each half.
  using Ahead = SteadyPrefetcher<kIntegerStreams, divide_up(C::kBits, kIntegerStreams)>;

  // Rows beyond the block's repeat its last codes, and their results mean nothing.
  struct Tile {
    const char* codes[kRows];
    int64_t high_at;
    const float* scales;  // [kRows, groups]
    int64_t groups, to_offsets;
  };

  // Writes [tokens, kQuantisedBlockRows].
  template <int kTokens = kPanel>
  RIMURU_TARGET __attribute__((noinline)) static void multiply_tile(const Tile& given, const Sizes& sizes,
                                                                    const char* staged, int tokens,
                                                                    Ahead& ahead, float* out) {
    if constexpr (kTokens > 1) {
      if (tokens < kTokens) return multiply_tile<kTokens - 1>(given, sizes, staged, tokens, ahead, out);
    }
    Tile tile = given;
    Floats sums[kRows][kTokens] = {};
    for (int group = 0; C::kHasMinimums && group < tile.groups; group += V::kLanes) {
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kTokens; ++i) {
        const char* totals = staged + i / kRows * sizes.token_bytes + sizes.totals_at;
        const float* offsets = tile.scales + tile.to_offsets + i % kRows * tile.groups;
        sums[i % kRows][i / kRows] += load<Floats>(offsets + group) * load<Floats>(totals + group * sizeof(float));
      }
    }
    Ahead in_registers = ahead;
    for (int64_t step = 0, left = sizes.pieces; left > 0; left -= kStepPieces, ++step) {
      in_registers.step();
      add_pieces(tile, step, left, staged, sizes.token_bytes, sums);
      tile.scales += kStepColumns / C::kGroup;
      staged += kStepPieces * sizeof(Piece);
    }
    ahead = in_registers;
#pragma GCC unroll 4
    for (int token = 0; token < kTokens; ++token) {
      V::reduce(sums[0][token], sums[1][token], sums[2][token], sums[3][token], out + token * kQuantisedBlockRows);
    }
  }

  // From a step's piece `kIndex` on, and as far as there are any `left`.
  template <int kIndex = 0, int kTokens>
  RIMURU_INLINE static void add_pieces(const Tile& tile, int64_t step, int64_t left, const char* staged,
                                       int64_t token_bytes, Floats (&sums)[kRows][kTokens]) {
    constexpr int kTogether = V::kRowsTogether, kFirstGroup = kIndex * Sizes::kGroups;
    Ints groups{};
#pragma GCC unroll 16
    for (int lane = 0; lane < V::kLanes; ++lane) groups[lane] = kFirstGroup % V::kLanes + Sizes::group_of_lane(lane);
#pragma GCC unroll 4
    for (int row = 0; row < kRows; row += kTogether) {
      typename V::Words codes[kTogether][2];
      Floats scales[kTogether];
#pragma GCC unroll 4
      for (int i = 0; i < kTogether; ++i) {
        C::template bytes<V, kIndex * Sizes::kColumns / kQuadColumns>(tile.codes[row + i], tile.high_at, step, codes[i]);
        const float* own = tile.scales + (row + i) * tile.groups + kFirstGroup / V::kLanes * V::kLanes;
        scales[i] = V::pick_floats(load<Floats>(own), groups);
      }
#pragma GCC unroll 4
      for (int token = 0; token < kTokens; ++token) {
        const Piece& x = reinterpret_cast<const Piece*>(staged + token * token_bytes)[kIndex];
        Ints products[kTogether];
        V::dot(codes, x.high, x.low, products);
#pragma GCC unroll 4
        for (int i = 0; i < kTogether; ++i) {
          const Floats unscaled = __builtin_convertvector(products[i], Floats) * x.factor;
          sums[row + i][token] += (C::kZero ? unscaled + x.total : unscaled) * scales[i];
        }
      }
    }
    if constexpr (kIndex + 1 < kStepPieces) {
      if (kIndex + 1 < left) add_pieces<kIndex + 1>(tile, step, left, staged, token_bytes, sums);
    }
  }
};

}  // namespace
}  // namespace rimuru
