// The C interface that packing.py loads. Sizes and pointers are checked there.
#define RIMURU_TARGET
#include "codecs/registry.h"
#include "exports.h"

using namespace rimuru;

// 1 if the matrix is packed, and 0 if its codec cannot hold these weights.
RIMURU_API int32_t rimuru_pack(const uint16_t* values, const Projection* matrix, char* out) {
  return guarded([&] {
    return LosslessCodecs::find<int32_t>(*matrix, [&](auto codec) { return codec.pack(values, *matrix, out); });
  });
}
