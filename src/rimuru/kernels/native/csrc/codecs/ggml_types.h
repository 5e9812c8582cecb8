// Takes a block of each of ggml's types apart, as kernels/reference/codecs/ggml.py does.
#pragma once

#include <cstdint>
#include <cstring>

namespace rimuru::ggml {

using Byte = uint8_t;
using Source = const Byte* __restrict;
using Target = Byte* __restrict;

// Each kRun bytes hold as many consecutive codes in their lowest bits, and the next above those.
// The codes' bits from kTo on are set, and where kTo is 0 the others are cleared.
template <int kBytes, int kRun, int kBits, int kTo = 0>
inline void spread(Source bytes, Target codes) {
  for (int run = 0; run < kBytes; run += kRun)
    for (int at = 0; at < 8; at += kBits, codes += kRun)
#pragma GCC unroll 1  // which keeps it a loop that the compiler vectorises
      for (int i = 0; i < kRun; ++i) {
        const Byte field = (bytes[run + i] >> at & ((1 << kBits) - 1)) << kTo;
        codes[i] = kTo ? codes[i] | field : field;
      }
}

// What a type says of its block. `take_apart` gives its two kinds of bytes in the order of the columns.
template <int kValues_, int kBytes_, int kSupersAt_, int kSuperBytes_>
struct Block {
  static constexpr int kValues = kValues_, kBytes = kBytes_, kSupersAt = kSupersAt_, kSuperBytes = kSuperBytes_;
};

// Gives a code to a byte, and kScaleBytes for each 32 columns.
template <int kLowBits_, int kHighBits_, int kScaleBytes_>
struct Coded {
  static constexpr bool kHasGrid = false;
  static constexpr int kLowBits = kLowBits_, kHighBits = kHighBits_, kScaleBytes = kScaleBytes_;
};

// Gives, for each 32 columns, kIndexBytes, four bytes of signs and kExtraBytes.
template <int kIndexBytes_, int kExtraBytes_>
struct Gridded {
  static constexpr bool kHasGrid = true;
  static constexpr int kIndexBytes = kIndexBytes_, kExtraBytes = kExtraBytes_;
};

template <int kHalves, int kFifthBit>
struct Small : Block<32, 2 * kHalves + 4 * kFifthBit + 16, 0, 0>, Coded<4, kFifthBit, 2 * kHalves> {
  static void take_apart(Source block, Target codes, Target scales) {
    std::memcpy(scales, block, 2 * kHalves);
    spread<16, 16, 4>(block + 2 * kHalves + 4 * kFifthBit, codes);
    for (int i = 0; i < 4 * kFifthBit; ++i) {
      // Bit j of the byte goes to byte j, where adding 127 carries it to the top.
      const uint64_t apart = block[2 * kHalves + i] * 0x0101010101010101u & 0x8040201008040201u;
      uint64_t eight;
      std::memcpy(&eight, codes + 8 * i, 8);
      eight |= (apart + 0x7F7F7F7F7F7F7F7Fu) >> 3 & 0x1010101010101010u;
      std::memcpy(codes + 8 * i, &eight, 8);
    }
  }
};

struct Q8_0 : Block<32, 34, 0, 0>, Coded<4, 4, 2> {
  static void take_apart(Source block, Target codes, Target scales) {
    std::memcpy(scales, block, 2);
    for (int i = 0; i < 32; ++i) codes[i] = block[2 + i] ^ 0x80;
  }
};

struct Q2_K : Block<256, 84, 80, 4>, Coded<2, 0, 2> {
  static void take_apart(Source block, Target codes, Target scales) {
    std::memcpy(scales, block, 16);
    spread<64, 32, 2>(block + 16, codes);
  }
};

struct Q3_K : Block<256, 110, 108, 2>, Coded<2, 1, 2> {
  static void take_apart(Source block, Target codes, Target scales) {
    spread<64, 32, 2>(block + 32, codes);
    spread<32, 32, 1, 2>(block, codes);
    spread<8, 8, 4>(block + 96, scales);
    spread<4, 4, 2, 4>(block + 104, scales);
    for (int i = 0; i < 16; ++i) scales[i] -= 32;
  }
};

// Q4_K and Q5_K. The first four groups have six bits of a byte for a scale, and of another for a minimum.
template <int kFifthBit>
struct WithMinimums : Block<256, 144 + 32 * kFifthBit, 0, 4>, Coded<4, kFifthBit, 2> {
  static void take_apart(Source block, Target codes, Target scales) {
    spread<128, 32, 4>(block + 16 + 32 * kFifthBit, codes);
    if (kFifthBit) spread<32, 32, 1, 4>(block + 16, codes);
    for (int i = 0; i < 4; ++i) {
      const Byte scale = block[4 + i], minimum = block[8 + i], rest = block[12 + i];
      scales[2 * i] = scale & 63;
      scales[2 * i + 1] = minimum & 63;
      scales[2 * i + 8] = (rest & 15) | (scale >> 2 & 48);
      scales[2 * i + 9] = rest >> 4 | (minimum >> 2 & 48);
    }
  }
};

struct Q6_K : Block<256, 210, 208, 2>, Coded<4, 2, 2> {
  static void take_apart(Source block, Target codes, Target scales) {
    spread<128, 64, 4>(block, codes);
    spread<64, 32, 2, 4>(block + 128, codes);
    std::memcpy(scales, block + 192, 16);
  }
};

struct IQ4_XS : Block<256, 136, 0, 2>, Coded<4, 0, 1> {
  static void take_apart(Source block, Target codes, Target scales) {
    spread<128, 16, 4>(block + 8, codes);
    spread<4, 1, 4>(block + 4, scales);
    spread<2, 1, 2, 4>(block + 2, scales);
    for (int i = 0; i < 8; ++i) scales[i] -= 32;
  }
};

struct MXFP4 : Block<32, 17, 0, 0>, Coded<4, 0, 1> {
  static void take_apart(Source block, Target codes, Target scales) {
    scales[0] = block[0];
    spread<16, 16, 4>(block + 1, codes);
    for (int i = 0; i < 32; ++i) codes[i] = codes[i] == 8 ? 0 : codes[i];  // ggml has no minus zero
  }
};

struct NVFP4 : Block<64, 36, 0, 0>, Coded<4, 0, 2> {
  static void take_apart(Source block, Target codes, Target scales) {
    for (int i = 0; i < 4; ++i) scales[i] = block[i] == 0x7F ? 0 : block[i] & 0x7F;  // ggml reads NaN as zero
    for (int run = 0; run < 4; ++run) {  // as `spread` would, whose runs of eight stay scalar
      uint64_t eight;
      std::memcpy(&eight, block + 4 + 8 * run, 8);
      const uint64_t nibbles[] = {eight & 0x0F0F0F0F0F0F0F0Fu, eight >> 4 & 0x0F0F0F0F0F0F0F0Fu};
      std::memcpy(codes + 16 * run, nibbles, 16);
    }
  }
};

struct IQ2_XXS : Block<256, 66, 0, 2>, Gridded<4, 0> {
  static void take_apart(Source block, Target indices, Target signs, Target) {
    for (int span = 0; span < 8; ++span) {
      std::memcpy(indices + 4 * span, block + 2 + 8 * span, 4);
      std::memcpy(signs + 4 * span, block + 6 + 8 * span, 4);
    }
  }
};

struct IQ2_XS : Block<256, 74, 0, 2>, Gridded<4, 1> {
  static void take_apart(Source block, Target indices, Target signs, Target extras) {
    for (int span = 0; span < 8; ++span) {
      uint32_t word = 0;
      for (int i = 0; i < 4; ++i) {  // nine bits of index, then seven signs
        const uint32_t top = block[3 + 8 * span + 2 * i];
        indices[4 * span + i] = block[2 + 8 * span + 2 * i];
        word |= top >> 1 << 7 * i | (top & 1) << (28 + i);
      }
      std::memcpy(signs + 4 * span, &word, 4);
    }
    std::memcpy(extras, block + 66, 8);
  }
};

struct IQ2_S : Block<256, 82, 0, 2>, Gridded<4, 2> {
  static void take_apart(Source block, Target indices, Target signs, Target extras) {
    std::memcpy(indices, block + 2, 32);
    std::memcpy(signs, block + 34, 32);
    for (int span = 0; span < 8; ++span) {
      extras[2 * span] = block[74 + span];
      extras[2 * span + 1] = block[66 + span];
    }
  }
};

struct IQ3_XXS : Block<256, 98, 0, 2>, Gridded<8, 0> {
  static void take_apart(Source block, Target indices, Target signs, Target) {
    std::memcpy(indices, block + 2, 64);
    std::memcpy(signs, block + 66, 32);
  }
};

struct IQ3_S : Block<256, 110, 0, 2>, Gridded<8, 2> {
  static void take_apart(Source block, Target indices, Target signs, Target extras) {
    std::memcpy(indices, block + 2, 64);
    std::memcpy(signs, block + 74, 32);
    for (int span = 0; span < 8; ++span) {
      extras[2 * span] = block[106 + span / 2] >> span % 2 * 4 & 15;
      extras[2 * span + 1] = block[66 + span];
    }
  }
};

// Calls `use` with the type that has this number in GGUF. False if there is none.
template <class Use>
bool find_type(int number, Use use) {
  switch (number) {
    case 2: case 20: return use(Small<1, 0>{});  // Q4_0 and IQ4_NL
    case 3: return use(Small<2, 0>{});           // Q4_1
    case 6: return use(Small<1, 1>{});           // Q5_0
    case 7: return use(Small<2, 1>{});           // Q5_1
    case 8: return use(Q8_0{});
    case 10: return use(Q2_K{});
    case 11: return use(Q3_K{});
    case 12: return use(WithMinimums<0>{});
    case 13: return use(WithMinimums<1>{});
    case 14: return use(Q6_K{});
    case 16: return use(IQ2_XXS{});
    case 17: return use(IQ2_XS{});
    case 18: return use(IQ3_XXS{});
    case 21: return use(IQ3_S{});
    case 22: return use(IQ2_S{});
    case 23: return use(IQ4_XS{});
    case 39: return use(MXFP4{});
    case 40: return use(NVFP4{});
    default: return false;
  }
}

}  // namespace rimuru::ggml
