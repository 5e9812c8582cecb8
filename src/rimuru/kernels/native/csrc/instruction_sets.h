#pragma once

#include "kernel.h"

namespace rimuru {

// Best first. A machine that can use one can use all that follow it.
enum class InstructionSet : int32_t { kAmx, kAvx512Bf16, kAvx512, kAvx2, kPortable };

// The best that the compiler, the processor and the operating system all allow.
InstructionSet best_instruction_set();

// Part of kAvx512 where the processor has it, as all with AVX-512 do but the first generation.
bool can_use_avx512_vnni();

// The kernels of one instruction set for one matrix.
class Kernels {
 public:
  Kernels([[maybe_unused]] InstructionSet set, Dtype dtype, const Projection& matrix)
      : few_(portable_kernel(dtype, matrix)) {
#ifdef RIMURU_HAS_AVX2
    if (set <= InstructionSet::kAvx2) few_ = avx2_kernel(dtype, matrix);
#endif
#ifdef RIMURU_HAS_AVX512
    if (set <= InstructionSet::kAvx512) few_ = avx512_kernel(dtype, matrix);
    if (set <= InstructionSet::kAvx512Bf16 && dtype == Dtype::kBFloat16) {
      few_ = avx512_bf16_kernel(matrix).value_or(few_);
    }
#endif
    many_ = few_;
#ifdef RIMURU_HAS_AMX
    if (set == InstructionSet::kAmx && dtype == Dtype::kBFloat16) many_ = amx_kernel(matrix);
#endif
  }

  const Kernel& for_tokens(int tokens) const { return tokens < many_.fewest_tokens ? few_ : many_; }

 private:
  Kernel few_, many_;
};

}  // namespace rimuru
