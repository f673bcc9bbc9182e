#include "cpu/attention/targets.hpp"

namespace anyattn::cpu {
namespace {

const ByteKernels* byte_kernels(const InstructionSet& set) {
  if (!set.has_byte_products) return nullptr;
#if defined(ANYATTN_HAS_AVX_VNNI)
  if (set.isa == Isa::avx2) return &kAvx2ByteKernels;
#endif
#if defined(ANYATTN_HAS_AVX512_VNNI)
  return &kAvx512ByteKernels;
#elif defined(ANYATTN_HAS_NEON_DOT)
  return &kNeonByteKernels;
#else
  return nullptr;
#endif
}

}  // namespace

TargetKernels kernels_of(const InstructionSet& set) {
  const ByteKernels* bytes = byte_kernels(set);
  switch (set.isa) {
#if defined(ANYATTN_HAS_AVX2)
    case Isa::avx2: return {&kAvx2Kernels, &kAvx2Kernels, bytes};
    case Isa::avx512: return {&kAvx512Kernels, &kAvx512Kernels, bytes};
#endif
#if defined(ANYATTN_HAS_AVX512_BF16)
    case Isa::avx512_bf16: return {&kAvx512Kernels, &kAvx512Bf16Kernels, bytes};
#endif
#if defined(ANYATTN_HAS_AMX)
    case Isa::amx: return {&kAvx512Kernels, &kAmxKernels, bytes};
#endif
#if defined(ANYATTN_HAS_NEON)
    case Isa::neon: return {&kNeonKernels, &kNeonKernels, bytes};
#endif
#if defined(ANYATTN_HAS_NEON_BF16)
    case Isa::neon_bf16: return {&kNeonKernels, &kNeonBf16Kernels, bytes};
#endif
    default: return {&kScalarKernels, &kScalarKernels, bytes};
  }
}

}  // namespace anyattn::cpu
