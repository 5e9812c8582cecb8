// Multiplies a tile in integers: codes as bytes, by activations in fixed point. A lane sums just eight
// products, less than 2^26 together, before it is converted and scaled.
//
// Beside what float_product.h takes, `V` gives:
//   Words                    unsigned Ints
//   kMaxCodeBits             of the formats that it takes
//   kRowsTogether            rows whose instructions are interleaved, to hide their latency
//   repeat, pick_bytes       16 bytes in each 128 bits of a vector, and a look-up within those
//   dot                      for those rows, each lane's sum of unsigned bytes times a `FixedPoint`'s digits
//   gather_plane<kPlane>     for eight-bit codes: one plane of a step, from its two split vectors
#pragma once

#include "fixed_point.h"
#include "quantised_block.h"

namespace rimuru {
namespace {

// Within each 128 bits, the words' low bytes and then their high bytes.
template <class V>
RIMURU_INLINE typename V::Words load_split(const char* words) {
  static constexpr uint8_t kOrder[] = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
  return V::pick_bytes(load<typename V::Words>(words), V::repeat(kOrder));
}

// One step of a row, in the order of fixed_point.h.
template <class V, class C>
RIMURU_INLINE void unpack(const char* words, typename V::Words (&planes)[2]) {
  const auto first = load_split<V>(words);
  if constexpr (C::kBits == 4) {
    planes[0] = first & 0x0f0f0f0f;
    planes[1] = first >> 4 & 0x0f0f0f0f;
  } else {
    const auto second = load_split<V>(words + sizeof first);
    planes[0] = V::template gather_plane<0>(first, second);
    planes[1] = V::template gather_plane<1>(first, second);
  }
  for (auto& plane : planes) plane = C::template to_bytes<V>(plane);
}

// Staged are each step's groups, and then the panels, each [steps, tokens] of `FixedPoint`.
//
// A row's last step may reach 64 codes past its end. Those bytes are in the page, as scales follow codes,
// and they meet activations of zero and the row's last scale.
template <class V, class C>
class IntegerProduct {
 public:
  static constexpr int kPanel = V::kDecodedTokens, kStepCodes = kLaneCodes * V::kLanes;
  static constexpr int kStepBytes = kStepCodes * C::kBits / 8;
  static constexpr int kStepLines = kTileRows * kStepBytes / kLineBytes / 2;  // of each half
  static constexpr int kStreams = std::min(kIntegerStreams, kStepLines);
  using Ahead = SteadyPrefetcher<kStreams, kStepLines / kStreams>;

  template <class F>
  RIMURU_TARGET static void stage(const char* const* inputs, int tokens, const Projection& matrix,
                                  char* staged) {
    Ints* groups = reinterpret_cast<Ints*>(staged);
    for (int column = 0; column < matrix.length; column += kStepCodes) *groups++ = groups_at(column, matrix);
    // Totals meet each group's offset, or where all groups have the same zero, are multiplied with it here.
    const float times = stores_offsets(matrix) ? 1 : -(C::kZero + C::kByteZero);
    Step* out = reinterpret_cast<Step*>(groups);
    for (int first = 0; first < tokens; first += kPanel) {
      for (int column = 0; column < matrix.length; column += kStepCodes) {
        for (int token = first; token < std::min(tokens, first + kPanel); ++token, ++out) {
          *out = to_fixed_point<V, F>(inputs[token], column, matrix.length);
          out->factor *= C::kByteUnit;
          out->total *= times * C::kByteUnit;
        }
      }
    }
  }

  IntegerProduct(const Projection& matrix, const char* staged)
      : groups_(reinterpret_cast<const Ints*>(staged)),
        steps_(divide_up(matrix.length, kStepCodes)),
        one_group_(groups_of(matrix) == 1 || group_of(matrix) % kStepCodes == 0),
        has_zeros_(stores_offsets(matrix)) {}

  template <int kTokens = kPanel>
  RIMURU_INLINE void multiply_tile(const Tile& tile, int first, int tokens, Ahead& ahead, float* out) const {
    if constexpr (kTokens > 1) {
      if (tokens < kTokens) return multiply_tile<kTokens - 1>(tile, first, tokens, ahead, out);
    }
    const Step* x = reinterpret_cast<const Step*>(groups_ + steps_) + first * steps_;
    if constexpr (C::kHasOffsets) {
      if (has_zeros_ && one_group_) return multiply<kTokens, true, true>(tile, x, ahead, out);
      if (has_zeros_) return multiply<kTokens, false, true>(tile, x, ahead, out);
    }
    if (one_group_) return multiply<kTokens, true, false>(tile, x, ahead, out);
    multiply<kTokens, false, false>(tile, x, ahead, out);
  }

