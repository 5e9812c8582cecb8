// Where an expert's parts lie in its page. quant/formats.py decides that, and page.py mirrors these.
#pragma once

#include "dtypes.h"

namespace rimuru {

// One of the tensors that a codec names. Its rows are the matrix's.
struct Part {
  int64_t at;         // bytes from the page's start
  int64_t row_bytes;  // 0 where the codec has no such part, or the rows share it
};

// Two runs of rows that kernels multiply side by side: gate and up, or else a matrix's upper and lower half.
// Those share the middle one of an odd number of rows, and both give the same result for it.
struct Projection {
  static constexpr int64_t kAbsent = -1;
  static constexpr int kMaxParts = 4;

  char codec[16];         // its name; empty for plain weights
  Part parts[kMaxParts];  // the first is the bulk
  int64_t order_at, bias_at;
  int32_t settings[2];  // the codec's own
  int32_t length;       // values in a row
  int32_t rows;         // in each half
  int32_t second;       // the row at which the second half starts

  bool plain() const { return codec[0] == 0; }
  int64_t bytes(int count) const { return 2 * count * parts[0].row_bytes; }
};

// What lies between the two products. quant/formats.py has each kind's formula.
struct Activation {
  enum class Kind : int32_t { kSilu, kClampedSilu, kGelu, kGptOss, kRelu2 };

  Kind kind;
  float limit, slope, cubic;

  bool gated() const { return kind != Kind::kRelu2; }
};

struct PageLayout {
  Projection gate_up, down;
  int64_t bytes;
  Dtype dtype;
  Activation activation;

  int64_t value_bytes() const { return rimuru::value_bytes(dtype); }
  // Of one token's inputs to `matrix`.
  int64_t input_bytes(const Projection& matrix) const { return matrix.length * value_bytes(); }
};

}  // namespace rimuru
