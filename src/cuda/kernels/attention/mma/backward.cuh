// The backward's main kernel by mma.sync: the order of a block's loads and products. One block for each job and slice.
#pragma once

#include "attention/mma/backward_block.cuh"
#include "attention/mma/team.cuh"
#include "common/accumulator.cuh"

namespace anyattn::kernels::mma {

template <class Config>
class Backward {
  using Block = BackwardBlock<Config>;
  using Scores = typename Block::Scores;
  using Sums = typename Block::Sums;
  using Weights = typename Block::Weights;
  static constexpr int kCount = Block::kCount;

  static constexpr int kDepositTokens = Config::element == DType::float32 ? kFloatDepositTokens : 0;
  using KeyDeposits = LocalDeposits<kDepositTokens, kCount, Block::KeyTile::columns>;
  using ValueDeposits = LocalDeposits<kDepositTokens, kCount, Block::ValueTile::columns>;

 public:
  DEVICE static void run(const BackwardParams& params) {
    auto& shared = shared_memory<typename Block::Shared>();
    ptx::follow_previous_kernel();
    u32 index = blockIdx.x;
    if constexpr (Block::Order::kActive || Block::kSliced) {  // blocks may start in any order, but jobs must not
      if (threadIdx.x == 0) shared.ticket = atomicAdd(params.buffers.counters, 1);
      __syncthreads();
      index = shared.ticket;
    }
    Block block(params, shared, index);
    if constexpr (Config::int8) {
      if (block.job().steps > 0) block.load_key_bytes();
    }

    Sums sums{};
    typename KeyDeposits::Memory key_memory;
    typename ValueDeposits::Memory value_memory;
    KeyDeposits key_deposits(key_memory);
    ValueDeposits value_deposits(value_memory);
    const auto after_step = [&](int step) {
      key_deposits.template take_if_due<Config::tile_queries>(step, sums.keys);
      value_deposits.template take_if_due<Config::tile_queries>(step, sums.values);
    };
    if constexpr (Block::kSliced) {
      sum_slice(block, sums, after_step, {index, params.buffers.teams});
    } else {
      sum_whole(block, sums, after_step);
    }
    key_deposits.withdraw(sums.keys);
    value_deposits.withdraw(sums.values);
    block.deliver(sums);
  }

 private:
  DEVICE static void clear_scores(Scores (&scores)[kCount]) {
#pragma unroll
    for (Scores& x : scores) clear<Operands<Config>::of_scores>(x);
  }

  template <class AfterStep>
  DEVICE static void sum_whole(Block& block, Sums& sums, const AfterStep& after_step) {
    constexpr bool kLate = Block::kLate;
    const int steps = block.job().steps;
    if (steps > 0) {
      block.load_keys(0, 0);
      block.load_values(0, 0);
    }
    const auto load = [&](u32 step, int stage, bool wanted) { block.load_queries(stage, int(step), 0, true, wanted); };
    Pipeline<Config::stages, true, decltype(load)> pipeline(steps, load);
    // Half of the warps make a late dQ first and half last, so that some multiply while others take exponentials.
    const bool first_half = threadIdx.x < Block::kThreads / 2;

#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int stage = pipeline.stage();
      Scores scores[kCount];
      Scores grad_scores[kCount] = {};
      clear_scores(scores);
      pipeline.begin();
      if (kLate && step > 0 && first_half) block.add_grad_query(step - 1, 0);
      block.add_scores(scores, stage);
      pipeline.load_next();
      if (Config::dense_mask && step == 0) block.remove_nans(0);
      block.pass_turn(step - 1 - int(kLate));
      block.add_sums(sums, block.differentiate(scores, grad_scores, step, stage), stage);

      if (kLate && step > 0 && !first_half) block.add_grad_query(step - 1, 0);
      block.await_turn(step);
      if constexpr (!kLate) __syncthreads();
      pipeline.template end<true>();
      if constexpr (!kLate) block.add_grad_query(step, 0);
      after_step(step);
    }
    if (kLate && steps > 0) {
      __syncthreads();
      block.add_grad_query(steps - 1, 0);
    }
  }

  /// In each of its team's rounds, a block streams all slices of the four operands to make one step's weights, in the
  /// forward's order. Then it streams its own slice of Q and dO for all of the round's steps.
  template <class AfterStep>
  DEVICE static void sum_slice(Block& block, Sums& sums, const AfterStep& after_step,
                               const Team<Config::team, Block::kThreads, Weights>& team) {
    constexpr int kSlices = Config::slices;
    constexpr int kTeam = Config::team;
    static_assert(2 * kTeam * Block::kThreads * sizeof(Weights) == Config::team_bytes);
    const int steps = block.job().steps;
    const int member = block.slice() % kTeam;
    const auto load = [&](u32 item, int stage, bool /*wanted*/) {
      const int first_step = int(item / (kSlices + kTeam)) * kTeam;
      const int place = int(item % (kSlices + kTeam)) + (first_step + member < steps ? 0 : kSlices);
      const bool scoring = place < kSlices;
      const int slice = scoring ? place : block.slice();
      if (place < kSlices + Config::stages) block.load_keys(stage, slice);
      if (scoring) block.load_values(stage, slice);
      block.load_queries(stage, first_step + (scoring ? member : place - kSlices), slice, place == kSlices - 1);
    };
    const int own_steps = (steps + kTeam - 1 - member) / kTeam;
    Pipeline<Config::stages, false, decltype(load)> pipeline(own_steps * kSlices + steps, load);

#pragma unroll 1
    for (int round = 0, step = 0; step < steps; ++round) {
      if (step + member < steps) {
        Scores scores[kCount];
        Scores grad_scores[kCount] = {};
        clear_scores(scores);
#pragma unroll 1
        for (int slice = 0; slice < kSlices; ++slice) {
          if (slice > 0) pipeline.end();
          pipeline.begin();
          if constexpr (!Config::int8) block.add_scores(scores, pipeline.stage());
          block.add_grad_weights(grad_scores, pipeline.stage());
        }
        if constexpr (Config::int8) block.add_scores(scores, pipeline.stage());
        team.write(round, member, block.differentiate(scores, grad_scores, step + member, pipeline.stage()));
        pipeline.end();
      }
      team.meet(round);

      const int count = min(kTeam, steps - step);
      Weights weights;
      team.read(round, 0, weights);
#pragma unroll 1
      for (int other = 0; other < count; ++other, ++step) {
        const int stage = pipeline.stage();
        pipeline.begin();
        if (Config::dense_mask && other < Config::stages) block.remove_nans(stage);
        block.pass_turn(step - 1);
        block.add_sums(sums, weights, stage);
        if (other + 1 < count) team.read(round, other + 1, weights);
        block.await_turn(step);
        __syncthreads();
        block.add_grad_query(step, stage);
        pipeline.end();
        after_step(step);
      }
    }
    team.leave();
  }
};

extern "C" __global__ void __launch_bounds__(32 * Config::warps, Config::blocks)
    anyattn_mma_backward(const __grid_constant__ BackwardParams params) {
  Backward<Config>::run(params);
}

}  // namespace anyattn::kernels::mma
