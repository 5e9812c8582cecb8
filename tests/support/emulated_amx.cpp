// The AMX kernel on software tiles. Whatever would fault on the hardware aborts here.
// Stands in for every source but api.cpp, and needs only the basic AVX-512 sets.
#include <immintrin.h>

#include <cstdio>
#include <cstdlib>

#include "instruction_sets.h"

namespace emulated {

constexpr int kTiles = 8, kMaxRows = 16, kMaxRowBytes = 64;

struct Tile {
  int rows, row_bytes;
  unsigned char data[kMaxRows][kMaxRowBytes];

  template <class T>
  T get(int row, int index) const {
    T value;
    std::memcpy(&value, data[row] + index * sizeof(T), sizeof(T));
    return value;
  }
};

thread_local Tile tiles[kTiles];

void require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "AMX fault: %s\n", rule);
  std::abort();
}

Tile& configured(int index) {
  require(index >= 0 && index < kTiles && tiles[index].rows > 0, "the tile must be configured");
  require(tiles[index].row_bytes % 4 == 0, "a tile in use has whole 32-bit columns");
  return tiles[index];
}

void release() { std::memset(tiles, 0, sizeof tiles); }

void configure(const void* memory) {
  const auto* bytes = static_cast<const unsigned char*>(memory);
  require(bytes[0] == 1, "the palette must be 1");
  for (int i = 1; i < 16; ++i) require(bytes[i] == 0, "the start row and the reserved bytes must be 0");
  release();
  for (int i = 0; i < 16; ++i) {
    const int row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, rows = bytes[48 + i];
    require(rows <= kMaxRows && row_bytes <= kMaxRowBytes, "a tile is at most 16 rows of 64 bytes");
    require((rows == 0) == (row_bytes == 0), "a tile has both sizes or neither");
    require(i < kTiles || rows == 0, "there are eight tiles");
    if (i < kTiles) tiles[i].rows = rows, tiles[i].row_bytes = row_bytes;
  }
}

void zero(int index) { std::memset(configured(index).data, 0, sizeof(Tile::data)); }

void load(int index, const void* memory, int64_t stride) {
  Tile& tile = configured(index);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(tile.data[row], static_cast<const char*>(memory) + row * stride, tile.row_bytes);
  }
}

void store(int index, void* memory, int64_t stride) {
  const Tile& tile = configured(index);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(static_cast<char*>(memory) + row * stride, tile.data[row], tile.row_bytes);
  }
}

float widen(uint32_t bits) { return rimuru::BFloat16::widen<float>(bits); }

void multiply_add(int sums, int left, int right) {
  require(sums != left && sums != right && left != right, "the three tiles must differ");
  Tile &c = configured(sums), &a = configured(left), &b = configured(right);
  require(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows,
          "the shapes must agree");
  for (int m = 0; m < c.rows; ++m) {
    for (int n = 0; n < c.row_bytes / 4; ++n) {
      float sum = c.get<float>(m, n);
      for (int k = 0; k < 2 * b.rows; ++k) {
        sum += widen(a.get<uint16_t>(m, k)) * widen(b.get<uint16_t>(k / 2, 2 * n + k % 2));
      }
      std::memcpy(c.data[m] + 4 * n, &sum, 4);
    }
  }
}

__attribute__((target("avx512f"))) __m512i narrow(__m512 high, __m512 low) {
  uint16_t values[32];
  for (int i = 0; i < 32; ++i) values[i] = rimuru::BFloat16::narrow(i < 16 ? low[i] : high[i - 16]);
  return _mm512_loadu_si512(values);
}

}  // namespace emulated

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#define _tile_loadconfig emulated::configure
#define _tile_release emulated::release
#define _tile_zero emulated::zero
#define _tile_loadd emulated::load
#define _tile_stream_loadd emulated::load
#define _tile_stored emulated::store
#define _tile_dpbf16ps emulated::multiply_add
#define _mm512_cvtne2ps_pbh emulated::narrow

#include "amx.cpp"

namespace rimuru {

InstructionSet best_instruction_set() { return InstructionSet::kAmx; }

// The tiles take any number of tokens here. The vector kernels are tested for real.
Kernel portable_kernel(Dtype, const Projection& matrix) { return amx_kernel(matrix); }
Kernel avx2_kernel(Dtype, const Projection& matrix) { return amx_kernel(matrix); }
Kernel avx512_kernel(Dtype, const Projection& matrix) { return amx_kernel(matrix); }
std::optional<Kernel> avx512_bf16_kernel(const Projection& matrix) { return amx_kernel(matrix); }

}  // namespace rimuru
