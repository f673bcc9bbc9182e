// Rounds the scaled values again if one lay beyond its channel's sampled reach. Only such channels change.
#pragma once

#include "attention/quantise/quantise_values.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

extern "C" __global__ void __launch_bounds__(kQuantiseThreads)
    anyattn_requantise_values(const __grid_constant__ QuantiseParams params) {
  constexpr u32 kWarps = kQuantiseThreads / 32;
  ptx::follow_previous_kernel();
  if (*params.centres.out_of_reach == 0) return;
#pragma unroll 1
  for (u32 patch = blockIdx.x * kWarps + warp_in_group(); patch < params.value_patches; patch += gridDim.x * kWarps)
    ValuePatch(params, patch).round(params.centres.value_reach);
}

}  // namespace anyattn::kernels
