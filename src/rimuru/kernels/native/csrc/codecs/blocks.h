// The CPU's read of quant/codecs/blocks.py. pair_product.h describes the members.
//
// Beside what that takes, `V` gives:
//   load_planes   a block's words for 2 * kLanes columns: twice over, if those are two planes
//   pick_pairs    a byte of a table for each 16-bit lane, whose own value is below 16
#pragma once

#include "superblocks.h"

namespace rimuru {
namespace {

enum class Scale { kFloat16, kInt8, kE4m3 };

// What a type's description changes. With a table, a code's value is (kTable[code] - kZero) * kUnit.
struct BlockType {
  static constexpr int kLowBits = 4, kHighBits = 0, kZero = 0, kGroup = 32, kMinimumAt = 0;
  static constexpr Scale kScale = Scale::kInt8;
  static constexpr bool kHasTable = false;
};

template <class T>
struct Blocks : InPairs<Blocks<T>> {
  static constexpr const char* kName = T::kName;
  static constexpr int kGroup = T::kGroup, kStepLines = T::kLowBits + T::kHighBits > 4 ? 2 : 1;
  static constexpr bool kHasOffsets = true;

  class Row {
   public:
    RIMURU_INLINE Row(const char* page, const Projection& matrix, int64_t row)
        : low_(page + matrix.parts[0].at + row * matrix.parts[0].row_bytes),
          high_(low_ + round_up(padded_length(matrix) * T::kLowBits / 8, kBlockBytes)),
          whole_row_(page + matrix.parts[2].at + row * sizeof(float)),
          entries_(page, matrix, 1, row),
          supers_(page, matrix, 2, row) {}

    template <class V>
    RIMURU_INLINE typename V::Pairs values(int64_t step, unsigned column) const {
      auto codes = field<V, T::kLowBits, 0>(low_, step, column);
      if constexpr (T::kHighBits > 0) codes |= field<V, T::kHighBits, T::kLowBits>(high_, step, column);
      if constexpr (T::kHasTable) codes = V::pick_pairs(T::kTable, codes);
      return codes;
    }

    template <class V>
    RIMURU_INLINE GroupFactors<V> factors(int group) const {
      using Floats = typename V::Floats;
      const auto entries = entries_.template lanes<V>(group);
      Floats scales;
      if constexpr (T::kScale == Scale::kFloat16) {
        scales = from_low_halves<V>(entries);
        if constexpr (T::kMinimumAt > 0) return {scales, from_low_halves<V>(entries >> 16)};
      } else if constexpr (T::kScale == Scale::kE4m3) {
        scales = from_low_halves<V>(entries << 7) * (256 * T::kUnit * load<float>(whole_row_));
      } else if constexpr (T::kMinimumAt > 0) {
        const Floats small = __builtin_convertvector(entries & ((1 << T::kMinimumAt) - 1), Floats);
        const Floats minimums = __builtin_convertvector(entries >> T::kMinimumAt, Floats);
        return {small * supers_.template of_groups<V>(group, 0),
                -minimums * supers_.template of_groups<V>(group, 1)};
      } else {
        scales = __builtin_convertvector((entries ^ 128) - 128, Floats) * supers_.template of_groups<V>(group, 0);
      }
      return {scales, scales * static_cast<float>(-T::kZero)};
    }

   private:
    static constexpr int kBlockBytes = 32, kPlaneColumns = 16;
    static constexpr int kEntryBytes = T::kMinimumAt ? T::kMinimumAt / 4 : T::kScale == Scale::kFloat16 ? 2 : 1;

    // Each code's `kBits` bits, moved to bit `kTo`.
    template <class V, int kBits, int kTo>
    RIMURU_INLINE static typename V::Pairs field(const char* first, int64_t step, unsigned column) {
      using Unsigned = typename V::UnsignedPairs;
      constexpr unsigned kPlanes = 16 / kBits;
      const char* block = first + (step * kBits + column / kPlaneColumns / kPlanes) * kBlockBytes;
      Unsigned words = V::load_planes(block + column % kPlaneColumns * 2);
      const int at = column / kPlaneColumns % kPlanes * kBits;
      if constexpr (2 * V::kLanes > kPlaneColumns) {
        const Unsigned later = lane_numbers<Unsigned>() / kPlaneColumns * kBits;
        words = words >> (later + static_cast<uint16_t>(at)) << kTo;
      } else {
        words = at > kTo ? words >> (at - kTo) : words << (kTo - at);
        if (kTo == 0 && at + kBits == 16) return (typename V::Pairs)words;
      }
      return (typename V::Pairs)(words & ((1 << kBits) - 1) << kTo);
    }

    const char *const low_, *const high_, *const whole_row_;
    const Entries<kEntryBytes> entries_;
    const Supers<kGroup, T::kMinimumAt ? 2 : 1> supers_;
  };
};

struct SmallBlockType : BlockType {
  static constexpr Scale kScale = Scale::kFloat16;
};

struct Q4_0 : SmallBlockType {
  static constexpr const char* kName = "q4_0";
  static constexpr int kZero = 8;
};

struct Q4_1 : SmallBlockType {
  static constexpr const char* kName = "q4_1";
  static constexpr int kMinimumAt = 16;
};

struct Q5_0 : SmallBlockType {
  static constexpr const char* kName = "q5_0";
  static constexpr int kHighBits = 1, kZero = 16;
};

struct Q5_1 : Q4_1 {
  static constexpr const char* kName = "q5_1";
  static constexpr int kHighBits = 1;
};

struct Q8_0 : SmallBlockType {
  static constexpr const char* kName = "q8_0";
  static constexpr int kHighBits = 4, kZero = 128;
};

struct Q2_K : BlockType {
  static constexpr const char* kName = "q2_k";
  static constexpr int kLowBits = 2, kGroup = 16, kMinimumAt = 4;
};

struct Q3_K : BlockType {
  static constexpr const char* kName = "q3_k";
  static constexpr int kLowBits = 2, kHighBits = 1, kZero = 4, kGroup = 16;
};

struct Q4_K : BlockType {
  static constexpr const char* kName = "q4_k";
  static constexpr int kMinimumAt = 8;
};

struct Q5_K : Q4_K {
  static constexpr const char* kName = "q5_k";
  static constexpr int kHighBits = 1;
};

struct Q6_K : BlockType {
  static constexpr const char* kName = "q6_k";
  static constexpr int kHighBits = 2, kZero = 32, kGroup = 16;
};

struct Iq4Xs : BlockType {
  static constexpr const char* kName = "iq4_xs";
  static constexpr bool kHasTable = true;
  static constexpr int kZero = 127;
  static constexpr uint8_t kTable[16] = {0, 23, 44, 62, 78, 92, 105, 117, 128, 140, 152, 165, 180, 196, 216, 240};
};

struct Iq4Nl : Iq4Xs {
  static constexpr const char* kName = "iq4_nl";
  static constexpr Scale kScale = Scale::kFloat16;
};

struct Nvfp4 : BlockType {
  static constexpr const char* kName = "nvfp4";
  static constexpr Scale kScale = Scale::kE4m3;
  static constexpr bool kHasTable = true;
  static constexpr int kZero = 12, kGroup = 16;
  static constexpr float kUnit = 0.5f;
  static constexpr uint8_t kTable[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
};

}  // namespace
}  // namespace rimuru
