// Ends a forward whose keys were split (split-KV): merges each row's partial sums, always in the same order, and writes
// what the main kernel otherwise does. A warp takes 32 channels of a row, as four runs of 8, and eight splits at once.
#pragma once

#include "attention/output_residual.cuh"
#include "attention/params.hpp"
#include "attention/softmax.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

template <DType Element>
DEVICE Bits<Element> rounded(float x) {
  if constexpr (Element == DType::float32) {
    return x;
  } else {
    return u16(ptx::pack<Element>(x, x));
  }
}

/// One run's sums over some of the splits.
struct CombinedRun {
  PartialRow row{-infinity(), 0, 0};
  float output[8] = {};

  DEVICE void add(const CombinedRun& other) {
    const float reference = fmaxf(row.reference, other.row.reference);
    const float top = reference == -infinity() ? 0.f : reference;
    const float own = ptx::exp2((row.reference - top) * kLog2e);
    const float theirs = ptx::exp2((other.row.reference - top) * kLog2e);
    const auto both = [&](float a, float b) { return __fmaf_rn(a, own, __fmul_rn(b, theirs)); };
    row = {reference, both(row.sum, other.row.sum), both(row.rounded_sum, other.row.rounded_sum)};
#pragma unroll
    for (int i = 0; i < 8; ++i) output[i] = both(output[i], other.output[i]);
  }

  DEVICE CombinedRun of_lane(int distance) const {
    const auto fetch = [&](float x) { return __shfl_xor_sync(kAllLanes, x, distance); };
    CombinedRun other{{fetch(row.reference), fetch(row.sum), fetch(row.rounded_sum)}};
#pragma unroll
    for (int i = 0; i < 8; ++i) other.output[i] = fetch(output[i]);
    return other;
  }
};

extern "C" __global__ void __launch_bounds__(kCombineThreads)
    anyattn_combine_splits(const __grid_constant__ ForwardParams params) {
  constexpr int kRuns = ceil_div(Config::value_size, 8);
  constexpr int kWarpsOfRow = ceil_div(kRuns, 4);
  const Sizes& sizes = params.scoring.sizes;
  const Partials& partials = params.partials;
  const i64 warp = i64(blockIdx.x) * (kCombineThreads / 32) + threadIdx.x / 32;
  const i64 row = warp / kWarpsOfRow;
  const int run = int(warp % kWarpsOfRow) * 4 + lane() % 4;
  const int matrix = int(row / sizes.queries);
  const int query = int(row % sizes.queries);
  ptx::follow_previous_kernel();
  if (matrix >= sizes.batch * sizes.heads) return;

  CombinedRun total;
#pragma unroll 4
  for (u32 split = lane() / 4; split < partials.splits.value; split += 8) {
    const i64 at = row * partials.splits.value + split;
    const float4* source = reinterpret_cast<const float4*>(partials.outputs) + 2 * (at * kRuns + min(run, kRuns - 1));
    const float4 low = source[0];
    const float4 high = source[1];
    total.add({partials.rows[at], {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}});
  }
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2) total.add(total.of_lane(distance));
  if (lane() >= 4 || run >= kRuns) return;

  const auto result = Softmax<Config::element>::finished(total.row.reference, total.row.sum);
  if (run == 0 && params.lse != nullptr) params.lse[row] = result.lse;
  if (run == 0 && params.lse_residual != nullptr) params.lse_residual[row] = result.lse_residual;
  auto* output = row_of<Bits<Config::element>>(params.output, int(params.heads.quotient(matrix)),
                                               int(params.heads.remainder(matrix)), query);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float x = total.output[i] = __fmul_rn(total.output[i], result.normaliser * params.scoring.dropout.factor);
    if (8 * run + i < Config::value_size)
      output[(8 * run + i) * params.output.channel_stride] = rounded<Config::element>(x);
  }
  if constexpr (Config::residual) {
    OutputResidual<Config::element, Config::value_size>::store_run(
        total.output, sums_ratio(total.row.sum, total.row.rounded_sum), params.output_residual, matrix, query,
        sizes.queries, run);
  }
}

}  // namespace anyattn::kernels
