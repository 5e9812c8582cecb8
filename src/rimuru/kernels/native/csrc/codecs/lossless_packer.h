// Packs plain weights as kernels/reference/codecs/lossless.py does, to the byte. Its loops vectorise.
#pragma once

#include "lossless.h"

namespace rimuru {
namespace {

inline int16_t exponent_of(uint16_t bits) { return bits >> 7 & 255; }
inline bool is_outlier(uint16_t bits, int16_t base) { return uint16_t(exponent_of(bits) - base) >= kBinades; }

inline int16_t top_base(const uint16_t* row, int length) {
  int16_t top = kBinades;  // exponents count from 1 here, so that 0 is left for what is not finite
  for (int i = 0; i < length; ++i) top = std::max<int16_t>(top, (exponent_of(row[i]) + 1) & 255);
  return top - kBinades;
}

inline int16_t fullest_base(const uint16_t* row, int length) {
  int below[257] = {};
  for (int i = 0; i < length; ++i) ++below[exponent_of(row[i]) + 1];
  for (int exponent = 0; exponent < 256; ++exponent) below[exponent + 1] += below[exponent];
  int best = 0;
  for (int base = 1; base <= kHighestBase; ++base) {
    if (below[base + kBinades] - below[base] > below[best + kBinades] - below[best]) best = base;
  }
  return best;
}

// Whether the run has an outlier.
inline bool pack_run(const uint16_t* __restrict values, int16_t base, uint16_t* __restrict words) {
  uint16_t codes[kRunColumns], outside = 0;
  for (int i = 0; i < kRunColumns; ++i) {
    const uint16_t kept = is_outlier(values[i], base) ? 0 : 0xffff;
    codes[i] = (values[i] - (base << 7)) & kept;
    outside |= ~kept;
  }
  for (int i = 0; i < kPlaneWords; ++i) {
    const uint16_t fourth = codes[3 * kPlaneWords + i];
    words[i] = codes[i] | (fourth << 11 & 0x7800);
    words[kPlaneWords + i] = codes[kPlaneWords + i] | (fourth << 7 & 0x7800);
    words[2 * kPlaneWords + i] = codes[2 * kPlaneWords + i] | (fourth << 3 & 0x3800) | (fourth >> 1 & 0x4000);
  }
  return outside;
}

// Returns the row's outliers, of which it lists as many as there is `room` for.
inline int pack_row(const uint16_t* row, int length, int16_t base, uint16_t* words, uint32_t* list,
                    int64_t room) {
  int found = 0;
  for (int column = 0; column < length; column += kRunColumns, words += kRunWords) {
    const uint16_t* run = row + column;
    uint16_t padded[kRunColumns];
    if (length - column < kRunColumns) {
      std::fill(std::copy_n(run, length - column, padded), padded + kRunColumns, base << 7);
      run = padded;
    }
    if (!pack_run(run, base, words)) continue;
    for (int i = 0; i < kRunColumns; ++i) {
      if (is_outlier(run[i], base) && found++ < room) list[found - 1] = uint32_t(column + i) << 16 | run[i];
    }
  }
  return found;
}

// False if the list has no room for the outliers, and then the matrix means nothing.
inline bool pack_matrix(const uint16_t* values, const Projection& matrix, char* out) {
  const Part* parts = matrix.parts;
  const int rows = matrix.second + matrix.rows, length = matrix.length;
  const int64_t row_room = parts[kOutliersPart].row_bytes / sizeof(uint32_t), room = rows * row_room;
  auto* bases = reinterpret_cast<uint32_t*>(out + parts[kBasesPart].at);
  auto* list = reinterpret_cast<uint32_t*>(out + parts[kOutliersPart].at);
  int64_t listed = 0;
  for (int row = 0; row < rows; ++row, values += length) {
    auto* words = reinterpret_cast<uint16_t*>(out + parts[kWordsPart].at + row * parts[kWordsPart].row_bytes);
    int16_t base = top_base(values, length);
    int found = pack_row(values, length, base, words, list + listed, room - listed);
    if (found > row_room) {
      base = fullest_base(values, length);
      found = pack_row(values, length, base, words, list + listed, room - listed);
    }
    if ((listed += found) > room) return false;
    bases[row] = listed << kBaseBits | base;
  }
  std::fill(list + listed, list + room, 0);
  return true;
}

}  // namespace
}  // namespace rimuru
