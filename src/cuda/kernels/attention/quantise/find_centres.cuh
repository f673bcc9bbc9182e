// Joins the ColumnStats into the Centres. One block for each Segment, with a thread for each channel.
#pragma once

#include "attention/quantise/segment.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

template <int Width>
DEVICE void find_centre(const ColumnStats* stats, int parts, float* centres, float* reach) {
  constexpr int kChannels = round_up(Width, 8);
  if (threadIdx.x >= kChannels) return;
  const ColumnStats* own = stats + i64(blockIdx.x) * parts * kChannels + threadIdx.x;
  ColumnStats total = own[0];
#pragma unroll 8
  for (int part = 1; part < parts; ++part) total = joined(total, own[part * kChannels]);
  const float centre = total.weight > 0 ? total.sum / total.weight : 0.f;
  const i64 at = i64(blockIdx.x) * kChannels + threadIdx.x;
  centres[at] = centre;
  if (reach != nullptr) reach[at] = fmaxf(fmaxf(total.high - centre, centre - total.low), 0.f);
}

extern "C" __global__ void __launch_bounds__(512)
    anyattn_find_centres(const __grid_constant__ FindCentresParams params) {
  const Centres& centres = params.centres;
  ptx::follow_previous_kernel();
  find_centre<Config::head_size>(params.key_stats, params.parts, centres.key, nullptr);
  if constexpr (Config::float8)
    find_centre<Config::value_size>(params.value_stats, params.parts, centres.value, centres.value_reach);
}

}  // namespace anyattn::kernels
