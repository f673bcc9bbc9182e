// Rewrites a mask that is the same for every query as a KeyMask. One block for each of its rows.
// Config gives `source`, the mask's dtype.
#pragma once

#include "ptx/math.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

template <DType Source>
DEVICE float read_bias(const View& mask, int batch, int head, int key) {
  const i64 offset = key * mask.channel_stride;
  if constexpr (Source == DType::boolean) {
    return row_of<unsigned char>(mask, batch, head, 0)[offset] != 0 ? 0.f : -infinity();
  } else if constexpr (Source == DType::float32) {
    return row_of<float>(mask, batch, head, 0)[offset];
  } else {
    return ptx::widen<Source>(row_of<u16>(mask, batch, head, 0)[offset], 0);
  }
}

extern "C" __global__ void anyattn_scan_key_mask(const ScanKeyMaskParams params) {
  const int tiles = params.mask.tiles;
  const int batch = int(blockIdx.x) / params.heads;
  const int head = int(blockIdx.x) % params.heads;
  float* bias = params.mask.bias + i64(blockIdx.x) * tiles * params.tile_keys;
  int* next_tile = params.mask.next_tile + i64(blockIdx.x) * (tiles + 1);
  const int none = 2 * tiles;
  ptx::follow_previous_kernel();

  // Each warp converts and classifies whole tiles.
  for (int tile = int(threadIdx.x / 32); tile < tiles; tile += int(blockDim.x / 32)) {
    bool visible = false;
    bool partial = false;
    for (int key = tile * params.tile_keys + lane(); key < (tile + 1) * params.tile_keys; key += 32) {
      const float value = key < params.keys ? read_bias<Config::source>(params.source, batch, head, key) : -infinity();
      bias[key] = value;
      visible |= value != -infinity();
      partial |= value != 0.f;
    }
    const int entry = any_lane(visible) ? 2 * tile + int(any_lane(partial)) : none;
    if (lane() == 0) next_tile[tile] = entry;
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;

  // One warp walks backwards, and points each hidden tile at the next visible one.
  int following = none;
  for (int tile = tiles / 32 * 32 + lane(); tile >= 0; tile -= 32) {
    int entry = min(tile < tiles ? next_tile[tile] : none, following);
    for (int distance = 1; distance < 32; distance *= 2)
      entry = min(entry, __shfl_down_sync(kAllLanes, entry, distance));
    if (tile <= tiles) next_tile[tile] = entry;
    following = uniform(entry);
  }
}

}  // namespace anyattn::kernels
