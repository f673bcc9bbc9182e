// The 8-bit forward on Hopper.
//
// Its products are so short that a warpgroup's time goes into the steps between them. So three warpgroups take turns,
// where the exact forward has two. They have no registers for scores and weights at once, and wait for each product.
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
  static constexpr int kFlushTiles = 2048 / Config::tile_keys;  // in FP8
  static constexpr bool kBiased = Block::kBiasedScores;
  static constexpr int kTurn = Config::trial & 3;

 public:
  using Base::Base;
  using RowSoftmax = IntegerSoftmax<Operands<Config>::of_output, kBiased, Config::tile_keys / kRunKeys>;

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
    const auto rescale = [&](const float(&factors)[2]) {
      output.scale_rows(factors);
      if constexpr (Block::kSumsApart) rounded_sum *= own_row(factors[0], factors[1]);
      if constexpr (Config::float8) accumulator().scale_rows(factors);
    };

    // A turn lasts from one tile's product with its values to the start of the next tile's scores.
    shared_.key_ring.wait_full(key_at_);
#pragma unroll 1
    for (bool has_turn = false;; has_turn = true) {
      const Visit visit = walk[position];
      const u32 stage = key_at_.stage();
      Scores scores;
      if (kTurn == 1 && has_turn) ping_pong_.wait();
      if (kTurn == 3 && has_turn) ping_pong_.pass();
      ptx::wgmma_fence();
      if constexpr (kBiased) shared_.integer_zero.start_filling(scores);
      query.start_product(scores, shared_.key[stage], kBiased);
      ptx::wgmma_commit();
      if (kTurn < 2 && has_turn) ping_pong_.pass();
      const auto dense = dense_tile(work, visit);
      const bool masked = TileWalk<Config>::needs_mask(visit, common);
      const typename RowSoftmax::Factors factors(shared_.scales.runs[stage], query_scales(), params_.scoring.scale);
      const bool general = any_lane(ptx::opaque(int(factors.suit())) == 0 || dense.partial || masked);
      Biases::wait(shared_, key_at_.count);
      ptx::wgmma_wait<0>();
      if (kTurn == 2 && has_turn) ping_pong_.pass();
      pin(scores);

      typename Base::Weights weights;
      if (!general && softmax.make_room(scores, factors, rescale)) {
        softmax.to_weights(scores, factors);
        weights.round_from(scores);
        pin(weights);  // or both branches end before the rounding, which then waits for the last exponential
      } else {
#pragma unroll
        for (int i = 0; i < Scores::size; ++i)
          scores[i] = dequantise<kBiased>(scores[i], of_column(shared_.scales.keys[stage], i));
        const float2 rows = query_scales();
        scores.scale_rows({rows.x, rows.y});
        float shrink[2];
        work.to_weights(scores, softmax, shrink, params_, first_row(), tile_again(walk, position), dense,
                        any_lane(masked));
        weights.round_from(scores);
        rescale(shrink);
      }
      Biases::release(shared_, key_at_.count);
      release(shared_.key_ring, key_at_);

      Fragment<8> tile_sums;
      start_sums(tile_sums, weights);
      finish_sums(tile_sums, rounded_sum);
      const bool more = ++position < end;
      if (kTurn != 1 && more) ping_pong_.wait();
      start_values(output, weights);
      if (more) shared_.key_ring.wait_full(key_at_);
      finish_values(output, weights);
      if (!more) break;
      if constexpr (Config::float8) {
        if (u32(position) % kFlushTiles == 0) accumulator().flush(second_level(), output);
      }
    }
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
