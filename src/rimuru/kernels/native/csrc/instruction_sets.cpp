#include "instruction_sets.h"

#ifdef RIMURU_HAS_AVX2
#include <cpuid.h>
#endif
#ifdef RIMURU_HAS_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace rimuru {

#ifdef RIMURU_HAS_AVX2
namespace {

struct Leaf {
  Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

template <class... Bits>
bool has(unsigned word, Bits... bits) {
  return (... && (word >> bits & 1));
}

// One bit for each kind of register that the operating system saves.
unsigned saved_registers() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool can_use_avx2() {
  enum { kFma = 12, kXgetbv = 27, kAvx = 28, kF16c = 29, kAvx2 = 5, kXmm = 1, kYmm = 2 };
  return has(Leaf(1, 0).ecx, kFma, kXgetbv, kAvx, kF16c) && has(Leaf(7, 0).ebx, kAvx2) &&
         has(saved_registers(), kXmm, kYmm);
}

bool can_use_avx512() {
#ifdef RIMURU_HAS_AVX512
  enum { kF = 16, kDq = 17, kBw = 30, kVl = 31, kMasks = 5, kWideZmm = 6, kMoreZmm = 7 };
  return has(Leaf(7, 0).ebx, kF, kDq, kBw, kVl) && has(saved_registers(), kMasks, kWideZmm, kMoreZmm);
#else
  return false;
#endif
}

bool can_use_avx512_bf16() {
  enum { kBf16 = 5 };
  return has(Leaf(7, 1).eax, kBf16);
}

// Linux kills a process that touches tiles without having asked. The permission covers all its threads.
bool can_use_amx() {
#ifdef RIMURU_HAS_AMX
  enum { kBf16 = 22, kTile = 24, kTileConfig = 17, kTileData = 18, kRequestPermission = 0x1023 };
  return has(Leaf(7, 0).edx, kBf16, kTile) && has(saved_registers(), kTileConfig, kTileData) &&
         syscall(SYS_arch_prctl, long{kRequestPermission}, long{kTileData}) == 0;
#else
  return false;
#endif
}

InstructionSet find_best() {
  if (!can_use_avx2()) return InstructionSet::kPortable;
  if (!can_use_avx512()) return InstructionSet::kAvx2;
  if (!can_use_avx512_bf16()) return InstructionSet::kAvx512;
  return can_use_amx() ? InstructionSet::kAmx : InstructionSet::kAvx512Bf16;
}

}  // namespace

// Both ask once: each dense product calls them, and a virtual machine takes microseconds over a CPUID.
bool can_use_avx512_vnni() {
  enum { kVnni = 11 };
  static const bool can = has(Leaf(7, 0).ecx, kVnni);
  return can;
}

InstructionSet best_instruction_set() {
  static const InstructionSet best = find_best();
  return best;
}
#else
InstructionSet best_instruction_set() { return InstructionSet::kPortable; }
#endif

}  // namespace rimuru
