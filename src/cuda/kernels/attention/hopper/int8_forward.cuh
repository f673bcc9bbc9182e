// The 8-bit forward on Hopper.
//
// Its products are so short that a warpgroup's time goes into the steps between them. So up to head size 128, three
// warpgroups take turns. They have no registers for scores and weights at once, and wait for each product.
#pragma once

#include "attention/hopper/forward_consumer.cuh"
#include "attention/hopper/integer_softmax.cuh"
#include "attention/quantise/quantise_queries.cuh"

namespace anyattn::kernels::hopper {

template <class Config>
class Int8Forward : public ForwardConsumer<Config, Int8Forward<Config>> {
  using Base = ForwardConsumer<Config, Int8Forward>;
  using Base::dense_tile, Base::finish_sums, Base::finish_values, Base::first_row, Base::release, Base::start_sums,
      Base::start_values, Base::tile_again;
  using Base::key_at_, Base::params_, Base::ping_pong_, Base::shared_, Base::warpgroup_;
  using typename Base::Biases, typename Base::Block, typename Base::Output, typename Base::Scores, typename Base::Work;

  static_assert(Config::tile_keys % kRunKeys == 0);
  static constexpr int kFlushTiles = 2048 / Config::tile_keys;       // in FP8
  static constexpr bool kOverlaps = Config::overlapped_eighths > 0;  // then all the exponentials do

 public:
  using Base::Base;
  using RowSoftmax = IntegerSoftmax<Operands<Config>::of_output, Config::tile_keys / kRunKeys>;

  DEVICE void attend(const Work& work, Output& output, RowSoftmax& softmax, float& rounded_sum) {
    quantise_queries(work);
    const auto walk = work.walk(params_);
    const Span common = work.mask(params_).common_keys(work.first_query + first_row());
    const int end = uniform(walk.end);
    int position = uniform(walk.first);
    if (position == end) return;

    ResidentRows<DType::int8, typename Block::QueryTile, Config::query_in_registers> query(shared_.query[0],
                                                                                           64 * warpgroup_);
    if constexpr (Config::float8) accumulator() = {};
    Scores scores;
    typename Base::Weights weights;
    float shrink[2];
    const auto start_scores = [&] {
      ptx::wgmma_fence();
      shared_.integer_zero.start_filling(scores);
      query.start_product(scores, shared_.key[key_at_.stage()], /*add=*/true);
      ptx::wgmma_commit();
    };
    const auto find_factors = [&] {
      return typename RowSoftmax::Factors(shared_.scales.runs[key_at_.stage()], query_scales(), params_.scoring.scale);
    };
    const auto online_step = [&](const auto& dense, bool masked, bool biased = true) {
#pragma unroll
      for (int i = 0; i < Scores::size; ++i) {
        const float scale = of_column(shared_.scales.keys[key_at_.stage()], i);
        scores[i] = biased ? dequantise<true>(scores[i], scale) : dequantise<false>(scores[i], scale);
      }
      const float2 rows = query_scales();
      scores.scale_rows({rows.x, rows.y});
      work.to_weights(scores, softmax, shrink, params_, first_row(), tile_again(walk, position), dense, masked);
      weights.round_from(scores);
    };
    const auto rescale = [&] {
      output.scale_rows(shrink);
      if constexpr (Block::kSumsApart) rounded_sum *= own_row(shrink[0], shrink[1]);
      if constexpr (Config::float8) accumulator().scale_rows(shrink);
    };
    // Each branch rounds the weights itself. Where branches meet first, the assembler spills and repacks them.
    const auto accept = [&](typename RowSoftmax::Sums sums) {
      if (!softmax.overflow(sums)) {
        weights.round_from(scores);
        pin(weights);
        return softmax.add(sums);
      }
      if (Config::float8 && softmax.make_room(scores, sums, shrink)) {
        weights.round_from(scores);
        softmax.add(sums);
      } else {
        query.warp_product(scores, shared_.key[key_at_.stage()]);
        online_step(NoDenseTile{}, /*masked=*/false, /*biased=*/false);
      }
      rescale();
    };
    const auto finish_tile = [&] {
      Biases::release(shared_, key_at_.count);
      release(shared_.key_ring, key_at_);
      Fragment<8> tile_sums;
      start_sums(tile_sums, weights);
      finish_sums(tile_sums, rounded_sum);
    };

    // The first tile sets the reference.
    {
      const auto dense = dense_tile(work, walk[position]);
      shared_.key_ring.wait_full(key_at_);
      start_scores();
      const bool masked = TileWalk<Config>::needs_mask(walk[position], common);
      const auto factors = find_factors();
      const bool online = any_lane(!factors.suit() || dense.partial || masked);
      Biases::wait(shared_, key_at_.count);
      ptx::wgmma_wait<0>();
      pin(scores);
      if (online || !softmax.start(scores, factors)) {
        online_step(dense, any_lane(masked));
      } else {
        softmax.add(softmax.to_weights(scores, factors));
        weights.round_from(scores);
      }
      finish_tile();
    }

#pragma unroll 1
    while (++position < end) {
      const Visit visit = walk[position];  // early, to hide the load
      if constexpr (kOverlaps) {
        shared_.key_ring.wait_full(key_at_);
        ping_pong_.wait();
        start_scores();
        start_values(output, weights);
      } else {
        ping_pong_.wait();
        start_values(output, weights);
        shared_.key_ring.wait_full(key_at_);
        finish_values(output, weights);
        start_scores();
      }
      ping_pong_.pass();
      const auto dense = dense_tile(work, visit);
      const bool masked = TileWalk<Config>::needs_mask(visit, common);
      const auto factors = find_factors();
      const bool suits = ptx::opaque(int(factors.suit()) & int(softmax.is_settled())) != 0;
      bool online = any_lane(!suits || dense.partial || masked);
      Biases::wait(shared_, key_at_.count);
      ptx::wgmma_wait<kOverlaps ? 1 : 0>();
      pin(scores);

      typename RowSoftmax::Sums sums;
      if constexpr (kOverlaps) {
        if (!online) sums = softmax.to_weights(scores, factors);
        pin(scores);
        finish_values(output, weights);
        online = ptx::opaque(int(online)) != 0;  // as in forward.cuh
      }
      if (online) {
        online_step(dense, any_lane(masked));
        rescale();
      } else {
        accept(kOverlaps ? sums : softmax.to_weights(scores, factors));
      }
      finish_tile();
      if constexpr (Config::float8) {
        if (u32(position) % kFlushTiles == 0 && position + kFlushTiles / 2 < end)
          accumulator().flush(second_level(), output);
      }
    }
    start_values(output, weights);
    finish_values(output, weights);
    if constexpr (Config::float8) accumulator().add_flushed(second_level(), output);
  }

