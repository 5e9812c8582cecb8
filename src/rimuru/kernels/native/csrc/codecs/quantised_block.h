// What the vector kernels for planes share: a block is multiplied in tiles of four rows, each
// with a panel of a few tokens. A `Product` multiplies one tile:
//   kPanel         tokens whose sums fit in the registers
//   kStepCodes     codes of each row that it takes between two prefetches
//   Ahead          its kind of prefetcher
//   stage          as in `Kernel`
//   multiply_tile  writes [tokens, kQuantisedBlockRows] for the panel that starts at token `first`
#pragma once

#include <algorithm>

#include "../epilogue.h"
#include "../prefetch.h"
#include "factors.h"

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
};

template <class V, class C, class F, class Product>
RIMURU_TARGET void multiply_block(const Block& block, const Block& next, const char* staged, int tokens,
                                  float* sums, float* scratch) {
  constexpr int kPanel = Product::kPanel;
  prefetch_small_parts(next);
  const Factors factors[] = {widen_factors<V, C, F>(block, 0, scratch),
                             widen_factors<V, C, F>(block, 1, scratch)};
  const Product product(*block.matrix, staged);
  const int64_t groups = groups_of(*block.matrix);
  const int64_t tiles = divide_up(tokens, kPanel) * 2 * divide_up(block.rows, kTileRows);
  typename Product::Ahead ahead(next.rows ? next : block,
                                tiles * divide_up(block.length, Product::kStepCodes));
  for (int first = 0; first < tokens; first += kPanel) {
    const int count = std::min(kPanel, tokens - first);
    for (int half = 0; half < 2; ++half) {
      float* out = sums + (half * tokens + first) * kQuantisedBlockRows;
      for (int row = 0; row < block.rows;) {
        const bool whole = row + kTileRows <= block.rows;
        const Tile tile{block.halves[half] + row * block.row_bytes,
                        {factors[half].scales + row * groups, factors[half].offsets + row * groups},
                        whole ? block.row_bytes : 0,
                        whole ? groups : 0};
        float alone[kPanel][kQuantisedBlockRows];
        product.multiply_tile(tile, first, count, ahead, whole ? out + row : alone[0]);
        for (int i = 0; i < count && !whole; ++i) out[i * kQuantisedBlockRows + row] = alone[i][0];
        row += whole ? kTileRows : 1;
      }
    }
  }
}

template <class V, class C, class F, class Product>
Kernel quantised_kernel() {
  return with_epilogue<F, kQuantisedBlockRows>(V::kDecodedTokens / 2, Product::template stage<F>,
                                               multiply_block<V, C, F, Product>);
}

}  // namespace
}  // namespace rimuru
