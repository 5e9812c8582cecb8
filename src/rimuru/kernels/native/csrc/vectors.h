// Loads for any instruction set. Compiled for each, as epilogue.h is.
//
// `V` describes an instruction set:
//   kLanes, and the vectors Floats, Ints and Shorts of as many lanes
//   load_bytes, load_words  unsigned, each into one lane of Ints
//   from_halves             Shorts that hold float16
//   pick_floats             picks from kLanes floats by the lowest bits of each lane
//   kLooksUp, look_up       picks from 16 floats by the lowest four bits of each lane
#pragma once

#include <type_traits>

#include "dtypes.h"

#define RIMURU_INLINE RIMURU_TARGET __attribute__((always_inline)) inline

namespace rimuru {
namespace {

template <class Vector>
RIMURU_INLINE Vector load(const void* memory) {
  Vector vector;
  std::memcpy(&vector, memory, sizeof vector);
  return vector;
}

// V::kLanes values of type F.
template <class V, class F>
RIMURU_INLINE typename V::Floats load_floats(const char* values) {
  using Floats = typename V::Floats;
  if constexpr (std::is_same_v<F, BFloat16>) return (Floats)(V::load_words(values) << 16);
  if constexpr (std::is_same_v<F, Float16>) return V::from_halves(load<typename V::Shorts>(values));
  return load<Floats>(values);
}

}  // namespace
}  // namespace rimuru
