// What becomes of a block's sums. Compiled once for each instruction set: the including file defines
// RIMURU_TARGET, and the unnamed namespace keeps the linker from mixing the copies.
#pragma once

#include "kernel.h"

namespace rimuru {
namespace {

// e^x to float precision, in a form that vectorises. Saturates at about 1e-38 and at infinity.
RIMURU_TARGET inline float exponential(float x) {
  x = x < -87.0f ? -87.0f : x;
  x = x > 89.0f ? 89.0f : x;
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n to an integer and leaves it in the low bits.
  const float shifted = x * 1.44269504f + 0x1.8p23f;
  const float n = shifted - 0x1.8p23f;
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const float high_terms = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
  const float series = 1 + r * (1 + r * (1.0f / 2 + r * (1.0f / 6 + r * high_terms)));
  return series * bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23);
}

template <class F, int kRows>
RIMURU_TARGET void add_bias(float* half, int tokens, int rows, const char* bias) {
  float wide[kRows] = {};
  for (int i = 0; i < rows; ++i) wide[i] = to_float<F>(reinterpret_cast<const typename F::Value*>(bias)[i]);
  for (int token = 0; token < tokens; ++token) {
    for (int i = 0; i < kRows; ++i) half[token * kRows + i] += wide[i];
  }
}

template <int kRows>
RIMURU_TARGET void activate(float* sums, int tokens, Activation activation) {
  if (!activation.gated()) {
    for (int i = 0; i < 2 * tokens * kRows; ++i) sums[i] = sums[i] < 0 ? 0 : sums[i] * sums[i];
    return;
  }
  float* __restrict gate = sums;
  const float* __restrict up = sums + tokens * kRows;
  const auto [kind, limit, slope, cubic] = activation;
  if (kind == Activation::Kind::kSilu) {
    for (int i = 0; i < tokens * kRows; ++i) gate[i] = gate[i] / (1 + exponential(-gate[i])) * up[i];
    return;
  }
  if (kind == Activation::Kind::kGelu) {
    for (int i = 0; i < tokens * kRows; ++i) {
      const float x = gate[i];
      gate[i] = x / (1 + exponential(-slope * x * (1 + cubic * x * x))) * up[i];
    }
    return;
  }
  const float shift = kind == Activation::Kind::kGptOss ? 1 : 0;
  for (int i = 0; i < tokens * kRows; ++i) {  // these comparisons let NaN through
    const float capped = gate[i] > limit ? limit : gate[i];
    const float clamped = up[i] > limit ? limit : up[i] < -limit ? -limit : up[i];
    gate[i] = capped / (1 + exponential(-slope * capped)) * (clamped + shift);
  }
}

template <class F, int kRows>
RIMURU_TARGET void store(const float* half, int tokens, int rows, char* const* outputs, int column) {
  using Value = typename F::Value;
  Value rounded[kMaxGroupTokens * kRows];
  for (int i = 0; i < tokens * kRows; ++i) rounded[i] = F::narrow(half[i]);
  for (int token = 0; token < tokens; ++token) {
    char* output = outputs[token] + column * sizeof(Value);
    if (rows == kRows) {  // a constant size makes the copy one instruction
      std::memcpy(output, rounded + token * kRows, kRows * sizeof(Value));
    } else {
      std::memcpy(output, rounded + token * kRows, rows * sizeof(Value));
    }
  }
}

template <class F, int kRows>
Kernel with_epilogue(int tokens_per_read, decltype(Kernel::stage) stage,
                     decltype(Kernel::multiply) multiply) {
  return {kRows, tokens_per_read, stage, multiply, add_bias<F, kRows>, activate<kRows>, store<F, kRows>};
}

}  // namespace
}  // namespace rimuru
