// The backward's main kernel on Hopper. Blocks are persistent and draw work tiles from a counter. Each block has three
// roles: a producer thread that loads tiles (here), the consumer warpgroups that own keys, and one that makes the
// queries' gradient.
#pragma once

#include "attention/hopper/backward_keys.cuh"
#include "attention/hopper/backward_queries.cuh"

namespace anyattn::kernels::hopper {

template <class Config>
struct Backward {
  using Layout = BackwardLayout<Config>;
  using Shared = typename Layout::Shared;
  using Factors = BackwardFactors<Config>;

  DEVICE static void produce(const TmaBackwardParams& params, Shared& shared) {
    Cursor<Layout::kWorkStages> work_at;
    Cursor<Layout::kQueryStages> query_at;
    // A work tile that others wait for must never belong to a block that has not started.
    const u32 assigned = OrderedAdd<Config>::kActive ? 0 : gridDim.x;
    const auto draw = [&] { return assigned + atomicAdd(params.buffers.counters, 1); };
    for (u32 index = assigned > 0 ? blockIdx.x : draw();; index = draw(), work_at.advance()) {
      const auto work = BackwardWork<Config>::at(index, params);
      shared.work_ring.wait_empty(work_at);
      shared.work[work_at.stage()] = work;
      constexpr bool kLoadsCentre = Layout::kSubtractsCentre && !Config::packed;
      constexpr int kWorkBytes = Layout::KeyTile::loaded_bytes + Layout::ValueTile::loaded_bytes +
                                 (kLoadsCentre ? sizeof(shared.centre[0]) : 0) + Factors::kBytesWithKeys;
      ptx::Barrier& work_full = shared.work_ring.expect(work_at, work.steps > 0 ? kWorkBytes : 0);
      if (work.steps < 0) return;
      if (work.steps == 0) continue;

      const int key_head = work.key_head(params);
      Factors::load_with_keys(params, shared, work, work_at.stage(), work_full);
      if constexpr (kLoadsCentre) ptx::load_bulk(shared.centre[work_at.stage()], work.centre(0, params), work_full);
      shared.key[work_at.stage()].load(params.key_maps, work_full, work.batch, key_head, work.first_key);
      shared.value[work_at.stage()].load(params.value_maps, work_full, work.batch, key_head, work.first_key);

#pragma unroll 1
      for (int step = 0; step < work.steps; ++step, query_at.advance()) {
        const int query = work.first_query(step);
        Layout::Biases::fill(shared, query_at.count, work.visit(step).partial, params.bias_map, params.scoring.biases,
                             work.batch, work.head, query, work.first_key);
        Factors::load_ahead(params, shared, work, query, query_at.count);
        constexpr int kRestBytes = Layout::GradOutputTile::loaded_bytes + Factors::kBytesWithGradOutput;
        shared.query_ring.wait_empty(query_at);
        ptx::Barrier* full = &shared.query_ring.expect(
            query_at, Layout::QueryTile::loaded_bytes + (Layout::kGradOutputRing ? 0 : kRestBytes));
        shared.query[query_at.stage()].load(params.query_maps, *full, work.batch, work.head, query);

        const Cursor<Layout::kGradOutputStages> at{query_at.count};
        if constexpr (Layout::kGradOutputRing) {
          shared.grad_output_ring.wait_empty(at);
          full = &shared.grad_output_ring.expect(at, kRestBytes);
        }
        shared.grad_output[at.stage()].load(params.grad_output_maps, *full, work.batch, work.head, query);
        Factors::load_with_grad_output(params, shared, work, query, at.count, *full);
      }
    }
  }

  DEVICE static void run(const TmaBackwardParams& params) {
    Shared& shared = shared_memory<Shared>();
    if (threadIdx.x == 0) {
      Layout::QueryTile::prefetch(params.query_maps);
      Layout::KeyTile::prefetch(params.key_maps);
      Layout::ValueTile::prefetch(params.value_maps);
      Layout::GradOutputTile::prefetch(params.grad_output_maps);
      shared.work_ring.init(1, 4 * (Layout::kKeyWarpgroups + 1));
      shared.query_ring.init(1, 4 * Layout::kKeyWarpgroups);
      if constexpr (Layout::kGradOutputRing) shared.grad_output_ring.init(1, 4 * Layout::kKeyWarpgroups);
      Layout::Biases::init(shared, params.bias_map, 4 * Layout::kKeyWarpgroups);
      shared.scores_ring.init(Layout::kKeys / 16, 4);
      Factors::init(shared);
      ptx::fence_async();
    }
    if (OrderedAdd<Config>::kActive && threadIdx.x < 4) shared.mailboxes[threadIdx.x] = 0;
    if constexpr (Config::sums_rows) shared.ones.template fill<Config::element>();
    Layout::QueryTile::template complete_steps<Layout::kThreads>(shared.query);
    Layout::KeyTile::template complete_steps<Layout::kThreads>(shared.key);
    Layout::ValueTile::template complete_steps<Layout::kThreads>(shared.value);
    Layout::GradOutputTile::template complete_steps<Layout::kThreads>(shared.grad_output);
    __syncthreads();
    // Started early, the next kernel would crowd onto the few multiprocessors that this one leaves free.
    ptx::await_previous_kernel();

    const int warpgroup = uniform(int(threadIdx.x / 128));
    if (warpgroup == 0) {
      ptx::set_registers<Layout::kLaunchRegisters, Layout::kProducerRegisters>();
      if (threadIdx.x == 0) produce(params, shared);
      if (OrderedAdd<Config>::kActive && threadIdx.x / 4 == 8) QueryConsumer<Config>::forward_signals(params, shared);
    } else if (warpgroup == 1) {
      ptx::set_registers<Layout::kLaunchRegisters, Layout::kQueryRegisters>();
      QueryConsumer<Config>(params, shared).run();
    } else {
      ptx::set_registers<Layout::kLaunchRegisters, Layout::kKeyRegisters>();
      if constexpr (!Layout::kSplitRoles) {
        KeyConsumer<Config, true, true>(params, shared, warpgroup - 2).run();
      } else if (warpgroup == 2) {
        KeyConsumer<Config, true, false>(params, shared, 0).run();
      } else {
        KeyConsumer<Config, false, true>(params, shared, 1).run();
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(BackwardLayout<Config>::kThreads, BackwardLayout<Config>::kBlocks)
    anyattn_hopper_backward(const __grid_constant__ TmaBackwardParams params) {
  Backward<Config>::run(params);
}

}  // namespace anyattn::kernels::hopper
