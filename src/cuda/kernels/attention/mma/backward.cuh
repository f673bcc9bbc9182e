// The backward's main kernel by mma.sync: the order of a block's loads and products. One block for each work tile and
// split.
#pragma once

#include "attention/mma/backward_block.cuh"
#include "attention/mma/cooperative_group.cuh"
#include "common/accumulator.cuh"

namespace anyattn::kernels::mma {

template <class Config>
class Backward {
  using Block = BackwardBlock<Config>;
  using Scores = typename Block::Scores;
  using Sums = typename Block::Sums;
  using Weights = typename Block::Weights;
  static constexpr int kCount = Block::kCount;

  static constexpr int kFlushTokens = Config::element == DType::float32 ? kFloatFlushTokens : 0;
  using KeyLevel = LocalAccumulators<kFlushTokens, Block::kSumCount, Block::kKeySums>;
  using ValueLevel = LocalAccumulators<kFlushTokens, Block::kSumCount, Block::kValueSums>;

 public:
  DEVICE static void run(const BackwardParams& params) {
    auto& shared = shared_memory<typename Block::Shared>();
    ptx::follow_previous_kernel();
    u32 index = blockIdx.x;
    if constexpr (Block::Order::kActive ||
                  Block::kSplitHead) {  // blocks may start in any order, but work tiles must not
      if (threadIdx.x == 0) shared.index = atomicAdd(params.buffers.counters, 1);
      __syncthreads();
      index = shared.index;
    }
    Block block(params, shared, index);
    if constexpr (Config::int8) {
      if (block.work().steps > 0) block.load_key_bytes();
    }

    Sums sums{};
    typename KeyLevel::Memory key_memory;
    typename ValueLevel::Memory value_memory;
    KeyLevel key_level(key_memory);
    ValueLevel value_level(value_memory);
    const auto after_step = [&](int step) {
      key_level.template flush_if_due<Config::tile_queries>(step, sums.keys);
      value_level.template flush_if_due<Config::tile_queries>(step, sums.values);
    };
    if constexpr (Block::kSplitHead) {
      sum_split(block, sums, after_step, {index, params.buffers.groups});
    } else if constexpr (Block::kPaired) {
      sum_paired(block, sums);
    } else {
      sum_whole(block, sums, after_step);
    }
    key_level.add_flushed(sums.keys);
    value_level.add_flushed(sums.values);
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
    // In int8 the first product is too short to hide the loads' arithmetic.
    constexpr bool kLoadsLate = Config::int8;
    const int steps = block.work().steps;
    if (steps > 0) {
      block.load_keys(0, 0);
      block.load_values(0, 0);
    }
    const auto load = [&](u32 step, int stage, bool wanted) { block.load_queries(stage, int(step), 0, true, wanted); };
    Pipeline<Config::stages, true, decltype(load)> pipeline(steps, load);
    // Half of the warps make a late dQ first and half last, so that some multiply while others take exponentials.
    const bool first_half = uniform(int(threadIdx.x)) < Block::kThreads / 2;

#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int stage = pipeline.stage();
      Scores scores[kCount];
      Scores grad_scores[kCount] = {};
      clear_scores(scores);
      const auto dense = block.dense_tiles(step, stage);
      pipeline.begin();
      if (kLate && step > 0 && first_half) block.add_grad_query(step - 1, 0);
      block.add_scores(scores, stage);
      if (!kLoadsLate) pipeline.load_next();
      if (ElementMask<Config>::kCleansKeys && step == 0) block.make_keys_finite(0);
      block.signal_added(step - 1 - int(kLate));
      const Weights weights = block.differentiate(scores, grad_scores, dense, step, stage);
      if (kLoadsLate) pipeline.load_next();
      block.add_sums(sums, weights, stage);

      if (kLate && step > 0 && !first_half) block.add_grad_query(step - 1, 0);
      block.await_order(step);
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

  /// A round is two steps. Each warp of a pair makes the weights and the dQ of one. In between, all sum over both.
  DEVICE static void sum_paired(Block& block, Sums& sums) {
    const int steps = block.work().steps;
    const int side = uniform(Block::side());
    // With four stages, a round's loads run beside the whole round before. With two, only beside its dQ.
    constexpr bool kAhead = Config::stages == 4;
    const auto load_round = [&](int first) {
#pragma unroll
      for (int step = first; step < first + 2; ++step)
        block.load_queries(step % Config::stages, min(step, steps - 1), 0, true, step < steps);
    };
    if (steps > 0) {
      block.load_keys(0, 0);
      block.load_values(0, 0);
      load_round(0);
    }

#pragma unroll 1
    for (int first = 0; first < steps; first += 2) {
      const int end = min(first + 2, steps);
      const int own = first + side, stage = own % Config::stages;
      const auto dense = block.dense_tiles(min(own, end - 1), stage);
      if constexpr (kArchitecture >= 80) ptx::wait_copies();
      __syncthreads();
      block.signal_added(first - 1);
      if (own < end) {
        Scores scores[kCount];
        Scores grad_scores[kCount] = {};
        clear_scores(scores);
        block.add_scores(scores, stage);
        if constexpr (kAhead) load_round(first + 2);
        block.share(block.differentiate(scores, grad_scores, dense, own, stage), stage);
      }
      block.await_order(end - 1);
      __syncthreads();
      if (ElementMask<Config>::kCleansKeys && first == 0) {
        if (side == 0) block.make_keys_finite(0);
        __syncthreads();
      }
      if (kAhead && end == first + 2) {
        add_sums_beside_grad_query(block, sums, first);
        continue;
      }
#pragma unroll 1
      for (int step = first; step < end; ++step) {
        block.add_shared_to_values(sums, step % Config::stages);
        block.add_shared_to_keys(sums, step % Config::stages);
      }
      if (!kAhead && end < steps) {
        __syncthreads();
        load_round(end);
      }
      if (own < end) block.add_grad_query(own, 0);
    }
  }

  /// A round's dQ takes as long to leave the multiprocessor as its dK and dV take to sum, so it goes bit by bit.
  DEVICE static void add_sums_beside_grad_query(Block& block, Sums& sums, int first) {
    constexpr int kParts = 4 * Config::tile_queries / 16;
    // Left to itself, the assembler sends it in a few bursts. Keeping it from that takes registers.
    constexpr bool kKeepsParts = Block::kKeySums + Block::kValueSums + Block::kPieceColumns <= 144;
    auto grad_query = block.grad_query(first + Block::side(), 0);
    int part = 0;
    const auto deliver = [&] {
      block.template deliver_part<kParts>(grad_query, part++);
      if constexpr (kKeepsParts) ptx::scheduling_fence();
    };
#pragma unroll
    for (int step = first; step < first + 2; ++step) {
      block.add_shared_to_values(sums, step % Config::stages, deliver);
      block.add_shared_to_keys(sums, step % Config::stages, deliver);
    }
  }

  /// In each of its group's rounds, a block streams all splits of the four operands to make one step's weights, in the
  /// forward's order. Then it streams its own split of Q and dO for all of the round's steps.
  template <class AfterStep>
  DEVICE static void sum_split(Block& block, Sums& sums, const AfterStep& after_step,
                               const CooperativeGroup<Config::group_blocks, Block::kThreads, Weights>& group) {
    constexpr int kHeadSplits = Config::head_splits;
    constexpr int kGroup = Config::group_blocks;
    static_assert(2 * kGroup * Block::kThreads * sizeof(Weights) == Config::group_bytes);
    const int steps = block.work().steps;
    const int member = block.split() % kGroup;
    const auto load = [&](u32 item, int stage, bool /*wanted*/) {
      const int first_step = int(item / (kHeadSplits + kGroup)) * kGroup;
      const int place = int(item % (kHeadSplits + kGroup)) + (first_step + member < steps ? 0 : kHeadSplits);
      const bool scoring = place < kHeadSplits;
      const int split = scoring ? place : block.split();
      if (place < kHeadSplits + Config::stages) block.load_keys(stage, split);
      if (scoring) block.load_values(stage, split);
      block.load_queries(stage, first_step + (scoring ? member : place - kHeadSplits), split, place == kHeadSplits - 1);
    };
    const int own_steps = (steps + kGroup - 1 - member) / kGroup;
    Pipeline<Config::stages, false, decltype(load)> pipeline(own_steps * kHeadSplits + steps, load);

#pragma unroll 1
    for (int round = 0, step = 0; step < steps; ++round) {
      if (step + member < steps) {
        Scores scores[kCount];
        Scores grad_scores[kCount] = {};
        clear_scores(scores);
#pragma unroll 1
        for (int split = 0; split < kHeadSplits; ++split) {
          if (split > 0) pipeline.end();
          pipeline.begin();
          if constexpr (!Config::int8) block.add_scores(scores, pipeline.stage());
          block.add_grad_weights(grad_scores, pipeline.stage());
        }
        if constexpr (Config::int8) block.add_scores(scores, pipeline.stage());
        const auto dense = block.dense_tiles(step + member, pipeline.stage());
        group.write(round, member, block.differentiate(scores, grad_scores, dense, step + member, pipeline.stage()));
        pipeline.end();
      }
      group.meet(round);

      const int count = min(kGroup, steps - step);
      Weights weights;
      group.read(round, 0, weights);
#pragma unroll 1
      for (int other = 0; other < count; ++other, ++step) {
        const int stage = pipeline.stage();
        pipeline.begin();
        if (ElementMask<Config>::kCleansKeys && other < Config::stages) block.make_keys_finite(stage);
        if constexpr (Block::Work::kSubtractsCentre) {
          if (other < Config::stages) block.centre_keys(stage);
          __syncwarp();
        }
        block.signal_added(step - 1);
        block.add_sums(sums, weights, stage);
        if (other + 1 < count) group.read(round, other + 1, weights);
        block.await_order(step);
        __syncthreads();
        block.add_grad_query(step, stage);
        pipeline.end();
        after_step(step);
      }
    }
    group.leave();
  }
};

extern "C" __global__ void __launch_bounds__(32 * Config::warps, Config::blocks)
    anyattn_mma_backward(const __grid_constant__ BackwardParams params) {
  Backward<Config>::run(params);
}

}  // namespace anyattn::kernels::mma
