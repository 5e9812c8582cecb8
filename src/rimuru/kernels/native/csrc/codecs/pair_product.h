// Multiplies rows whose weights are a 16-bit integer times their group's scale, plus any offset.
//
// Activations of 16 bits become 16-bit integers that share a power of two with their group, so each is off by
// at most 2^-15 of the group's largest, and one instruction multiplies and adds neighbouring pairs. Offsets
// meet the groups' totals, once for each row. NaN or infinity makes a group's factor NaN.
//
// A codec C gives:
//   kGroup, kHasOffsets
//   kStepLines         cache lines that cover half of a step's codes
//   rows_run_on        whether a row's `factors` go on into those of the next rows
//   C::Row             made from the page, the matrix and a row's number, with
//     values<V>        2 * V::kLanes of them, from a column within a step of `kStepColumns`
//     factors<V>       of V::kLanes groups. Those beyond the row's end may be anything. A second argument, kUsual,
//                      promises whole superblocks, and at least kMaxLanes further rows that may be read
// Beside what vectors.h lists, `V` gives `reduce` as in dot_kernel.h, and:
//   Pairs              2 * kLanes signed 16-bit lanes
//   kMultipliesPairs   if so, multiply_pairs: each 32-bit lane's sum of two products
#pragma once

#include <algorithm>

#include "../epilogue.h"
#include "../prefetch.h"
#include "../vectors.h"

namespace rimuru {
namespace {

constexpr int kStepColumns = 256, kQuadColumns = 64;

inline int superblock_of(const Projection& matrix) { return matrix.settings[0]; }
inline int padded_length(const Projection& matrix) { return matrix.settings[1]; }

template <class V>
struct GroupFactors {
  typename V::Floats scales, offsets;
};

template <class Vector>
RIMURU_INLINE Vector lane_numbers() {
  Vector numbers{};
#pragma GCC unroll 32
  for (unsigned lane = 0; lane < sizeof numbers / sizeof numbers[0]; ++lane) numbers[lane] = lane;
  return numbers;
}

template <class Vector>
RIMURU_INLINE void store(void* memory, Vector vector) {
  std::memcpy(memory, &vector, sizeof vector);
}

// The scales of one half of a block, and after them any offsets. Each is [rows, groups] and then a vector of
// zeros, so that what is read beyond a row's end is finite.
template <class V, class C>
struct WidenedRows {
  RIMURU_INLINE WidenedRows(const Projection& matrix, float* scratch)
      : scales(scratch),
        groups(padded_length(matrix) / C::kGroup),
        to_offsets(round_up(kQuantisedBlockRows * groups, kMaxLanes) + kMaxLanes) {}

  template <bool kOffsets>
  RIMURU_TARGET __attribute__((noinline)) void fill(const Block& block, int half) const {
    const Projection& matrix = *block.matrix;
    const bool far_from_end = block.first_row(half) + block.rows + kMaxLanes <= matrix.second + matrix.rows;
    if (far_from_end && superblock_of(matrix) == kStepColumns) return fill<kOffsets, true>(block, half);
    fill<kOffsets, false>(block, half);
  }

  float* end() const { return scales + 2 * to_offsets; }

  float* const scales;
  const int64_t groups, to_offsets;

 private:
  template <bool kOffsets, bool kUsual>
  RIMURU_INLINE void fill(const Block& block, int half) const {
    const Projection matrix = *block.matrix;  // copies, which the stores below cannot change
    const int together = C::rows_run_on(matrix) ? block.rows : 1, count = together * groups, gap = to_offsets;
    float* out = scales;
    for (int i = 0; i < block.rows; i += together, out += count) {
      const typename C::Row row(block.page, matrix, block.first_row(half) + i);
      for (int group = 0; group < count; group += V::kLanes) {
        const auto [scale, offset] = row.template factors<V, kUsual>(group);
        store(out + group, scale);
        if (kOffsets) store(out + gap + group, offset);
      }
    }
    store(out, typename V::Floats{});
    store(out + gap, typename V::Floats{});
  }
};

// A token is staged as its values, each group's factor, and each group's total. As float32, a vector's
// even columns come before its odd ones.
template <class V, class C, bool kFixed>
class PairProduct {
 public:
  template <class F>
  RIMURU_TARGET static void stage(const char* const* inputs, int tokens, const Projection& matrix,
                                  char* staged) {
    using Value = typename F::Value;
    const Sizes sizes(matrix);
    for (int token = 0; token < tokens; ++token, staged += sizes.token_bytes) {
      float *factors = reinterpret_cast<float*>(staged + sizes.factors_at), *totals = factors + sizes.groups;
      std::fill_n(factors, 2 * sizes.groups, 0.0f);
      for (int column = 0; column < padded_length(matrix); column += kSpan) {
        const Value* span = reinterpret_cast<const Value*>(inputs[token]) + column;
        Value padded[kSpan];
        if (matrix.length - column < kSpan) {
          std::fill(std::copy_n(span, std::max(matrix.length - column, 0), padded), padded + kSpan, Value{});
          span = padded;
        }
        float values[kSpan];
        for (int i = 0; i < kSpan; i += V::kLanes) {
          store(values + i, load_floats<V, F>(reinterpret_cast<const char*>(span + i)));
        }
        const int group = column / C::kGroup;
        stage_span(values, reinterpret_cast<Input*>(staged) + column, factors + group, totals + group);
      }
    }
  }

