// The biases that leave a key no weight.
#pragma once

#include "attention/thresholds.hpp"
#include "attention/visibility/params.hpp"
#include "ptx/base.cuh"

namespace anyattn::kernels {

/// The highest of them, in rows that all have a visible key with the bias `top`. It is never NaN. No score exceeds
/// |scale| |q| |k|, which the whole warp works out.
DEVICE float negligible_bias(const MapMaskParams& params, float top) {
  float query = 0;
  float key = 0;
  for (int i = lane(); i < params.norm_count; i += 32) {
    query = fmaxf(query, params.norms[i].query);
    key = fmaxf(key, params.norms[i].key);
  }
  const float bound = fabsf(params.scoring.scale) * sqrtf(warp_max(query)) * sqrtf(warp_max(key));
  return fmaxf(top - fabsf(top) * kBiasRounding - underflow_gap(bound), -infinity());
}

}  // namespace anyattn::kernels
