// The CPU's read of quant/codecs/blocks.py. pair_product.h and byte_product.h describe the members.
//
// Beside what they take, `V` gives:
//   load_planes   a block's words for 2 * kLanes columns: twice over, if those are two planes
//   pick_pairs    a byte of a table for each 16-bit lane, whose own value is below 16
#pragma once

#include "byte_product.h"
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
  static constexpr int kBits = T::kLowBits + T::kHighBits, kZero = T::kZero, kFewestTileTokens = 9;
  static constexpr bool kHasOffsets = true, kHasMinimums = T::kMinimumAt > 0;

  template <class V, class F>
  static std::optional<Kernel> in_integers() {
    constexpr bool kFits = (T::kHasTable ? 2 * kZero : (1 << kBits) - 1) < 1 << V::kMaxCodeBits;
    // Where a product of bytes takes several instructions, it pays only if it saves some on the codes.
    constexpr bool kPays = V::kMaxCodeBits == 8 || kBits != 4 || kGroup < kSpanCodes;
    if constexpr (!std::is_same_v<F, Float32> && kFits && kPays) {
      using Product = ByteProduct<V, Blocks>;
      return with_epilogue<F, kQuantisedBlockRows>(2, Product::template stage<F>, Product::multiply);
    }
    return std::nullopt;
  }

  static bool rows_run_on(const Projection& matrix) {
    return T::kScale == Scale::kInt8 ? padded_length(matrix) % superblock_of(matrix) == 0 : T::kScale != Scale::kE4m3;
  }

  // Bytes from a row's start.
  static int64_t high_at(const Projection& matrix) {
    return round_up(padded_length(matrix) * T::kLowBits / 8, kBlockBytes);
  }

  template <class V, int kQuad>
  RIMURU_INLINE static void bytes(const char* row, int64_t high_at, int64_t step, typename V::Words (&out)[2]) {
    out[0] = out[1] = typename V::Words{};
    add_field<V, T::kLowBits, 0, kQuad>(row, step, out);
    if constexpr (T::kHighBits > 0) add_field<V, T::kHighBits, T::kLowBits, kQuad>(row + high_at, step, out);
    if constexpr (kGroup < kSpanCodes) V::unzip(out);
    if constexpr (T::kHasTable) {
      for (auto& codes : out) codes = V::pick_bytes(V::repeat(T::kTable), codes);
    }
  }

  class Row {
   public:
    RIMURU_INLINE Row(const char* page, const Projection& matrix, int64_t row)
        : low_(page + matrix.parts[0].at + row * matrix.parts[0].row_bytes),
          high_(low_ + high_at(matrix)),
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

    template <class V, bool kUsual = false>
    RIMURU_INLINE GroupFactors<V> factors(int group) const {
      using Floats = typename V::Floats;
      const auto entries = entries_.template lanes<V, kUsual>(group);
      Floats scales;
      if constexpr (T::kScale == Scale::kFloat16) {
        scales = from_low_halves<V>(entries);
        if constexpr (T::kMinimumAt > 0) return {scales, from_low_halves<V>(entries >> 16)};
      } else if constexpr (T::kScale == Scale::kE4m3) {
        scales = from_low_halves<V>(entries << 7) * (256 * T::kUnit * load<float>(whole_row_));
      } else if constexpr (T::kMinimumAt > 0) {
        const Floats small = __builtin_convertvector(entries & ((1 << T::kMinimumAt) - 1), Floats);
        const Floats minimums = __builtin_convertvector(entries >> T::kMinimumAt, Floats);
        return {small * supers_.template of_groups<V, kUsual>(group, 0),
                -minimums * supers_.template of_groups<V, kUsual>(group, 1)};
      } else {
        scales = __builtin_convertvector(entries << 24 >> 24, Floats) *
                 supers_.template of_groups<V, kUsual>(group, 0);
      }
      return {scales, scales * static_cast<float>(-T::kZero)};
    }

   private:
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

 private:
  static constexpr int kBlockBytes = 32, kPlaneColumns = 16;

  // The bit at which a lane's first plane lies in its words.
  template <int kWidth, int kQuad>
  static constexpr int bit_of(int lane) {
    return (kQuad * kQuadColumns + column_of<kSpanCodes>(lane, 0)) / kPlaneColumns * kWidth % 16;
  }

  // `kWidth` bits of each code, moved to bit `kTo` of its byte, in the order for groups of a whole span.
  template <class V, int kWidth, int kTo, int kQuad>
  RIMURU_INLINE static void add_field(const char* first, int64_t step, typename V::Words (&out)[2]) {
    using Words = typename V::Words;
    const char* block = first + (step * kWidth + kQuad * kWidth / 4) * kBlockBytes;
    Words places{}, bits{};  // the compiler makes constants of them
#pragma GCC unroll 16
    for (int lane = 0; lane < V::kLanes; ++lane) {
      places[lane] = 0x06040200 + 0x01010101 * (lane % 2 * 8 + bit_of<kWidth, kQuad>(lane) / 8);
      bits[lane] = bit_of<kWidth, kQuad>(lane) % 8;
    }
    const Words octets = V::pick_bytes(kWidth == 4 ? load<Words>(block) : (Words)V::load_planes(block), places);
    Words picked;
    constexpr int kLeast = bit_of<kWidth, kQuad>(0) % 8, kMost = bit_of<kWidth, kQuad>(V::kLanes - 1) % 8;
    if constexpr (kMost <= kTo) {
      picked = octets << (kTo - bits);
    } else if constexpr (kLeast >= kTo) {
      picked = octets >> (bits - kTo);
    } else {
      picked = V::rotate(octets, kTo - bits);
    }
    constexpr uint32_t kMask = 0x01010101u * (((1 << kWidth) - 1) << kTo);
    out[0] |= picked & kMask;
    out[1] |= (kWidth == 4 && kTo == 4 ? octets : picked >> kWidth) & kMask;
  }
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
