// A second level for long sums. Tensor cores keep only 13 bits of a sum of FP8 products, and float32 inputs need all 24
// however long the row is. So every so often a thread moves its sums out of its registers.
#pragma once

#include "common/fragment.cuh"

namespace anyattn::kernels {

/// How often sums are flushed for float32 and for float16 results, in tokens.
constexpr int kFloatFlushTokens = 1024, kHalfFlushTokens = 8192;

/// A thread's memory is `Columns / 8` vectors, `Stride` apart.
template <int Columns, int Stride>
class TwoLevelAccumulator {
 public:
  DEVICE void scale_rows(const float (&factor)[2]) {
    factor_[0] *= factor[0];
    factor_[1] *= factor[1];
  }

  /// Adds what was flushed to `sums`.
  DEVICE void add_flushed(const float4* memory, Fragment<Columns>& sums) const {
    if (!held_) return;
#pragma unroll
    for (int j = 0; j < Columns / 8; ++j) {
      const float4 four = memory[j * Stride];
      const float values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[4 * j + i] = fmaf(values[i], factor_[half_of(i)], sums[4 * j + i]);
    }
  }

  DEVICE void flush(float4* memory, Fragment<Columns>& sums) {
    add_flushed(memory, sums);
#pragma unroll
    for (int j = 0; j < Columns / 8; ++j) memory[j * Stride] = sums.block(j);
      // Zeros that depend on the old sums stay in their registers, which wgmma needs.
#pragma unroll
    for (float& x : sums.x) x = ptx::select(blockIdx.y == 0, 0.f, x);
    factor_[0] = factor_[1] = 1;
    held_ = true;
  }

 private:
  float factor_[2] = {};  // still to be applied to the memory
  bool held_ = false;
};

/// Flushes `Count` fragments to the thread's local memory, every `Tokens` tokens. With 0 it does nothing.
template <int Tokens, int Count, int Columns>
class LocalAccumulators {
  static constexpr bool kActive = Tokens > 0;

 public:
  using Memory = float4[kActive ? Count * Columns / 8 : 1];

  /// The offset is always 0. As the assembler cannot know that, it keeps the memory out of the registers.
  DEVICE explicit LocalAccumulators(Memory& memory) : memory_(kActive ? memory + blockIdx.y : nullptr) {}

  DEVICE void scale_rows(int m, const float (&factor)[2]) { accumulators_[m].scale_rows(factor); }

  /// After each tile of tokens.
  template <int TileSize>
  DEVICE void flush_if_due(u32 tile, Fragment<Columns> (&sums)[Count]) {
    if (!kActive || (tile + 1) % (kActive ? Tokens / TileSize : 1) != 0) return;
#pragma unroll
    for (int m = 0; m < Count; ++m) accumulators_[m].flush(memory_ + m * Columns / 8, sums[m]);
  }

  DEVICE void add_flushed(Fragment<Columns> (&sums)[Count]) const {
#pragma unroll
    for (int m = 0; m < (kActive ? Count : 0); ++m) accumulators_[m].add_flushed(memory_ + m * Columns / 8, sums[m]);
  }

 private:
  float4* memory_;
  TwoLevelAccumulator<Columns, 1> accumulators_[Count];
};

}  // namespace anyattn::kernels
