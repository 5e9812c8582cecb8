// What the codecs of blocks.h and grids.h share: their kernels, and the reading of their narrow parts.
#pragma once

#include "pair_product.h"
#ifdef RIMURU_TILES
#include "pair_tiles.h"
#endif

namespace rimuru {
namespace {

template <class C>
struct InPairs {
  static constexpr int kFewestTileTokens = 5;

  template <class V, class F>
  static Kernel in_floats() {
    using Product = PairProduct<V, C, V::kMultipliesPairs && !std::is_same_v<F, Float32>>;
    return with_epilogue<F, kQuantisedBlockRows>(2, Product::template stage<F>, Product::multiply);
  }

  template <class V, class F>
  static std::optional<Kernel> in_integers() {
    return std::nullopt;
  }

#ifdef RIMURU_TILES
  using TileWeights = DecodedPairs<C>;
#endif
};

// One row of a part whose entries have `kBytes` each.
template <int kBytes>
class Entries {
 public:
  RIMURU_INLINE Entries(const char* page, const Projection& matrix, int part, int64_t row)
      : first_(page + matrix.parts[part].at + row * matrix.parts[part].row_bytes),
        readable_((matrix.rows + matrix.second - row) * matrix.parts[part].row_bytes) {}

  const char* at(int64_t entry) const { return first_ + entry * kBytes; }

  // Nothing is read beyond the part's end, which may be the page's: there the bytes are copied to `last`.
  template <bool kUsual, int kSize>
  RIMURU_INLINE const char* readable(int64_t entry, char (&last)[kSize]) const {
    if (kUsual || entry * kBytes + kSize <= readable_) return at(entry);
    copy_last(at(entry), readable_ - entry * kBytes, last, kSize);
    return last;
  }

  // V::kLanes entries, unsigned.
  template <class V, bool kUsual>
  RIMURU_INLINE typename V::Ints lanes(int64_t entry) const {
    char last[V::kLanes * kBytes];
    const char* bytes = readable<kUsual>(entry, last);
    if constexpr (kBytes == 1) return V::load_bytes(bytes);
    if constexpr (kBytes == 2) return V::load_words(bytes);
    if constexpr (kBytes == 4) return load<typename V::Ints>(bytes);
  }

 private:
  // A loop, since a call would cost the kernel its registers.
  RIMURU_INLINE static void copy_last(const volatile char* bytes, int64_t count, char* out, int size) {
#pragma GCC unroll 1
    for (int i = 0; i < size; ++i) out[i] = i < count ? bytes[i] : 0;
  }

  const char* const first_;
  const int64_t readable_;
};

template <class V>
RIMURU_INLINE typename V::Floats from_low_halves(typename V::Ints lanes) {
  return V::from_halves(__builtin_convertvector(lanes, typename V::Shorts));
}

// The float16 factors of one row's superblocks, `kCount` for each.
template <int kGroup, int kCount>
class Supers {
 public:
  RIMURU_INLINE Supers(const char* page, const Projection& matrix, int part, int64_t row)
      : entries_(page, matrix, part, row), shift_(__builtin_ctz(superblock_of(matrix) / kGroup)) {}

  // Factor `which` of V::kLanes groups.
  template <class V, bool kUsual>
  RIMURU_INLINE typename V::Floats of_groups(int first, int which) const {
    const int shift = kUsual ? __builtin_ctz(kStepColumns / kGroup) : shift_;
    if (1 << shift < kCount) return from_low_halves<V>(entries_.template lanes<V, kUsual>(first) >> 16 * which);
    char last[sizeof(typename V::Shorts)];
    const char* halves = entries_.template readable<kUsual>(first >> shift, last);
    const typename V::Floats factors = V::from_halves(load<typename V::Shorts>(halves));
    if (1 << shift >= V::kLanes) return factors[which] - typename V::Floats{};
    return V::pick_floats(factors, (lane_numbers<typename V::Ints>() >> shift) * kCount + which);
  }

 private:
  const Entries<2 * kCount> entries_;
  const int shift_;  // from a group's number to its superblock's
};

}  // namespace
}  // namespace rimuru
