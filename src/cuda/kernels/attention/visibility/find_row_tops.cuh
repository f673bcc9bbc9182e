// For each row of a dense additive mask, finds a bias that one of its visible keys has. scan_tiles.cuh skips tiles that
// lie far below those. One warp for each row.
#pragma once

#include "attention/thresholds.hpp"
#include "attention/visibility/element_mask.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

extern "C" __global__ void __launch_bounds__(256) anyattn_find_row_tops(const __grid_constant__ MapMaskParams params) {
  constexpr int kKeysAtOnce = 256;
  const int queries = params.scoring.sizes.queries;
  const u32 blocks_of_matrix = ceil_div(queries, 8);
  const int matrix = int(blockIdx.x / blocks_of_matrix);
  const int query = int(blockIdx.x % blocks_of_matrix * 8 + threadIdx.x / 32);
  ptx::follow_previous_kernel();
  if (query >= queries) return;

  const ElementMask<Config> mask(params.scoring, matrix / params.heads, matrix % params.heads);
  const Span keys = mask.keys_of(query);
  float top = -infinity();
  for (int first = keys.first; first < keys.end && top < kHighEnoughBias; first += kKeysAtOnce) {
#pragma unroll
    for (int i = 0; i < kKeysAtOnce; i += 32)
      top = fmaxf(top, mask.bias_at(query, min(first + i + lane(), keys.end - 1)));
    top = warp_max(top);
  }
  if (lane() == 0) params.row_tops[i64(matrix) * queries + query] = top;
}

}  // namespace anyattn::kernels
