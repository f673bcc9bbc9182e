// The backward's main kernel on Hopper. Blocks are persistent and draw jobs from a counter. Each block has three roles:
// one thread that loads tiles (here), the warpgroups that own keys, and one that makes the queries' gradient.
#pragma once

#include "hopper/backward_keys.cuh"
#include "hopper/backward_queries.cuh"

namespace anyattn::kernels::hopper {

template <class Config>
struct Backward {
  using Layout = BackwardLayout<Config>;
  using Shared = typename Layout::Shared;

  /// Jobs that run at the same time share a head and a part, so that its queries and their sums stay in L2.
  DEVICE static BackwardJob job_at(u32 index, const BackwardParams& params) {
    const BackwardSchedule& schedule = params.schedule;
    const u32 whole = schedule.whole_units;
    const u32 cut_units = schedule.units - whole;
    if (index >= whole + cut_units * schedule.parts) return {.tiles = -1};

    const bool cut = index >= whole;
    const u32 unit = cut ? whole + (index - whole) % cut_units : index;
    const u32 matrix = unit / schedule.key_tiles;
    const int key_tile = int(unit % schedule.key_tiles);
    BackwardJob job{int(matrix / params.sizes.heads), int(matrix % params.sizes.heads), key_tile * Layout::kKeys};
    job.sum_slot = cut ? int(matrix / params.sizes.group * schedule.key_tiles + key_tile - whole) : -1;

    const Mask<Config> mask(params.mask, params.sizes, job.batch, job.head);
    const KeyTile next = mask.next_key_tile(key_tile);
    const bool hidden = next.index != key_tile;
    job.partial = int(hidden || next.partial);
    if (hidden && !Config::one_key_tile) return job;  // the only tile always runs, as nothing else writes dQ

    job.first_tile = mask.first_query(job.first_key) / kBackwardQueries;
    job.tiles = max(schedule.query_tiles - job.first_tile, 0);
    if (cut) {
      const u32 part = (index - whole) / cut_units;
      const int skipped = int(job.tiles * part / schedule.parts);
      job.first_tile += skipped;
      job.tiles = int(job.tiles * (part + 1) / schedule.parts) - skipped;
    }
    return job;
  }

  DEVICE static void load(const BackwardParams& params, Shared& shared) {
    Cursor<Layout::kJobStages> job_at_ring;
    Cursor<Layout::kQueryStages> query_at;
    for (u32 index = blockIdx.x;; index = gridDim.x + atomicAdd(params.buffers.next_job, 1), job_at_ring.advance()) {
      const BackwardJob job = job_at(index, params);
      shared.job_ring.wait_empty(job_at_ring);
      shared.job[job_at_ring.stage()] = job;
      constexpr int kJobBytes = Layout::KeyTileData::bytes + Layout::ValueTile::bytes;
      ptx::Barrier& job_full = shared.job_ring.expect(job_at_ring, job.tiles > 0 ? kJobBytes : 0);
      if (job.tiles < 0) return;
      if (job.tiles == 0) continue;

      const int key_head = int(u32(job.head) / params.sizes.group);
      shared.key[job_at_ring.stage()].load(params.key, job_full, job.batch, key_head, job.first_key);
      shared.value[job_at_ring.stage()].load(params.value, job_full, job.batch, key_head, job.first_key);

      const auto* statistics =
          params.buffers.statistics + i64(job.batch * params.sizes.heads + job.head) * params.schedule.query_tiles;
#pragma unroll 1
      for (int tile = job.first_tile; tile < job.first_tile + job.tiles; ++tile, query_at.advance()) {
        shared.query_ring.wait_empty(query_at);
        ptx::Barrier& full = shared.query_ring.expect(
            query_at, Layout::QueryTile::bytes + Layout::GradOutputTile::bytes + sizeof(*statistics));
        const int query = tile * kBackwardQueries;
        shared.query[query_at.stage()].load(params.query, full, job.batch, job.head, query);
        shared.grad_output[query_at.stage()].load(params.grad_output, full, job.batch, job.head, query);
        ptx::load_bulk(shared.statistics[query_at.stage()], statistics + tile, full);
      }
    }
  }

  DEVICE static void run(const BackwardParams& params) {
    Shared& shared = shared_memory<Shared>();
    if (threadIdx.x == 0) {
      ptx::prefetch(params.query);
      ptx::prefetch(params.key);
      ptx::prefetch(params.value);
      ptx::prefetch(params.grad_output);
      shared.job_ring.init(1, 4 * (Layout::kKeyWarpgroups + 1));
      shared.query_ring.init(1, 4 * Layout::kKeyWarpgroups);
      shared.scores_ring.init(Layout::kKeys / 16, 4);
      ptx::fence_async();
    }
    __syncthreads();
    ptx::follow_previous_kernel();

    const int warpgroup = uniform(int(threadIdx.x / 128));
    if (warpgroup == 0) {
      ptx::set_registers<Layout::kLaunchRegisters, Layout::kLoadRegisters>();
      if (threadIdx.x == 0) load(params, shared);
    } else if (warpgroup == 1) {
      ptx::set_registers<Layout::kLaunchRegisters, Layout::kQueryRegisters>();
      QueryWorker<Config>(params, shared).run();
    } else {
      ptx::set_registers<Layout::kLaunchRegisters, Layout::kKeyRegisters>();
      if constexpr (!Layout::kSplitRoles) {
        KeyWorker<Config, true, true>(params, shared, warpgroup - 2).run();
      } else if (warpgroup == 2) {
        KeyWorker<Config, true, false>(params, shared, 0).run();
      } else {
        KeyWorker<Config, false, true>(params, shared, 1).run();
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(BackwardLayout<Config>::kThreads, 1)
    anyattn_hopper_backward(const __grid_constant__ BackwardParams params) {
  Backward<Config>::run(params);
}

}  // namespace anyattn::kernels::hopper