  RIMURU_TARGET static void multiply(const Block& block, const Block& next, const char* staged, int tokens,
                                     float* sums, float* scratch) {
    const Sizes sizes(*block.matrix);
    const int64_t steps = 2 * block.rows * divide_up(block.length, kStepColumns);
    Ahead ahead(next.rows ? next : block, steps * divide_up(tokens, kPanel));
    const Widened widened(*block.matrix, scratch);
    for (int half = 0; half < 2; ++half) {
      prefetch_small_parts(next, half);  // which keeps memory busy while the scales are widened
      widened.template fill<C::kHasOffsets>(block, half);
      for (int first = 0; first < tokens; first += kPanel) {
        multiply_rows(block, half, staged + first * sizes.token_bytes, tokens - first, ahead, widened,
                      sums + (half * tokens + first) * kQuantisedBlockRows);
      }
    }
  }

 private:
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  using Pairs = typename V::Pairs;
  using Input = std::conditional_t<kFixed, int16_t, float>;
  using Widened = WidenedRows<V, C>;
  using Ahead = SteadyPrefetcher<1, C::kStepLines>;
  static constexpr int kPanel = kFixed ? 4 : 2, kSpan = 32, kColumns = 2 * V::kLanes;
  static constexpr int kScaledColumns = std::max(C::kGroup, kColumns);  // summed before they are scaled

  struct Sizes {
    explicit Sizes(const Projection& matrix)
        : groups(round_up(padded_length(matrix) / C::kGroup, kMaxLanes)),
          factors_at(padded_length(matrix) * sizeof(Input)),
          token_bytes(factors_at + 2 * groups * sizeof(float)) {}
    const int64_t groups, factors_at, token_bytes;
  };

  RIMURU_INLINE static void stage_span(const float* values, Input* out, float* factors, float* totals) {
    for (int group = 0; group < kSpan / C::kGroup; ++group) {
      const int first = group * C::kGroup;
      if constexpr (kFixed) {
        fix_group(values + first, out + first, factors[group], totals[group]);
      } else {
        factors[group] = 1;
        for (int i = first; i < first + C::kGroup; ++i) {
          out[i / kColumns * kColumns + i % 2 * V::kLanes + i % kColumns / 2] = values[i];
          totals[group] += values[i];
        }
      }
    }
  }

  RIMURU_INLINE static void fix_group(const float* values, int16_t* out, float& factor, float& total) {
    constexpr uint32_t kLeastExponent = 32, kPoint = 14;
    uint32_t largest = 0;  // as bits, in which order NaN lies beyond infinity
#pragma GCC unroll 1
    for (int i = 0; i < C::kGroup; ++i) largest = std::max(largest, load<uint32_t>(values + i) & 0x7fffffff);
    const uint32_t exponent = std::max(largest >> 23, kLeastExponent);
    const float inverse = bit_cast<float>((2 * 127 + kPoint - exponent) << 23);
    uint32_t sum = 0;
#pragma GCC unroll 1
    for (int i = 0; i < C::kGroup; ++i) {
      // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
      const uint32_t fixed = bit_cast<uint32_t>(values[i] * inverse + 0x1.8p23f) - 0x4b400000;
      out[i] = static_cast<int16_t>(fixed);
      sum += fixed;
    }
    // Zeros get no tiny factor, whose products with scales would be subnormal and slow.
    factor = bit_cast<float>(largest >= 0x7f800000 ? 0x7fc00000 : largest ? (exponent - kPoint) << 23 : 0);
    total = static_cast<int32_t>(sum) * factor;
  }

