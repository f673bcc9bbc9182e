// The kernels of each instruction set.
#pragma once

#include "cpu/attention/kernels.hpp"
#include "cpu/runtime/instruction_set.hpp"

namespace anyattn::cpu {

struct TargetKernels {
  const Kernels* floats;
  const Kernels* bfloat16;
  const ByteKernels* bytes = nullptr;  // null without a product of bytes

  const Kernels& kernels(DType dtype) const { return dtype == DType::bfloat16 ? *bfloat16 : *floats; }
};

TargetKernels kernels_of(const InstructionSet& set);

}  // namespace anyattn::cpu
