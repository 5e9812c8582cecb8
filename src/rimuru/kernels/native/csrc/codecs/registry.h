// The registry of the codecs' CPU reads. Compiled for each instruction set. A codec is a type that gives:
//   kName              as in quant/codecs
//   in_floats<V, F>    its `Kernel` for any vectors V, beside activations of type F
//   in_integers<V, F>  a faster one for vectors that multiply bytes, if it has one
//   TileWeights        where RIMURU_TILES is defined: its weights as bfloat16, as amx_weights.h describes
//   kFewestTileTokens  from which that is faster. Decoding for the tiles takes as long for one as for 16
// A lossless codec gives `pack` and, in place of the two vector kernels, in_lanes<Lanes>: its `Kernel` for the
// `Lanes` of dot_kernel.h in bfloat16.
#pragma once

#include <stdexcept>
#include <string_view>

#include "blocks.h"
#include "grids.h"
#include "integer.h"
#include "lossless_products.h"
#include "minifloat.h"

namespace rimuru {
namespace {

template <class... Codecs>
struct Registry {
  static bool has(const Projection& matrix) { return ((matrix.codec == std::string_view(Codecs::kName)) || ...); }

  // Calls `use` with a value of the matrix's codec.
  template <class Result, class Use>
  static Result find(const Projection& matrix, Use use) {
    Result result;
    if (!((matrix.codec == std::string_view(Codecs::kName) && (result = use(Codecs{}), true)) || ...)) {
      throw std::invalid_argument(matrix.codec);
    }
    return result;
  }
};

using Codecs = Registry<Integer<4>, Integer<8>, Fp8, Fp4, Blocks<Q4_0>, Blocks<Q4_1>, Blocks<Q5_0>,
                        Blocks<Q5_1>, Blocks<Q8_0>, Blocks<Q2_K>, Blocks<Q3_K>, Blocks<Q4_K>, Blocks<Q5_K>,
                        Blocks<Q6_K>, Blocks<Iq4Nl>, Blocks<Iq4Xs>, Blocks<Nvfp4>, Grid<Iq2Xxs>, Grid<Iq2Xs>,
                        Grid<Iq2S>, Grid<Iq3Xxs>, Grid<Iq3S>>;

using LosslessCodecs = Registry<Bf12>;

template <class Lanes>
Kernel lossless_kernel(const Projection& matrix) {
  return LosslessCodecs::find<Kernel>(matrix, [](auto codec) { return codec.template in_lanes<Lanes>(); });
}

template <class V>
Kernel float_kernel(Dtype dtype, const Projection& matrix) {
  return Codecs::find<Kernel>(matrix, [&](auto codec) {
    return with_dtype(dtype, [](auto type) { return decltype(codec)::template in_floats<V, decltype(type)>(); });
  });
}

template <class V>
std::optional<Kernel> integer_kernel(Dtype dtype, const Projection& matrix) {
  return Codecs::find<std::optional<Kernel>>(matrix, [&](auto codec) {
    return with_dtype(dtype,
                      [](auto type) { return decltype(codec)::template in_integers<V, decltype(type)>(); });
  });
}

}  // namespace
}  // namespace rimuru