  RIMURU_INLINE static auto products(Pairs values, const Input* x) {
    if constexpr (kFixed) {
      return V::multiply_pairs(values, load<Pairs>(x));
    } else {
      const Ints even = (Ints)(values * (Pairs)(Ints{} + 1)), odd = (Ints)values >> 16;
      return __builtin_convertvector((even ^ 0x8000) - 0x8000, Floats) * load<Floats>(x) +
             __builtin_convertvector(odd, Floats) * load<Floats>(x + V::kLanes);
    }
  }

  RIMURU_INLINE static Floats by_lane(const float* scales) {
    const Floats first = scales[0] - Floats{};
    if constexpr (kColumns > C::kGroup) return lane_numbers<Ints>() < V::kLanes / 2 ? first : scales[1] - Floats{};
    return first;
  }

  // Writes [tokens, kQuantisedBlockRows].
  template <int kTokens = kPanel>
  RIMURU_TARGET __attribute__((noinline)) static void multiply_rows(const Block& block, int half,
                                                                    const char* staged, int tokens,
                                                                    Ahead& ahead, const Widened& widened,
                                                                    float* out) {
    if constexpr (kTokens > 1) {
      if (tokens < kTokens) return multiply_rows<kTokens - 1>(block, half, staged, tokens, ahead, widened, out);
    }
    const Projection matrix = *block.matrix;  // a copy, which the stores below cannot change
    const Sizes sizes(matrix);
    const int length = padded_length(matrix), groups = length / C::kGroup, to_offsets = widened.to_offsets;
    const float* own_scales = widened.scales;
    float* const scales = widened.end();  // each token's factors times a row's scales
    Ahead in_registers = ahead;
    for (int i = 0; i < block.rows; ++i, own_scales += groups) {
      const typename C::Row row(block.page, matrix, block.first_row(half) + i);
      Floats sums[kTokens][2] = {};  // two, so that neither waits for its last addition
      for (int group = 0; group < groups; group += V::kLanes) {
        const Floats scale = load<Floats>(own_scales + group);
        const Floats offset = C::kHasOffsets ? load<Floats>(own_scales + to_offsets + group) : Floats{};
#pragma GCC unroll 4
        for (int token = 0; token < kTokens; ++token) {
          const char* own = staged + token * sizes.token_bytes + sizes.factors_at + group * sizeof(float);
          store(scales + token * sizes.groups + group, scale * load<Floats>(own));
          if (C::kHasOffsets) sums[token][0] += offset * load<Floats>(own + sizes.groups * sizeof(float));
        }
      }
      for (int64_t step = 0; step * kStepColumns < length; ++step) {
        in_registers.step();
        const char* x = staged + step * kStepColumns * sizeof(Input);
        const float* step_scales = scales + step * (kStepColumns / C::kGroup);
#pragma GCC unroll 4
        for (int quad = 0; quad < kStepColumns; quad += kQuadColumns) {
          if (quad > 0 && step * kStepColumns + quad == length) break;
          add_quad(row, step, quad, x, step_scales, sizes, sums);
        }
      }
      Floats whole[4] = {};
#pragma GCC unroll 4
      for (int token = 0; token < kTokens; ++token) whole[token] = sums[token][0] + sums[token][1];
      float totals[4];
      V::reduce(whole[0], whole[1], whole[2], whole[3], totals);
      for (int token = 0; token < kTokens; ++token) out[token * kQuantisedBlockRows + i] = totals[token];
    }
    ahead = in_registers;
  }

  template <int kTokens>
  RIMURU_INLINE static void add_quad(const typename C::Row& row, int64_t step, int quad, const char* x,
                                     const float* scales, const Sizes& sizes, Floats (&sums)[kTokens][2]) {
    constexpr int kVectors = kScaledColumns / kColumns;
#pragma GCC unroll 4
    for (int part = 0; part < kQuadColumns / kScaledColumns; ++part) {
      const int column = quad + part * kScaledColumns;
      Pairs values[kVectors];
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) values[i] = row.template values<V>(step, column + i * kColumns);
#pragma GCC unroll 4
      for (int token = 0; token < kTokens; ++token) {
        const Input* inputs = reinterpret_cast<const Input*>(x + token * sizes.token_bytes) + column;
        auto sum = products(values[0], inputs);
#pragma GCC unroll 4
        for (int i = 1; i < kVectors; ++i) sum += products(values[i], inputs + i * kColumns);
        const Floats scale = by_lane(scales + token * sizes.groups + column / C::kGroup);
        sums[token][part % 2] += __builtin_convertvector(sum, Floats) * scale;
      }
    }
  }
};

}  // namespace
}  // namespace rimuru
