// Ends a forward whose keys were split (split-KV): merges each row's partial sums, always in the same order, and writes
// what the main kernel otherwise does. A thread takes a run of 8 channels, or shares its splits with other lanes.
#pragma once

#include "attention/combined_run.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

extern "C" __global__ void __launch_bounds__(kCombineThreads)
    anyattn_combine_splits(const __grid_constant__ CombineParams params) {
  using Run = CombinedRun<Config>;
  const Partials& partials = params.partials;
  const u32 splits = partials.splits.value;
  const u32 runs_of_warp = 32U / params.lanes;
  const u64 item = (u64{blockIdx.x} * (kCombineThreads / 32) + threadIdx.x / 32) * runs_of_warp + lane() % runs_of_warp;
  const u32 rows = u32(params.batch) * params.heads * params.queries;
  const bool exists = item / Run::kRuns < rows;
  const u32 row = exists ? u32(item / Run::kRuns) : 0;
  const int run = int(item % Run::kRuns);
  const u32 matrix = row / params.queries;
  const u32 batch = matrix / params.heads;
  ptx::follow_previous_kernel();

  Run total;
#pragma unroll 1
  for (u32 first = lane() / runs_of_warp; first < splits; first += kSplitsAtOnce * params.lanes) {
    Run parts[kSplitsAtOnce];
#pragma unroll
    for (int i = 0; i < kSplitsAtOnce; ++i) {
      if (const u32 split = first + i * params.lanes; split < splits)
        parts[i] = Run::load(partials.rows, partials.outputs, i64{row} * splits + split, run);
    }
    ptx::scheduling_fence();  // or the assembler waits for each load before it starts the next
#pragma unroll
    for (const Run& part : parts) total.add(part);
  }
#pragma unroll 1
  for (u32 distance = runs_of_warp; distance < 32; distance *= 2) total.add(total.of_lane(int(distance)));
  if (exists && lane() < runs_of_warp)
    total.finish(params, int(batch), int(matrix - batch * params.heads), int(row - matrix * params.queries), run);
}

}  // namespace anyattn::kernels
