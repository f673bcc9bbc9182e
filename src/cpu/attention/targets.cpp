#include "cpu/attention/targets.hpp"

#include <vector>

#include "core/error.hpp"
#include "core/process.hpp"
#include "cpu/attention/backend.hpp"

#if defined(ANYATTN_HAS_AVX2)
#include "cpu/runtime/simd/features_x86.hpp"
#elif defined(ANYATTN_HAS_NEON)
#include "cpu/runtime/simd/features_arm.hpp"
#endif

namespace anyattn::cpu {
namespace {

/// Best first.
std::vector<InstructionSet> find_available() {
  std::vector<InstructionSet> sets{{"scalar", &kScalarKernels, &kScalarKernels}};
#if defined(ANYATTN_HAS_AVX2)
  const Features features = detect_features();
  const ByteKernels* narrow_bytes = nullptr;
  const ByteKernels* wide_bytes = nullptr;
#if defined(ANYATTN_HAS_AVX_VNNI)
  if (features.avx_vnni) narrow_bytes = &kAvx2ByteKernels;
#endif
#if defined(ANYATTN_HAS_AVX512_VNNI)
  if (features.avx512_vnni) wide_bytes = &kAvx512ByteKernels;
#endif
  if (features.avx2) sets.insert(sets.begin(), {"avx2", &kAvx2Kernels, &kAvx2Kernels, narrow_bytes});
  if (features.avx512) sets.insert(sets.begin(), {"avx512", &kAvx512Kernels, &kAvx512Kernels, wide_bytes});
#endif
#if defined(ANYATTN_HAS_AVX512_BF16)
  // Intel's bf16 dot product is no faster than two float32 FMAs, which are more accurate. AMD's is twice as fast.
  if (features.avx512_bf16) {
    sets.insert(sets.begin() + (features.intel ? 1 : 0),
                {"avx512_bf16", &kAvx512Kernels, &kAvx512Bf16Kernels, wide_bytes});
  }
#endif
#if defined(ANYATTN_HAS_AMX)
  if (features.amx) sets.insert(sets.begin(), {"amx", &kAvx512Kernels, &kAmxKernels, wide_bytes, true});
#endif
#if defined(ANYATTN_HAS_NEON)
  [[maybe_unused]] const Features features = detect_features();
  const ByteKernels* bytes = nullptr;
#if defined(ANYATTN_HAS_NEON_DOT)
  if (features.dot_product) bytes = &kNeonByteKernels;
#endif
  sets.insert(sets.begin(), {"neon", &kNeonKernels, &kNeonKernels, bytes});
#endif
#if defined(ANYATTN_HAS_NEON_BF16)
  // Apple's bf16 dot product is slower than two float32 FMAs. Arm's and Qualcomm's are twice as fast.
  if (features.bf16) {
    sets.insert(sets.begin() + (features.apple ? 1 : 0), {"neon_bf16", &kNeonKernels, &kNeonBf16Kernels, bytes});
  }
#endif
  return sets;
}

const std::vector<InstructionSet>& available() {
  static const std::vector<InstructionSet> sets = find_available();
  return sets;
}

}  // namespace

std::string target_names() {
  std::string names;
  for (const InstructionSet& set : available()) names.append(names.empty() ? "" : " ").append(set.name);
  return names;
}

const InstructionSet& instruction_set() {
  const std::string_view wanted = environment("ANYATTN_CPU_TARGET");
  for (const InstructionSet& set : available()) {
    if (wanted.empty() || wanted == set.name) return set;
  }
  fail("ANYATTN_CPU_TARGET is \"", wanted, "\", which is not an instruction set that this machine can run; unset it, ",
       "or set it to one of: ", target_names());
}

}  // namespace anyattn::cpu
