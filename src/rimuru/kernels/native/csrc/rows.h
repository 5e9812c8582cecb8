// A tensor of any float type, read and written in runs of float32. Mirrored in tensors.py.
#pragma once

#include "dtypes.h"

namespace rimuru {

struct Rows {
  void* data;      // null where the operand is absent
  int64_t stride;  // values from one row to the next
  Dtype dtype;

  explicit operator bool() const { return data != nullptr; }

  void read(int64_t row, int64_t first, int count, float* out) const {
    with_dtype(dtype, [&](auto type) {
      using F = decltype(type);
      const auto* values = static_cast<const typename F::Value*>(data) + row * stride + first;
      for (int i = 0; i < count; ++i) out[i] = to_float<F>(values[i]);
    });
  }

  void write(int64_t row, int64_t first, int count, const float* in) const {
    with_dtype(dtype, [&](auto type) {
      using F = decltype(type);
      auto* values = static_cast<typename F::Value*>(data) + row * stride + first;
      for (int i = 0; i < count; ++i) values[i] = F::narrow(in[i]);
    });
  }
};

}  // namespace rimuru
