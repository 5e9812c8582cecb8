#pragma once

#include "kernel.h"

namespace rimuru {

// Best first. A machine that can use one can use all that follow it.
enum class InstructionSet : int32_t { kAmx, kAvx512Bf16, kAvx2, kPortable };

// The best that the compiler, the processor and the operating system all allow.
InstructionSet best_instruction_set();

// The kernels of one instruction set for one format.
class Kernels {
 public:
  Kernels([[maybe_unused]] InstructionSet set, Format format) : few_(portable_kernel(format)) {
#ifdef RIMURU_HAS_AVX2
    if (set <= InstructionSet::kAvx2) few_ = avx2_kernel(format);
#endif
#ifdef RIMURU_HAS_AVX512
    if (set <= InstructionSet::kAvx512Bf16) few_ = avx512_kernel(format);
#endif
    many_ = few_;
#ifdef RIMURU_HAS_AMX
    if (set == InstructionSet::kAmx && format == Format::kBFloat16) many_ = amx_kernel();
#endif
  }

  const Kernel& for_tokens(int tokens) const { return tokens < kAmxMinTokens ? few_ : many_; }

 private:
  Kernel few_, many_;
};

}  // namespace rimuru
