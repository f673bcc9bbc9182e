// Float32 sums in global memory, to which several blocks add their fragments.
#pragma once

#include "common/fragment.cuh"
#include "ptx/copy.cuh"

namespace anyattn::kernels {

/// 16 x 8 sums, in the order that makes a warp's accesses contiguous. From sm_90 on, one instruction adds four floats.
struct SumBlock {
  float4 x[32];

  DEVICE void add(const float4& four) {
    if constexpr (kArchitecture >= 90) {
      ptx::add_global(x + lane(), four);
    } else {
      float* own = &x[0].x + lane();
      atomicAdd(own, four.x);
      atomicAdd(own + 32, four.y);
      atomicAdd(own + 64, four.z);
      atomicAdd(own + 96, four.w);
    }
  }

  DEVICE float4 read() const {
    if constexpr (kArchitecture >= 90) return x[lane()];
    const float* own = &x[0].x + lane();
    return {own[0], own[32], own[64], own[96]};
  }
};

/// A slab is the blocks of 16 rows of a matrix with `Width` columns. Gives the one that starts at `row`.
template <int Width>
DEVICE SumBlock* slab_at(float* sums, i64 row) {
  return reinterpret_cast<SumBlock*>(sums) + u64(row) / 16 * ceil_div(Width, 8);
}

/// Adds a fragment to a slab's `channels`, which start at a multiple of 8.
template <int Columns>
DEVICE void add_to_slab(const Fragment<Columns>& x, SumBlock* slab, const Span& channels) {
#pragma unroll
  for (int j = 0; j < Columns / 8; ++j) {
    if (channels.first + 8 * j < channels.end) (slab + channels.first / 8)[j].add(x.block(j));
  }
}

}  // namespace anyattn::kernels