 private:
  /// Leaves the warpgroup's bytes in its rows of the shared tile.
  DEVICE void quantise_queries(const Work& work) {
    constexpr int kFirstBarrier = 8;  // after those of the ping-pong
    QuantisedQueries<Config> queries(params_, work.batch, work.head, work.first_query + first_row());
    const u32 thread = consumer_thread();
    ptx::named_sync(kFirstBarrier + warpgroup_, 128);
#pragma unroll
    for (int step = 0; step < queries.kSteps; ++step)
      ptx::store_matrices(shared_.query[0].address(thread / 32 * 16 + thread % 16, step, thread / 16 % 2),
                          queries.bytes + 4 * step);
    if (thread_column() == 0) query_scales() = {queries.scales[0], queries.scales[1]};
    ptx::fence_async();
    ptx::named_sync(kFirstBarrier + warpgroup_, 128);
  }

  /// Opaque, or the addresses that follow from it are kept in registers.
  DEVICE static u32 consumer_thread() { return ptx::opaque(int(threadIdx.x)) - 128; }
  DEVICE float2& query_scales() const { return shared_.scales.queries[consumer_thread() / 4]; }
  DEVICE auto& accumulator() {
    return Block::kSharedAccumulators ? shared_.second_level.of_thread[consumer_thread()] : accumulator_;
  }
  DEVICE float4* second_level() const { return shared_.second_level.sums[0] + consumer_thread(); }

  typename Block::Accumulator accumulator_;
};

extern "C" __global__ void __launch_bounds__(ForwardBlock<Config>::kThreads, ForwardBlock<Config>::kBlocks)
    anyattn_hopper_int8_forward(const __grid_constant__ TmaForwardParams params) {
  ForwardBlock<Config>::run<Int8Forward<Config>>(params);
}

}  // namespace anyattn::kernels::hopper
