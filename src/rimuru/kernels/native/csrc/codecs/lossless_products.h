// The CPU's reads of quant/codecs/lossless.py. They hand the plain kernels' own loops the plain weights, by
// way of the L1 cache, so their results have the same bits.
#pragma once

#include "../dot_kernel.h"
#include "lossless.h"
#include "lossless_packer.h"
#ifdef RIMURU_TILES
#include "../amx_weights.h"
#endif

namespace rimuru {
namespace {

template <class Lanes>
struct UnpackingKernel : DotKernel<Lanes> {
  using Plain = DotKernel<Lanes>;
  using Plain::kLineValues, Plain::kRows;
  using typename Plain::Ahead, typename Plain::Staged, typename Plain::Sum;
  static_assert(kRows * sizeof(uint16_t) * 256 <= (max_factors(256) - max_factors(0)) * sizeof(float));

  // As the plain one. With a `kept_stride`, the rows are left in `room` whole; otherwise each run replaces
  // the one before. A row's padding is finite, and meets zeros.
  template <int kTokens>
  RIMURU_TARGET static void multiply_tile(const Block& block, int half, int first, uint16_t* room,
                                          int64_t kept_stride, const Staged* x, int tokens, Ahead& ahead,
                                          float* out) {
    if constexpr (kTokens > 1) {
      if (tokens < kTokens) {
        return multiply_tile<kTokens - 1>(block, half, first, room, kept_stride, x, tokens, ahead, out);
      }
    }
    const int length = block.length;
    const int64_t stride = Plain::staged_stride(length), row_stride = kept_stride ? kept_stride : kRunColumns;
    Unpacker<Lanes, kRows> unpacker(block, half, first);
    Ahead in_registers = ahead;
    Sum sums[kTokens][kRows] = {};
    for (int column = 0; column < length; column += kRunColumns) {
      uint16_t* run = room + (kept_stride ? column : 0);
      unpacker.unpack(column, run, row_stride, in_registers);
      const uint16_t* const rows[kRows] = {run, run + row_stride, run + 2 * row_stride, run + 3 * row_stride};
      for (int at = 0; at < std::min(kRunColumns, length - column); at += kLineValues) {
        Plain::add_line(rows, at, x + column + at, stride, sums);
      }
    }
    ahead = in_registers;
#pragma GCC unroll 8
    for (int token = 0; token < kTokens; ++token) {
      Lanes::reduce(sums[token][0], sums[token][1], sums[token][2], sums[token][3],
                    out + token * kDotBlockRows);
    }
  }

  // Four rows at a time are unpacked for the first tokens, and kept for any others.
  RIMURU_TARGET static void multiply(const Block& block, const Block& next, const char* staged, int tokens,
                                     float* sums, float* scratch) {
    prefetch_lists(block, next);
    const int length = block.length, whole = length / kLineValues * kLineValues;
    const int64_t padded = round_up(length, kRunColumns), panels = divide_up(tokens, Lanes::kTokens);
    const int64_t steps = padded / kRunColumns * kRows + (panels - 1) * (whole / kLineValues);
    Ahead ahead(next, 2 * kDotBlockRows / kRows * steps);
    uint16_t* room = reinterpret_cast<uint16_t*>(scratch);
    const uint16_t *rows[kRows], *tails[kRows];
    for (int i = 0; i < kRows; ++i) rows[i] = room + i * padded, tails[i] = rows[i] + whole;
    const Staged* x = reinterpret_cast<const Staged*>(staged);
    for (int half = 0; half < 2; ++half) {
      for (int first = 0; first < kDotBlockRows; first += kRows) {
        float* out = sums + half * tokens * kDotBlockRows + first;
        multiply_tile<Lanes::kTokens>(block, half, first, room, panels > 1 ? padded : 0, x, tokens, ahead, out);
        for (int token = Lanes::kTokens; token < tokens; token += Lanes::kTokens) {
          Plain::template multiply_tile<Lanes::kTokens>(rows, tails, length,
                                                        x + token * Plain::staged_stride(length),
                                                        tokens - token, ahead, out + token * kDotBlockRows);
        }
      }
    }
  }
};

#ifdef RIMURU_TILES
// Unpacking keeps one run ahead, since a tile load must wait for stores to reach the cache.
class UnpackedWeights {
 public:
  RIMURU_INLINE UnpackedWeights(const Block& block, const Block& next, int passes, float* /*scratch*/)
      : block_(block), ahead_(next, passes * divide_up(block.length, kRunColumns) * 2 * kTile) {
    prefetch_lists(block, next);
  }

  struct Buffer {
    explicit Buffer(const Block&) {}
    alignas(kLineBytes) uint16_t runs[2][2][kTile][kRunColumns];  // [run, half, row]
  };

  RIMURU_INLINE Step at(int step, Buffer& buffer) {
    const int column = step * kStepValues;
    if (column % kRunColumns == 0) {
      expose(&buffer);
      if (step == 0) {
        for (int half = 0; half < 2; ++half) halves_[half] = {block_, half, 0};
        unpack(0, buffer);
      }
      if (column + kRunColumns < block_.length) unpack(column + kRunColumns, buffer);
      expose(&buffer);
    }
    const auto& run = buffer.runs[column / kRunColumns % 2];
    return {run[0][0] + column % kRunColumns, run[1][0] + column % kRunColumns, sizeof run[0][0]};
  }

 private:
  RIMURU_TARGET void unpack(int column, Buffer& buffer) {
    Ahead ahead = ahead_;
    for (int half = 0; half < 2; ++half) {
      halves_[half].unpack(column, &buffer.runs[column / kRunColumns % 2][half][0][0], kRunColumns, ahead);
    }
    ahead_ = ahead;
  }

  const Block& block_;
  Ahead ahead_;
  Unpacker<Vectors, kTile> halves_[2];
};
#endif

struct Bf12 {
  static constexpr const char* kName = "bf12";
  static constexpr auto pack = pack_matrix;

  template <class Lanes>
  static Kernel in_lanes() {
    using Own = UnpackingKernel<Lanes>;
    return with_epilogue<BFloat16, kDotBlockRows>(Lanes::kTokens, Own::stage, Own::multiply);
  }

#ifdef RIMURU_TILES
  using TileWeights = UnpackedWeights;
  static constexpr int kFewestTileTokens = kAmxMinTokens;
#endif
};

}  // namespace
}  // namespace rimuru
