// The exact forward on Hopper. Each warpgroup's exponentials run beside its own product with the values.
#pragma once

#include "attention/hopper/forward_consumer.cuh"

namespace anyattn::kernels::hopper {

template <class Config>
class Forward : public ForwardConsumer<Config, Forward<Config>> {
  using Base = ForwardConsumer<Config, Forward>;
  using Base::dense_tile, Base::finish_sums, Base::finish_values, Base::first_row, Base::release, Base::start_sums,
      Base::start_values, Base::tile_again;
  using Base::key_at_, Base::params_, Base::ping_pong_, Base::shared_, Base::warpgroup_;
  using typename Base::Biases, typename Base::Block, typename Base::Output, typename Base::Scores, typename Base::Work;

  static constexpr int kAtOnce = Biases::kActive || Config::dropout ? 8 : 1;  // elements
  static constexpr int kOverlapped = Scores::size * Config::overlapped_eighths / 8 / kAtOnce * kAtOnce;

 public:
  using Base::Base;
  using RowSoftmax = typename Work::RowSoftmax;

  DEVICE void attend(const Work& work, Output& output, RowSoftmax& softmax, float& rounded_sum) {
    const auto walk = work.walk(params_);
    const Span common = work.mask(params_).common_keys(work.first_query + first_row());
    const int end = uniform(walk.end);
    int position = uniform(walk.first);
    if (position == end) return;

    shared_.query_ring.wait_full(query_at_);
    ResidentRows<Config::element, typename Block::QueryTile, Config::query_in_registers> query(
        shared_.query[query_at_.stage()], 64 * warpgroup_);
    if constexpr (Config::query_in_registers) release(shared_.query_ring, query_at_);

    Scores scores;
    typename Base::Weights weights;
    TwoLevelAccumulator<2 * Output::size, 1> accumulator;
    float4 local[Config::long_rows ? Output::size / 4 : 1];
    const auto flush_memory = [&] { return local + blockIdx.y; };  // as in LocalAccumulators
    float rescale[2];
    Fragment<8> tile_sums;
    const auto start_scores = [&] {
      ptx::wgmma_fence();
      query.start_product(scores, shared_.key[key_at_.stage()]);
      ptx::wgmma_commit();
    };
    const auto needs_mask = [&](const Visit& visit) { return any_lane(TileWalk<Config>::needs_mask(visit, common)); };
    const auto online_step = [&](const auto& dense, bool masked) {
      work.to_weights(scores, softmax, rescale, params_, first_row(), tile_again(walk, position), dense, masked);
    };

    // The first tile sets the reference.
    const auto first_dense = dense_tile(work, walk[position]);
    shared_.key_ring.wait_full(key_at_);
    start_scores();
    bool masked = needs_mask(walk[position]);
    Biases::wait(shared_, key_at_.count);
    ptx::wgmma_wait<0>();
    pin(scores);
    release(shared_.key_ring, key_at_);
    online_step(first_dense, masked);
    Biases::release(shared_, key_at_.previous().count);
    weights.round_from(scores);

    // Each later tile's skip-rescale step starts beside the product of the tile before with its values.
#pragma unroll 1
    while (++position < end) {
      const Visit visit = walk[position];  // early, to hide the load
      start_sums(tile_sums, weights);
      shared_.key_ring.wait_full(key_at_);
      ping_pong_.wait();
      finish_sums(tile_sums, rounded_sum);
      start_scores();
      start_values(output, weights);
      ping_pong_.pass();
      const auto dense = dense_tile(work, visit);
      masked = needs_mask(visit);
      Biases::wait(shared_, key_at_.count);
      ptx::wgmma_wait<1>();
      pin(scores);

      bool online = !Work::is_quick(dense) || masked || !softmax.may_skip_rescale();
      float sum[2] = {};
      if (!online) {
        softmax.template skip_rescale_part<0, kOverlapped>(scores, params_.scoring.scale, dense, sum);
        work.template drop<0, kOverlapped>(scores, params_, first_row(), visit.tile);
      }
      pin(scores);
      finish_values(output, weights);
      // Opaque, or the compiler merges the two tests, and with two places that wait it copies the output's registers.
      if (ScoreTransform<Config>::kPlain && ptx::opaque(int(online)) == 0) {
        softmax.template skip_rescale_part<kOverlapped, Scores::size>(scores, params_.scoring.scale, dense, sum);
        work.template drop<kOverlapped, Scores::size>(scores, params_, first_row(), visit.tile);
        weights.round_from(scores);
        online = !softmax.template accept<Biases::kActive>(sum);
        if (online) query.warp_product(scores, shared_.key[key_at_.stage()]);
      }
      release(shared_.key_ring, key_at_);
      if (online) {
        online_step(dense, masked);
        output.scale_rows(rescale);
        if constexpr (Block::kSumsApart) rounded_sum *= own_row(rescale[0], rescale[1]);
        accumulator.scale_rows(rescale);
        weights.round_from(scores);
      }
      Biases::release(shared_, key_at_.previous().count);
      if constexpr (Config::long_rows) {
        if (u32(position) % (kHalfFlushTokens / Config::tile_keys) == 0) accumulator.flush(flush_memory(), output);
      }
    }
    if constexpr (!Config::query_in_registers) release(shared_.query_ring, query_at_);
    start_sums(tile_sums, weights);
    finish_sums(tile_sums, rounded_sum);
    start_values(output, weights);
    finish_values(output, weights);
    if constexpr (Config::long_rows) accumulator.add_flushed(flush_memory(), output);
  }

 private:
  Cursor<Block::kQueryStages> query_at_;
};

extern "C" __global__ void __launch_bounds__(ForwardBlock<Config>::kThreads, ForwardBlock<Config>::kBlocks)
    anyattn_hopper_forward(const __grid_constant__ TmaForwardParams params) {
  ForwardBlock<Config>::run<Forward<Config>>(params);
}

}  // namespace anyattn::kernels::hopper
