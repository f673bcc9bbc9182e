// Runs after the backward's main kernel: rounds the float32 sums into the gradients. One block for every 64 summed
// keys, then one for every 64 queries, last written first as those are still in L2. Config is as for
// prepare_backward.cuh.
#pragma once

#include "fragment.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

/// Each warp converts one slab of the block's four.
template <int Width>
DEVICE void convert(const float* sums, i64 block, float factor, const View& view, Rows rows) {
  constexpr int kColumns = round_up(Width, 8);
  const auto& slab = reinterpret_cast<const SumSlab<kColumns>*>(sums)[4 * block + warp_in_group()];
  Fragment<kColumns> fragment;
#pragma unroll
  for (int j = 0; j < kColumns / 8; ++j) {
    const float4 x = slab.block[j][lane()];
    fragment[4 * j] = x.x * factor;
    fragment[4 * j + 1] = x.y * factor;
    fragment[4 * j + 2] = x.z * factor;
    fragment[4 * j + 3] = x.w * factor;
  }
  rows.first += 16 * warp_in_group();
  store_fragment<Config::element, Width, Config::aligned_gradients>(fragment, view, rows);
}

extern "C" __global__ void __launch_bounds__(128)
    anyattn_finish_backward(const __grid_constant__ FinishBackwardParams params) {
  const Sizes& sizes = params.sizes;
  const BackwardSchedule& schedule = params.schedule;
  ptx::follow_previous_kernel();

  constexpr u32 kBlocksPerKeyTile = Config::tile_keys / 64;
  if (blockIdx.x < params.buffers.summed_keys / 64) {
    const int unit = int(blockIdx.x / kBlocksPerKeyTile) + schedule.whole_units;
    const int matrix = unit / schedule.key_tiles;
    const int key_heads = sizes.heads / sizes.group;
    const int first_key = unit % schedule.key_tiles * Config::tile_keys + int(blockIdx.x % kBlocksPerKeyTile) * 64;
    const Rows rows{matrix / key_heads, matrix % key_heads, first_key, sizes.keys};
    convert<Config::head_size>(params.buffers.key_sums, blockIdx.x, 1.f, params.gradients.key, rows);
    convert<Config::value_size>(params.buffers.value_sums, blockIdx.x, 1.f, params.gradients.value, rows);
  } else {
    const int block = int(gridDim.x - 1 - blockIdx.x);
    const int matrix = block / schedule.query_tiles;
    const Rows rows{matrix / sizes.heads, matrix % sizes.heads, block % schedule.query_tiles * 64, sizes.queries};
    convert<Config::head_size>(params.buffers.query_sums, block, params.scale, params.gradients.query, rows);
  }
}

}  // namespace anyattn::kernels
