#include "cpu/runtime/instruction_set.hpp"

#include <vector>

#include "core/error.hpp"
#include "core/process.hpp"

#if defined(ANYATTN_HAS_AVX2)
#include "cpu/runtime/features_x86.hpp"
#elif defined(ANYATTN_HAS_NEON)
#include "cpu/runtime/features_arm.hpp"
#endif

namespace anyattn::cpu {
namespace {

/// Best first.
std::vector<InstructionSet> find_available() {
  std::vector<InstructionSet> sets{{Isa::scalar, "scalar"}};
#if defined(ANYATTN_HAS_AVX2)
  const Features features = detect_features();
  bool narrow_bytes = false;
  bool wide_bytes = false;
#if defined(ANYATTN_HAS_AVX_VNNI)
  narrow_bytes = features.avx_vnni;
#endif
#if defined(ANYATTN_HAS_AVX512_VNNI)
  wide_bytes = features.avx512_vnni;
#endif
  if (features.avx2) sets.insert(sets.begin(), {Isa::avx2, "avx2", narrow_bytes});
  if (features.avx512) sets.insert(sets.begin(), {Isa::avx512, "avx512", wide_bytes});
#endif
#if defined(ANYATTN_HAS_AVX512_BF16)
  // Intel's bf16 dot product is no faster than two float32 FMAs, which are more accurate. AMD's is twice as fast.
  if (features.avx512_bf16) {
    sets.insert(sets.begin() + (features.intel ? 1 : 0), {Isa::avx512_bf16, "avx512_bf16", wide_bytes});
  }
#endif
#if defined(ANYATTN_HAS_AMX)
  if (features.amx) sets.insert(sets.begin(), {Isa::amx, "amx", wide_bytes});
#endif
#if defined(ANYATTN_HAS_NEON)
  [[maybe_unused]] const Features features = detect_features();
  bool bytes = false;
#if defined(ANYATTN_HAS_NEON_DOT)
  bytes = features.dot_product;
#endif
  sets.insert(sets.begin(), {Isa::neon, "neon", bytes});
#endif
#if defined(ANYATTN_HAS_NEON_BF16)
  // Apple's bf16 dot product is slower than two float32 FMAs. Arm's and Qualcomm's are twice as fast.
  if (features.bf16) {
    sets.insert(sets.begin() + (features.apple ? 1 : 0), {Isa::neon_bf16, "neon_bf16", bytes});
  }
#endif
  return sets;
}

const std::vector<InstructionSet>& available() {
  static const std::vector<InstructionSet> sets = find_available();
  return sets;
}

}  // namespace

std::string instruction_set_names() {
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
       "or set it to one of: ", instruction_set_names());
}

}  // namespace anyattn::cpu