 private:
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  using Step = FixedPoint<V>;
  static_assert(sizeof(Ints) + sizeof(Step) <= kStepCodes * sizeof(float), "see max_staged_bytes");

  static bool stores_offsets(const Projection& matrix) {
    if constexpr (C::kHasOffsets) return C::stores_offsets(matrix);
    return false;
  }

  // In each lane, V::kLanes times the step's first group, plus how many groups later the lane's own comes.
  RIMURU_INLINE static Ints groups_at(int column, const Projection& matrix) {
    const int first = column / group_of(matrix), within = column % group_of(matrix);
    Ints starts;
#pragma GCC unroll 16
    for (int lane = 0; lane < V::kLanes; ++lane) starts[lane] = span_of_lane(lane) * kSpanCodes;
    Ints groups = Ints{} + first * V::kLanes;
    for (int later = 1; later < std::min(kStepCodes / kSpanCodes, groups_of(matrix) - first); ++later) {
      groups = starts + within >= later * group_of(matrix) ? groups + 1 : groups;
    }
    return groups;
  }

  // Each lane's scale or offset. What is loaded beyond the step's groups is within `max_factors`.
  template <bool kOneGroup>
  RIMURU_INLINE static Floats by_lane(const float* from_first_group, Ints groups) {
    if constexpr (kOneGroup) return *from_first_group - Floats{};
    return V::pick_floats(load<Floats>(from_first_group), groups);
  }

  template <int kTokens, bool kOneGroup, bool kHasZeros>
  RIMURU_TARGET __attribute__((noinline)) void multiply(const Tile& tile, const Step* x, Ahead& ahead,
                                                        float* out) const {
    constexpr int kTogether = V::kRowsTogether;
    const char* codes = tile.codes;
    const int64_t row_bytes = tile.row_bytes, row_groups = tile.row_groups;
    const Ints *groups = groups_, *const end = groups + steps_;
    Ahead in_registers = ahead;
    Floats sums[kTileRows][kTokens] = {};
    do {
      in_registers.step();
      const uint32_t first_group = load<uint32_t>(groups) / V::kLanes;
      const float *scales = tile.factors.scales + first_group, *offsets = tile.factors.offsets + first_group;
      advance(scales, 0);
      if constexpr (kHasZeros) advance(offsets, 0);
#pragma GCC unroll 8
      for (int row = 0; row < kTileRows; row += kTogether) {
        if constexpr (kTokens > 1) advance(x, 0);  // activations are read afresh, rather than spilled
        typename V::Words planes[kTogether][2];
#pragma GCC unroll 8
        for (int i = 0; i < kTogether; ++i) unpack<V, C>(codes + (row + i) * row_bytes, planes[i]);
#pragma GCC unroll 8
        for (int token = 0; token < kTokens; ++token) {
          const Step& step = x[token];
          Ints products[kTogether];
          V::dot(planes, step.high, step.low, products);
#pragma GCC unroll 8
          for (int i = row; i < row + kTogether; ++i) {
            const Floats unscaled = __builtin_convertvector(products[i - row], Floats) * step.factor;
            const Floats scale = by_lane<kOneGroup>(scales + i * row_groups, *groups);
            if constexpr (kHasZeros) {
              sums[i][token] += unscaled * scale;
              sums[i][token] += step.total * by_lane<kOneGroup>(offsets + i * row_groups, *groups);
            } else {
              sums[i][token] += (unscaled + step.total) * scale;
            }
          }
        }
      }
      advance(codes, kStepBytes);
      advance(x, kTokens);
      advance(groups, 1);
    } while (groups < end);
    ahead = in_registers;
#pragma GCC unroll 8
    for (int token = 0; token < kTokens; ++token) {
      V::reduce(sums[0][token], sums[1][token], sums[2][token], sums[3][token],
                out + token * kQuantisedBlockRows);
    }
  }

  const Ints* const groups_;
  const int64_t steps_;
  const bool one_group_;  // in each step
  const bool has_zeros_;
};

}  // namespace
}  // namespace rimuru
