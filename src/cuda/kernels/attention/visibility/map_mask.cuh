// Writes a mask's TileMap, and a key mask's biases. One block for each line.
#pragma once

#include "attention/visibility/dense_tile.cuh"
#include "attention/visibility/negligible.cuh"
#include "attention/visibility/tile_walk.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

class MaskMapper {
 public:
  DEVICE explicit MaskMapper(const MapMaskParams& params)
      : params_(params),
        batch_(int(blockIdx.x) / params.heads),
        head_(int(blockIdx.x) % params.heads),
        tiles_(params.scoring.map.tiles),
        counts_(params.scoring.map.lines + i64(blockIdx.x) * (2 * tiles_ + 1)) {}

  DEVICE void run() {
    if constexpr (Config::key_mask) {  // scan_tiles.cuh has classified those of a dense mask
      const float cutoff = params_.norms != nullptr ? negligible_bias(params_, top_of_keys()) : -infinity();
      for (int tile = int(threadIdx.x / 32); tile < tiles_; tile += int(blockDim.x / 32)) classify(tile, cutoff);
      __syncthreads();
    }
    if (threadIdx.x < 32) write_line(counts_, tiles_, [&](int tile) { return counts_[tile]; });
  }

 private:
  DEVICE float bias_at(int key) const {
    return bias_in<Config::mask_element>(params_.scoring.mask, batch_, head_, 0, key);
  }

  DEVICE float top_of_keys() const {
    float top = -infinity();
#pragma unroll 8
    for (int i = lane(); i < params_.scoring.sizes.keys; i += 32) top = fmaxf(top, bias_at(i));
    return warp_max(top);
  }

  /// Leaves the tile's entry where its count will go.
  DEVICE void classify(int tile, float cutoff) {
    bool visible = false;
    bool partial = false;
    for (int key = tile * params_.tile_keys + lane(); key < (tile + 1) * params_.tile_keys; key += 32) {
      const float bias = key < params_.scoring.sizes.keys ? bias_at(key) : -infinity();
      visible |= !(bias <= cutoff);
      partial |= bias != 0.f;
      params_.scoring.key_bias[i64(blockIdx.x) * tiles_ * params_.tile_keys + key] = bias;
    }
    const int entry = any_lane(visible) ? 2 * tile + int(any_lane(partial)) : kHiddenTile;
    if (lane() == 0) counts_[tile] = entry;
  }

  const MapMaskParams& params_;
  int batch_, head_, tiles_;
  int* counts_;
};

extern "C" __global__ void __launch_bounds__(1024) anyattn_map_mask(const __grid_constant__ MapMaskParams params) {
  ptx::follow_previous_kernel();
  MaskMapper(params).run();
}

}  // namespace anyattn::kernels
