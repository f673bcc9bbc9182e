// Ends a forward whose keys were split (split-KV): merges each row's partial sums, always in the same order, and writes
// what the main kernel otherwise does. A warp takes 32 channels of a row, as four runs of 8, and eight splits at once.
#pragma once

#include "attention/combined_run.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

extern "C" __global__ void __launch_bounds__(kCombineThreads)
    anyattn_combine_splits(const __grid_constant__ CombineParams params) {
  using Run = CombinedRun<Config>;
  constexpr int kWarpsOfRow = ceil_div(Run::kRuns, 4);
  const Partials& partials = params.partials;
  const i64 warp = i64(blockIdx.x) * (kCombineThreads / 32) + threadIdx.x / 32;
  const i64 row = warp / kWarpsOfRow;
  const int run = int(warp % kWarpsOfRow) * 4 + lane() % 4;
  const int matrix = int(row / params.queries);
  const int query = int(row % params.queries);
  const int batch = matrix / params.heads;
  ptx::follow_previous_kernel();
  if (batch >= params.batch) return;

  Run total;
#pragma unroll 4
  for (u32 split = lane() / 4; split < partials.splits.value; split += 8)
    total.add(
        Run::load(partials.rows, partials.outputs, row * partials.splits.value + split, min(run, Run::kRuns - 1)));
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2) total.add(total.of_lane(distance));
  if (lane() < 4 && run < Run::kRuns) total.finish(params, batch, matrix - batch * params.heads, query, run);
}

}  // namespace anyattn::kernels
