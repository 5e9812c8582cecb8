// The CPU's read of quant/codecs/grids.py. pair_product.h describes the members.
//
// Beside what that takes, `V` gives `widen_octets`: the bytes of kLanes / 4 words, each in a 16-bit lane.
#pragma once

#include "superblocks.h"

namespace rimuru {
namespace {

// What a type's description changes.
struct GridType {
  static constexpr int kEntry = 8, kHighBits = 0, kGroup = 32;
  static constexpr bool kParity = true;
  static constexpr float kUnit = 0.125f;
};

template <class T>
struct Grid : InPairs<Grid<T>> {
  static constexpr const char* kName = T::kName;
  static constexpr int kGroup = T::kGroup, kStepLines = 1;
  static constexpr bool kHasOffsets = false;

  static bool rows_run_on(const Projection&) { return false; }

  class Row {
   public:
    RIMURU_INLINE Row(const char* page, const Projection& matrix, int64_t row)
        : indices_(page + matrix.parts[0].at + row * matrix.parts[0].row_bytes),
          signs_(indices_ + padded_length(matrix) / T::kEntry),
          extras_(page + matrix.parts[2].at + row * matrix.parts[2].row_bytes),
          grid_(page + matrix.parts[kExtraBytes ? 3 : 2].at),
          last_span_(padded_length(matrix) / kSpan - 1),
          supers_(page, matrix, 1, row) {}

    template <class V>
    RIMURU_INLINE typename V::Pairs values(int64_t step, unsigned column) const {
      using Pairs = typename V::Pairs;
      using Unsigned = typename V::UnsignedPairs;
      const int64_t span = step * (kStepColumns / kSpan) + column / kSpan;
      const unsigned first = column % kSpan;
      uint64_t octets[V::kLanes / 4];
#pragma GCC unroll 4
      for (int i = 0; i < V::kLanes / 4; ++i) octets[i] = magnitudes(span, first / 8 + i);
      const uint32_t bits = signs(span) >> first;
      const Unsigned lanes = lane_numbers<Unsigned>(), own = (Unsigned{} + 1) << lanes % 16;
      Unsigned all = Unsigned{} + static_cast<uint16_t>(bits);
      if constexpr (V::kLanes > 8) all = lanes < 16 ? all : Unsigned{} + static_cast<uint16_t>(bits >> 16);
      const Pairs negative = (all & own) == own;
      return (V::widen_octets(octets) ^ negative) - negative;
    }

    template <class V, bool kUsual = false>
    RIMURU_INLINE GroupFactors<V> factors(int group) const {
      constexpr int kInSpan = kSpan / kGroup;
      typename V::Ints scales{};
#pragma GCC unroll 16
      for (int i = 0; i < V::kLanes; ++i) {
        scales[i] = extras(std::min(group / kInSpan + i / kInSpan, last_span_)) >> i % kInSpan * 4;
      }
      const auto odd = __builtin_convertvector(2 * (scales & 15) + 1, typename V::Floats);
      return {odd * T::kUnit * supers_.template of_groups<V, kUsual>(group, 0), typename V::Floats{}};
    }

   private:
    static constexpr int kSpan = 32, kExtraBytes = (T::kHighBits > 0) + !T::kParity;

    RIMURU_INLINE uint32_t extras(int64_t span) const {
      if constexpr (kExtraBytes == 2) return load<uint16_t>(extras_ + 2 * span);
      const uint32_t top = load<uint32_t>(signs_ + 4 * span) >> 28;
      return kExtraBytes ? top << 8 | load<uint8_t>(extras_ + span) : top;
    }

    RIMURU_INLINE uint32_t signs(int64_t span) const {
      const uint32_t word = load<uint32_t>(signs_ + 4 * span);
      if constexpr (!T::kParity) return word;
      const uint32_t halves = (word & 0x3fff) | (word << 2 & 0x3fff0000);
      const uint32_t sevens = halves + (halves & 0x3f803f80);
      uint32_t parity = sevens ^ sevens << 4;  // gathers in each byte's top bit
      parity ^= parity << 2;
      return sevens | ((parity ^ parity << 1) & 0x80808080);
    }

    RIMURU_INLINE const char* point(int64_t span, unsigned entry) const {
      const uint32_t high = extras(span) >> entry * T::kHighBits & ((1 << T::kHighBits) - 1) << 8;
      return grid_ + (load<uint8_t>(indices_ + span * (kSpan / T::kEntry) + entry) | high) * T::kEntry;
    }

    RIMURU_INLINE uint64_t magnitudes(int64_t span, unsigned octet) const {
      if constexpr (T::kEntry == 8) return load<uint64_t>(point(span, octet));
      return load<uint32_t>(point(span, 2 * octet)) | uint64_t{load<uint32_t>(point(span, 2 * octet + 1))} << 32;
    }

    const char *const indices_, *const signs_, *const extras_, *const grid_;
    const int last_span_;
    const Supers<kGroup, 1> supers_;
  };
};

struct Iq2Xxs : GridType {
  static constexpr const char* kName = "iq2_xxs";
};

struct Iq2Xs : GridType {
  static constexpr const char* kName = "iq2_xs";
  static constexpr int kHighBits = 1, kGroup = 16;
};

struct Iq2S : GridType {
  static constexpr const char* kName = "iq2_s";
  static constexpr int kHighBits = 2, kGroup = 16;
  static constexpr bool kParity = false;
};

struct Iq3Xxs : GridType {
  static constexpr const char* kName = "iq3_xxs";
  static constexpr int kEntry = 4;
  static constexpr float kUnit = 0.25f;
};

struct Iq3S : GridType {
  static constexpr const char* kName = "iq3_s";
  static constexpr int kEntry = 4, kHighBits = 1;
  static constexpr bool kParity = false;
  static constexpr float kUnit = 1;
};

}  // namespace
}  // namespace rimuru
