// Constants that trade one kind of speed for another. benchmarks/cpu_experts.py shows their effect.
#pragma once

#include <cstdint>

namespace rimuru {

// The cache that a prefetch fills. The values are those of __builtin_prefetch.
enum class Cache { kNone = -1, kL3 = 1, kL2 = 2, kL1 = 3 };

// While a kernel multiplies one block it prefetches the next, each half in this many parallel streams.
constexpr Cache kDotPrefetch = Cache::kL1;
constexpr int kDotStreams = 4;
constexpr Cache kQuantisedPrefetch = Cache::kL1;
constexpr int kIntegerStreams = 2;
constexpr Cache kAmxPrefetch = Cache::kL1;
constexpr int kAmxStreams = 4;
constexpr int kPrefetchStride = 64;  // bytes; lines that this skips are left to the hardware's prefetchers

// Parallel streams in each thread's plain reads, which stand for the limit of the machine's memory.
constexpr int kReadStreams = 4;

// Rows in each half of a vector kernel's block, and so its prefetch distance. A multiple of four.
constexpr int kDotBlockRows = 4;
constexpr int kQuantisedBlockRows = 8;

// An expert with fewer tokens uses AVX-512, whose smaller blocks divide more evenly among threads.
constexpr int kAmxMinTokens = 3;

// A task takes 1 / (kTasksPerThread * threads) of the work left, within these bounds on its weights.
// Large tasks stage their activations less often; small ones at the end let the threads finish together.
constexpr int kTasksPerThread = 2;
constexpr int64_t kMinTaskBytes = 32 << 10;
constexpr int64_t kMaxTaskBytes = 1024 << 10;
constexpr int kDenseTasksPerThread = 8;  // a dense product's tasks are all of one size, within the same bounds

// Tokens that share one reading of an expert: as many as keep their activations in a core's L2 cache.
constexpr int kMinGroupTokens = 32;
constexpr int kMaxGroupTokens = 128;
constexpr int64_t kGroupBytes = 512 << 10;

// Room for the activations between the two projections. A larger request takes several waves.
constexpr int64_t kWaveBytes = 8 << 20;

}  // namespace rimuru
