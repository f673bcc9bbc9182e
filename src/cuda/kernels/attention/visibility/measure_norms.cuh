// Finds the longest query and key, which bound every score. Four threads a row; rows are aligned to 16 bytes.
#pragma once

#include "attention/visibility/params.hpp"
#include "common/row_dot.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

/// This warp's largest squared length; infinite if a row holds a NaN.
DEVICE float longest(const View& view, int batches, int heads, int tokens) {
  constexpr int kVectors = round_up(Config::head_size, 8) * size_of(Config::element) / 16;
  const int groups = ceil_div(tokens, 8);
  float largest = 0;
  for (u32 at = blockIdx.x * 32 + threadIdx.x / 32; at < u32(batches * heads * groups); at += gridDim.x * 32) {
    const int matrix = int(at / groups);
    const int token = min(int(at % groups) * 8 + lane() / 4, tokens - 1);
    const auto* row =
        reinterpret_cast<const uint4*>(row_of<Bits<Config::element>>(view, matrix / heads, matrix % heads, token));
    const float square = row_dot<Config::element, kVectors>(row, row);
    largest = isnan(square) ? infinity() : fmaxf(largest, square);
  }
  return warp_max(largest);
}

extern "C" __global__ void __launch_bounds__(1024)
    anyattn_measure_norms(const __grid_constant__ MeasureNormsParams params) {
  __shared__ Norms by_warp[32];
  const Sizes& sizes = params.sizes;
  ptx::follow_previous_kernel();
  const Norms own{longest(params.query, sizes.batch, sizes.heads, sizes.queries),
                  longest(params.key, sizes.batch, sizes.heads / sizes.gqa_group, sizes.keys)};
  if (lane() == 0) by_warp[threadIdx.x / 32] = own;
  __syncthreads();
  const Norms all{warp_max(by_warp[lane()].query), warp_max(by_warp[lane()].key)};
  if (threadIdx.x == 0) params.norms[blockIdx.x] = all;
}

}  // namespace anyattn::kernels
