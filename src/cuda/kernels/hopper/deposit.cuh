// A second level for the sums of FP8 products. The tensor cores keep only 13 bits of those, so every so often a warp
// moves them into float32 sums in shared memory.
#pragma once

#include "fragment.cuh"

namespace anyattn::kernels::hopper {

template <int Columns>
class Deposit {
 public:
  using Memory = float4[Columns / 8][32];

  DEVICE void scale_rows(const float (&factor)[2]) {
    factor_[0] *= factor[0];
    factor_[1] *= factor[1];
  }

  /// Adds what is deposited to `sums`.
  DEVICE void withdraw(const Memory& memory, Fragment<Columns>& sums) const {
    if (!held_) return;
#pragma unroll
    for (int j = 0; j < Columns / 8; ++j) {
      const float4 four = memory[j][lane()];
      const float values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[4 * j + i] = fmaf(values[i], factor_[half_of(i)], sums[4 * j + i]);
    }
  }

  DEVICE void take(Memory& memory, Fragment<Columns>& sums) {
    withdraw(memory, sums);
#pragma unroll
    for (int j = 0; j < Columns / 8; ++j) memory[j][lane()] = sums.block(j);
    sums = {};
    factor_[0] = factor_[1] = 1;
    held_ = true;
  }

 private:
  float factor_[2] = {};  // still to be applied to the memory
  bool held_ = false;
};

}  // namespace anyattn::kernels::hopper
