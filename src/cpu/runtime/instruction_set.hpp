// Chooses the instruction set, among those that the library was built for and this machine can run.
#pragma once

#include <string>

namespace anyattn::cpu {

enum class Isa { scalar, avx2, avx512, avx512_bf16, amx, neon, neon_bf16 };

struct InstructionSet {
  Isa isa;
  const char* name;
  bool has_byte_products = false;  // VNNI or DotProd, at its vector width
};

/// The one that ANYATTN_CPU_TARGET names, else the best. Throws if this machine cannot run the one named.
const InstructionSet& instruction_set();

/// Best first, separated by spaces.
std::string instruction_set_names();

}  // namespace anyattn::cpu
