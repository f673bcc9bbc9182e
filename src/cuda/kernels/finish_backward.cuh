// Runs after the backward's main kernel: rounds the float32 sums into the gradients. One block for every 64 summed
// keys, then one for every 64 queries, last head first as that is still in L2. Each warp converts one slab. Config
// gives `element`, `head_size`, `value_size`, `tile_keys` and `aligned`.
#pragma once

#include "ptx/sync.cuh"
#include "sums.cuh"

namespace anyattn::kernels {

/// Adds up the slabs that start at `row` and at `copies - 1` further rows, each a tile of keys apart.
template <int Width>
DEVICE void convert(float* sums, i64 row, int copies, float factor, const View& view, Place place) {
  constexpr int kColumns = smaller(round_up(Width, 8), 128);
#pragma unroll 1
  for (int first = 0; first < Width; first += kColumns) {
    Fragment<kColumns> x{};
#pragma unroll 1
    for (int copy = 0; copy < copies; ++copy) {
      const SumBlock* slab = slab_at<Width>(sums, row + i64(copy) * Config::tile_keys);
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) {
        const float4 four = slab[min(first / 8 + j, ceil_div(Width, 8) - 1)].read();
        x[4 * j] += four.x;
        x[4 * j + 1] += four.y;
        x[4 * j + 2] += four.z;
        x[4 * j + 3] += four.w;
      }
    }
    x.scale_rows({factor, factor});
    place.channels = {first, Width};
    store_fragment<Config::element, Config::aligned>(x, view, place);
  }
}

extern "C" __global__ void __launch_bounds__(128)
    anyattn_finish_backward(const __grid_constant__ BackwardParams params) {
  const Sizes& sizes = params.scoring.sizes;
  const BackwardSchedule& schedule = params.schedule;
  const BackwardBuffers& buffers = params.buffers;
  ptx::follow_previous_kernel();

  if (blockIdx.x < buffers.summed_keys / 64) {
    const int slot = int(blockIdx.x / (Config::tile_keys / 64));
    const int row_in_tile = int(blockIdx.x % (Config::tile_keys / 64)) * 64 + 16 * warp_in_group();
    const int matrix = (schedule.whole_units + slot) / schedule.key_tiles;
    const int first_key = (schedule.whole_units + slot) % schedule.key_tiles * Config::tile_keys + row_in_tile;
    const int key_heads = sizes.heads / sizes.group;
    const Place place{matrix / key_heads, matrix % key_heads, {first_key, sizes.keys}};
    const i64 row = i64(slot) * schedule.copies * Config::tile_keys + row_in_tile;
    convert<Config::head_size>(buffers.key_sums, row, schedule.copies, 1.f, params.grad_key, place);
    convert<Config::value_size>(buffers.value_sums, row, schedule.copies, 1.f, params.grad_value, place);
  } else {
    const int block = int(gridDim.x - 1 - blockIdx.x);
    const int matrix = block / buffers.row_blocks;
    const int first_query = block % buffers.row_blocks * 64 + 16 * warp_in_group();
    const Place place{matrix / sizes.heads, matrix % sizes.heads, {first_query, sizes.queries}};
    convert<Config::head_size>(buffers.query_sums, i64(block) * 64 + 16 * warp_in_group(), 1, params.scoring.scale,
                               params.grad_query, place);
  }
}

}  // namespace anyattn::kernels
