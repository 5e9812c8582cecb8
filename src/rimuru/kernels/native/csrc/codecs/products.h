// The kernels that a codec gets by laying its codes out in planes.
#pragma once

#include "float_product.h"
#include "integer_product.h"
#ifdef RIMURU_TILES
#include "tile_weights.h"
#endif

namespace rimuru {
namespace {

template <class C>
struct Planes {
  template <class V, class F>
  static Kernel in_floats() {
    return quantised_kernel<V, C, F, FloatProduct<V, C>>();
  }

  // Empty for float32, which fixed point would coarsen, and for codes that `V` cannot multiply as bytes.
  template <class V, class F>
  static std::optional<Kernel> in_integers() {
    if constexpr (!std::is_same_v<F, Float32> && C::kFitsByte && C::kBits <= V::kMaxCodeBits) {
      return quantised_kernel<V, C, F, IntegerProduct<V, C>>();
    }
    return std::nullopt;
  }

#ifdef RIMURU_TILES
  using TileWeights = DecodedWeights<C>;
#endif
};

}  // namespace
}  // namespace rimuru
