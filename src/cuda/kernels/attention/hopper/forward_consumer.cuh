// What a consumer warpgroup of the forwards on Hopper does around its main loop.
#pragma once

#include "attention/hopper/forward_block.cuh"

namespace anyattn::kernels::hopper {

/// `Loop` derives from this. Its `attend` takes a work tile through all its keys, with one turn of the ping-pong for
/// each tile of them after the first.
template <class Config, class Loop>
class ForwardConsumer {
 public:
  using Block = ForwardBlock<Config>;
  using Work = ForwardWork<Config>;
  using Biases = BiasRing<Config>;
  using Output = typename Block::Output;
  using Scores = Fragment<Config::tile_keys>;
  using Weights = PackedFragment<Operands<Config>::of_output, Config::tile_keys>;

  DEVICE ForwardConsumer(const TmaForwardParams& params, typename Block::Shared& shared, int warpgroup)
      : params_(params), shared_(shared), warpgroup_(warpgroup), ping_pong_(warpgroup) {}

  DEVICE void run() {
    for (u32 index = blockIdx.x, turn = 0; index < params_.scheduler.count;
         index = Config::block_mask ? shared_.drawn.take({turn++}) : index + gridDim.x) {
      const Work work(params_.scheduler.work(index), params_);
      if (!Config::block_mask && !params_.scheduler.includes(index, warpgroup_)) return stand_by(work);
      typename Block::Output output{};
      typename Loop::RowSoftmax softmax;
      float rounded_sum = 0;
      static_cast<Loop*>(this)->attend(work, output, softmax, rounded_sum);
      constexpr int kColumns = Block::kColumns;
      if constexpr (Block::kOnesInValues) rounded_sum = own_row(output[kColumns / 2], output[kColumns / 2 + 2]);
      // Finding the work tile again is cheaper than holding it in registers.
      Work(params_.scheduler.work(ptx::opaque(int(index))), params_)
          .store(reinterpret_cast<Fragment<kColumns>&>(output), softmax, rounded_sum, params_, first_row(),
                 {0, Config::value_size});
    }
  }

 protected:
  DEVICE int first_row() const { return 64 * warpgroup_ + 16 * warp_in_group(); }

  DEVICE void start_values(Output& output, Weights& weights) {
    shared_.value_ring.wait_full(value_at_);
    pin(output, weights);
    ptx::wgmma_fence();
    start_adding(output, weights, shared_.value[value_at_.stage()]);
    ptx::wgmma_commit();
  }

  DEVICE void finish_values(Output& output, Weights& weights) {
    ptx::wgmma_wait<0>();
    pin(output, weights);
    release(shared_.value_ring, value_at_);
  }

  /// These two add up the rounded weights, where the values have no ones for that.
  DEVICE static void start_sums(Fragment<8>& tile_sums, Weights& weights) {
    if constexpr (Block::kSumsApart) {
      const u32 ones[2] = {ptx::pack<Config::element>(1, 1), ptx::pack<Config::element>(1, 1)};
      tile_sums = {};
#pragma unroll
      for (int step = 0; step < Weights::steps; ++step)
        ptx::mma<Config::element>(tile_sums.x, weights.step(step), ones);
    }
  }
  DEVICE static void finish_sums(const Fragment<8>& tile_sums, float& rounded_sum) {
    if constexpr (Block::kSumsApart) {
      rounded_sum += own_row(tile_sums[0], tile_sums[2]);
      ptx::pin(rounded_sum);
      ptx::scheduling_fence();  // or all four sums are held through the next products
    }
  }

  DEVICE auto dense_tile(const Work& work, const Visit& visit) const {
    return work.mask(params_).dense_tile(work.first_query, visit, first_row(), Biases::staged(shared_, key_at_.count));
  }

  /// Opaque, or the entry's address is kept in registers for this.
  DEVICE static int tile_again(const auto& walk, int position) {
    return walk[TileWalk<Config>::kSkipsKeyTiles ? ptx::opaque(position) : position].tile;
  }

  template <int Stages>
  DEVICE static void release(Ring<Stages>& ring, Cursor<Stages>& at) {
    ring.release(at);
    at.advance();
  }

  const TmaForwardParams& params_;
  typename Block::Shared& shared_;
  int warpgroup_;
  PingPong<Block::kWarpgroups, Config::ping_pong> ping_pong_;
  Cursor<Block::kKeyStages> key_at_;
  Cursor<Block::kValueStages> value_at_;

 private:
  /// Lets the tiles and the ping-pong of the block's last work tile go by.
  DEVICE void stand_by(const Work& work) {
    const auto let_go = [](auto& ring, auto& at) {
      ring.wait_full(at);
      release(ring, at);
    };
    const auto let_keys_go = [&] {
      Biases::wait(shared_, key_at_.count);
      Biases::release(shared_, key_at_.count);
      let_go(shared_.key_ring, key_at_);
    };
    const auto walk = work.walk(params_);
    if (walk.first == walk.end) return;
    let_keys_go();
#pragma unroll 1
    for (int position = walk.first + 1; position < walk.end; ++position) {
      ping_pong_.wait();
      ping_pong_.pass();
      let_keys_go();
      let_go(shared_.value_ring, value_at_);
    }
  }
};

}  // namespace anyattn::kernels::hopper
