// Where an expert's parts lie in its page. rimuru/formats.py decides that, and library.py mirrors these.
#pragma once

#include "dtypes.h"

namespace rimuru {

enum class Code : int32_t { kPlain, kInt4, kInt8, kFp8, kFp4 };

// Two runs of rows that kernels multiply side by side: gate and up, or the upper and lower half of down.
// Where hidden is odd, the halves of down share their middle row, and both give the same result for it.
struct Projection {
  static constexpr int64_t kAbsent = -1;

  int64_t weights_at, scales_at, zeros_at, order_at, bias_at;  // bytes from the page's start
  int64_t row_bytes;
  int32_t length;         // values in a row
  int32_t rows;           // in each half
  int32_t second;         // the row at which the second half starts
  int32_t group, groups;  // values that share a scale, and scales in a row

  int64_t bytes(int count) const { return 2 * count * row_bytes; }
};

struct PageLayout {
  Projection gate_up, down;
  int64_t bytes;
  Dtype dtype;
  Code code;
  float gate_limit, gate_slope;  // a limit of 0 stands for plain SiLU

  int64_t value_bytes() const { return dtype == Dtype::kFloat32 ? 4 : 2; }
  // Of one token's inputs to `matrix`.
  int64_t input_bytes(const Projection& matrix) const { return matrix.length * value_bytes(); }
};

}  // namespace rimuru
