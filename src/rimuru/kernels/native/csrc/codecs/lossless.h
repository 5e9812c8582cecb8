// The form of quant/codecs/lossless.py, and its way back to plain weights. Compiled for each instruction set.
#pragma once

#include <algorithm>
#include <climits>

#include "../prefetch.h"
#include "../vectors.h"

namespace rimuru {
namespace {

constexpr int kPlaneWords = 32, kRunColumns = 4 * kPlaneWords, kRunWords = 3 * kPlaneWords;
constexpr int kBinades = 16, kHighestBase = 254 - (kBinades - 1), kBaseBits = 8;
constexpr int kWordsPart = 0, kBasesPart = 1, kOutliersPart = 2;
constexpr uint16_t kOwnBits = 0x87ff;

// Unpacks up to `kRows` rows of one half of a block, a run at a time and in order.
template <class V, int kRows>
class Unpacker {
 public:
  Unpacker() = default;

  // Rows past the block's last repeat it.
  RIMURU_INLINE Unpacker(const Block& block, int half, int first) {
    const Part* parts = block.matrix->parts;
    const auto* bases = reinterpret_cast<const uint32_t*>(block.page + parts[kBasesPart].at);
    const auto* outliers = reinterpret_cast<const uint32_t*>(block.page + parts[kOutliersPart].at);
    for (int i = 0; i < kRows; ++i) {
      const int own = std::min(first + i, block.rows - 1);
      const int64_t row = block.first_row(half) + own;
      words_[i] = reinterpret_cast<const uint16_t*>(block.halves[half] + own * block.row_bytes);
      bases_[i] = (bases[row] & ((1 << kBaseBits) - 1)) * 0x800080;
      outliers_[i] = outliers + (row ? bases[row - 1] >> kBaseBits : 0);
      ends_[i] = outliers + (bases[row] >> kBaseBits);
      if (outliers_[i] < ends_[i]) next_outlier_ = std::min(next_outlier_, *outliers_[i] >> 16);
    }
  }

  // Writes the run from `column` on, to rows that are `stride` values apart. `ahead` takes a step for each.
  template <class Ahead>
  RIMURU_INLINE void unpack(int column, uint16_t* out, int64_t stride, Ahead& ahead) {
    using Pairs = typename V::UnsignedPairs;
    const int64_t first_word = column / 4 * 3;
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      ahead.step();
      const Pairs base = (Pairs)(typename V::Ints{} + bases_[i]);
      for (int lane = 0; lane < kPlaneWords; lane += 2 * V::kLanes) {
        const uint16_t* words = words_[i] + first_word + lane;
        const Pairs a = load<Pairs>(words), b = load<Pairs>(words + kPlaneWords);
        const Pairs c = load<Pairs>(words + 2 * kPlaneWords);
        const Pairs fourth = (a >> 11 & 0xf) | (b >> 7 & 0xf0) | (c >> 3 & 0x700) | ((c + c) & 0x8000);
        const Pairs codes[] = {a & kOwnBits, b & kOwnBits, c & kOwnBits, fourth};
#pragma GCC unroll 4
        for (int plane = 0; plane < 4; ++plane) {
          const Pairs weights = codes[plane] + base;
          std::memcpy(out + i * stride + plane * kPlaneWords + lane, &weights, sizeof weights);
        }
      }
    }
    if (__builtin_expect(next_outlier_ < uint32_t(column + kRunColumns), 0)) put_outliers(column, out, stride);
  }

 private:
  RIMURU_INLINE void put_outliers(uint32_t column, uint16_t* out, int64_t stride) {
    next_outlier_ = UINT_MAX;
#pragma GCC unroll 1
    for (int i = 0; i < kRows; ++i) {
      const uint32_t*& entry = outliers_[i];
      for (; entry < ends_[i] && *entry >> 16 < column + kRunColumns; ++entry) {
        out[i * stride + (*entry >> 16) % kRunColumns] = uint16_t(*entry);
      }
      if (entry < ends_[i]) next_outlier_ = std::min(next_outlier_, *entry >> 16);
    }
  }

  const uint16_t* words_[kRows];
  int32_t bases_[kRows];  // in the exponents' place, twice
  const uint32_t *outliers_[kRows], *ends_[kRows];
  uint32_t next_outlier_ = UINT_MAX;  // the first column that has one in any row
};

// The bases of the next block, and the outliers that follow this one's.
inline void prefetch_lists(const Block& block, const Block& next) {
  const Part* parts = block.matrix->parts;
  const auto* bases = reinterpret_cast<const uint32_t*>(block.page + parts[kBasesPart].at);
  for (int half = 0; half < 2; ++half) {
    const int64_t end = bases[block.first_row(half) + block.rows - 1] >> kBaseBits;
    __builtin_prefetch(block.page + parts[kOutliersPart].at + end * sizeof(uint32_t) + kLineBytes / 2);
    if (next.rows == 0) continue;
    const int64_t start = next.matrix->parts[kBasesPart].at + next.first_row(half) * sizeof(uint32_t);
    prefetch(next.page + start, next.rows * sizeof(uint32_t));
  }
}

}  // namespace
}  // namespace rimuru
