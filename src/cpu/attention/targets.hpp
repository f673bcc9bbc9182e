// Chooses the instruction set.
#pragma once

#include <string>

#include "cpu/attention/kernels.hpp"

namespace anyattn::cpu {

struct InstructionSet {
  const char* name;
  const Kernels* floats;
  const Kernels* bfloat16;
  const ByteKernels* bytes = nullptr;  // null without a product of bytes
  bool has_tiles = false;              // for bf16

  const Kernels& kernels(DType dtype) const { return dtype == DType::bfloat16 ? *bfloat16 : *floats; }
};

/// The one that ANYATTN_CPU_TARGET names, else the best. Throws if this machine cannot run the one named.
const InstructionSet& instruction_set();

}  // namespace anyattn::cpu
