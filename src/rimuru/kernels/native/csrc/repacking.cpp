// Repacks rows of ggml's blocks into a matrix's parts. Sizes and pointers are checked in repacking.py.
#include <algorithm>
#include <vector>

#include "codecs/ggml_types.h"
#include "repacking.h"

using namespace rimuru;
using namespace rimuru::ggml;

namespace {

constexpr int kSpan = 32, kBlockWords = 16, kWidestBlock = 256;

// Zeros fill the room up.
void put(Byte* target, int64_t room, const Byte* bytes, int64_t count) {
  std::fill(std::copy_n(bytes, count, target), target + room, 0);
}

// kBits of each code, from bit kAt, in planes of 16 codes. Returns the end of the words.
template <int kAt, int kBits>
Byte* in_planes(Source codes, int columns, Target words) {
  constexpr int kInByte = 8 / kBits, kCodes = 2 * kInByte * kBlockWords;
  for (int first = 0; first < columns; first += kCodes, codes += kCodes, words += 2 * kBlockWords)
#pragma GCC unroll 1  // which keeps it a loop that the compiler vectorises
    for (int word = 0; word < kBlockWords; ++word) {
      Byte low = 0, high = 0;
#pragma GCC unroll 8
      for (int plane = 0; plane < kInByte; ++plane) {
        low |= (codes[plane * kBlockWords + word] >> kAt & ((1 << kBits) - 1)) << plane * kBits;
        high |= (codes[(kInByte + plane) * kBlockWords + word] >> kAt & ((1 << kBits) - 1)) << plane * kBits;
      }
      words[2 * word] = low;
      words[2 * word + 1] = high;
    }
  return words;
}

template <class Type>
void put_supers(const Repacking& job, const Byte* blocks, const PartRows& part, int row) {
  Byte* out = part.row(row);
  for (int column = job.first_column; column < job.first_column + job.columns; column += job.superblock)
    out = std::copy_n(blocks + column / Type::kValues * Type::kBytes + Type::kSupersAt, Type::kSuperBytes, out);
  std::fill(out, part.row(row + 1), 0);
}

template <class Type>
void repack(const Repacking& job) {
  constexpr int kSpans = Type::kValues / kSpan;
  const int first = job.first_column / Type::kValues, skipped = job.first_column % Type::kValues / kSpan;
  const int spans = job.columns / kSpan, count = (skipped + spans + kSpans - 1) / kSpans;
  // One row, taken apart. No field has more than a byte for a column.
  const int length = count * Type::kValues + kWidestBlock;
  std::vector<Byte> scratch(3 * length);
  Byte *const codes = scratch.data(), *const factors = codes + length, *const extras = factors + length;
  const auto& [main, second, third] = job.parts;
  for (int row = 0; row < job.rows; ++row) {
    const Byte* const blocks = job.blocks + row * job.stride;
    if constexpr (Type::kHasGrid) {
      constexpr int kIndex = Type::kIndexBytes, kExtra = Type::kExtraBytes;
      for (int at = 0; at < count * kSpans; at += kSpans)
        Type::take_apart(blocks + (first + at / kSpans) * Type::kBytes, codes + at * kIndex, factors + at * 4,
                         extras + at * kExtra);
      const int64_t padded = main.row_bytes / (kIndex + 4);
      put(main.row(row), padded * kIndex, codes + skipped * kIndex, spans * kIndex);
      put(main.row(row) + padded * kIndex, padded * 4, factors + skipped * 4, spans * 4);
      put_supers<Type>(job, blocks, second, row);
      put(third.row(row), third.row_bytes, extras + skipped * kExtra, spans * kExtra);
    } else {
      constexpr int kScale = Type::kScaleBytes;
      for (int at = 0; at < count * kSpans; at += kSpans)
        Type::take_apart(blocks + (first + at / kSpans) * Type::kBytes, codes + at * kSpan, factors + at * kScale);
      Byte* const own = codes + skipped * kSpan;
      std::fill_n(own + job.columns, kWidestBlock, 0);
      Byte* const end = in_planes<0, Type::kLowBits>(own, job.columns, main.row(row));
      if constexpr (Type::kHighBits > 0) in_planes<Type::kLowBits, Type::kHighBits>(own, job.columns, end);
      put(second.row(row), second.row_bytes, factors + skipped * kScale, spans * kScale);
      if constexpr (Type::kSuperBytes > 0)
        put_supers<Type>(job, blocks, third, row);
      else  // the part is absent, or has one factor for the row
        std::copy_n(reinterpret_cast<const Byte*>(&job.scale), third.row_bytes, third.row(row));
    }
  }
}

}  // namespace

void rimuru::nibbles_in_planes(const Byte* octets, int64_t count, Byte* words) {
  constexpr int kRun = 256;  // bytes at a time
  Byte codes[2 * kRun];
  for (int64_t first = 0; first < count; first += kRun) {
    const int own = std::min<int64_t>(kRun, count - first);
    for (int at = 0; at < own; ++at) {
      codes[2 * at] = octets[first + at] & 15;
      codes[2 * at + 1] = octets[first + at] >> 4;
    }
    in_planes<0, 4>(codes, 2 * own, words + first);
  }
}

void rimuru::bytes_in_planes(const Byte* codes, int64_t count, Byte* words) { in_planes<0, 8>(codes, count, words); }

RIMURU_API int32_t rimuru_repack(const Repacking* job) {
  return guarded([&]() -> int32_t {
    return find_type(job->type, [&](auto type) {
      repack<decltype(type)>(*job);
      return true;
    });
  });
}
