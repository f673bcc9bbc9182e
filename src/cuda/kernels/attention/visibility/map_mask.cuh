// Writes a mask's TileMap, and a key mask's biases. One block for each line.
#pragma once

#include "attention/thresholds.hpp"
#include "attention/visibility/element_mask.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

class MaskMapper {
 public:
  DEVICE explicit MaskMapper(const MapMaskParams& params)
      : params_(params),
        batch_(int(blockIdx.x) / params.lines / params.heads),
        head_(int(blockIdx.x) / params.lines % params.heads),
        tiles_(params.scoring.map.tiles),
        counts_(params.scoring.map.lines + i64(blockIdx.x) * (2 * tiles_ + 1)) {}

  DEVICE void run() {
    const float gap = params_.norms != nullptr ? gap_to_underflow() : 0.f;
    const float top = Config::key_mask && params_.norms != nullptr ? top_of_keys() : -infinity();
    for (int tile = int(threadIdx.x / 32); tile < tiles_; tile += int(blockDim.x / 32)) classify(tile, top, gap);
    __syncthreads();
    if (threadIdx.x < 32) compact();
  }

 private:
  static constexpr int kHidden = -1;

  DEVICE float bias_at(int query, int key) const {
    return bias_in<Config::mask_element>(params_.scoring.mask, batch_, head_, query, key);
  }

  /// No score exceeds |scale| |q| |k|. Each warp works these three out for itself.
  DEVICE float gap_to_underflow() const {
    float query = 0;
    float key = 0;
    for (int i = lane(); i < params_.norm_count; i += 32) {
      query = fmaxf(query, params_.norms[i].query);
      key = fmaxf(key, params_.norms[i].key);
    }
    const float bound = fabsf(params_.scoring.scale) * sqrtf(warp_max(query)) * sqrtf(warp_max(key));
    return underflow_gap(bound);
  }

  DEVICE float top_of_keys() const {
    float top = -infinity();
#pragma unroll 8
    for (int i = lane(); i < params_.scoring.sizes.keys; i += 32) top = fmaxf(top, bias_at(0, i));
    return warp_max(top);
  }

  DEVICE float lowest_row_top(int first_query, int query_end) const {
    const float* tops = params_.row_tops + i64(blockIdx.x / params_.lines) * params_.scoring.sizes.queries;
    float negated = -infinity();
    for (int query = first_query + lane(); query < query_end; query += 32) negated = fmaxf(negated, -tops[query]);
    return -warp_max(negated);
  }

  /// Leaves the tile's entry, or kHidden, where its count will go.
  DEVICE void classify(int tile, float top, float gap) {
    const Sizes& sizes = params_.scoring.sizes;
    const int line = int(blockIdx.x) % params_.lines;
    const int first_query = Config::key_mask ? 0 : (params_.along_queries ? tile : line) * params_.tile_queries;
    const int first_key = (params_.along_queries ? line : tile) * params_.tile_keys;
    const int query_end = Config::key_mask ? 1 : min(first_query + params_.tile_queries, sizes.queries);
    if (params_.row_tops != nullptr) top = lowest_row_top(first_query, query_end);
    const float cutoff = fmaxf(top - fabsf(top) * kBiasRounding - gap, -infinity());  // never NaN
    bool visible = false;
    bool partial = false;
    for (int key = first_key + lane(); key < first_key + params_.tile_keys; key += 32) {
      float bias = -infinity();
      if (key < sizes.keys) {
#pragma unroll 8
        for (int query = first_query; query < query_end; ++query) {
          bias = bias_at(query, key);
          visible |= !(bias <= cutoff);
          partial |= bias != 0.f;
        }
      }
      partial |= key >= sizes.keys;
      if constexpr (Config::key_mask)
        params_.scoring.key_bias[i64(blockIdx.x) * tiles_ * params_.tile_keys + key] = bias;
    }
    const int entry = any_lane(visible) ? 2 * tile + int(any_lane(partial)) : kHidden;
    if (lane() == 0) counts_[tile] = entry;
  }

  DEVICE void compact() {
    int before = 0;
    for (int tile = lane(); tile - lane() <= tiles_; tile += 32) {
      const int entry = tile < tiles_ ? counts_[tile] : kHidden;
      const u32 visible = __ballot_sync(kAllLanes, entry != kHidden);
      const int count = before + __popc(visible & ((1U << lane()) - 1));
      if (tile <= tiles_) counts_[tile] = count;
      if (entry != kHidden) counts_[tiles_ + 1 + count] = entry;
      before += __popc(visible);
    }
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
