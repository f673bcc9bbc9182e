// The forward on Hopper. A work tile is 64 queries for each consumer warpgroup. Blocks are persistent, and one thread
// of a producer warpgroup loads tiles ahead, across the ends of work tiles.
#pragma once

#include "attention/forward_work.cuh"
#include "attention/hopper/bias_ring.cuh"
#include "common/accumulator.cuh"
#include "common/pipeline.cuh"

namespace anyattn::kernels::hopper {

template <class Config>
struct Forward {
  static constexpr int kWarpgroups = Config::tile_queries / 64;

  static constexpr int kKeys = Config::tile_keys;
  static constexpr int kThreads = 128 * (kWarpgroups + 1);

  static constexpr int kBlocks = Config::paired ? 2 : 1;
  static constexpr int kSharedBytes = Config::paired ? kPairedSharedBytes : kHopperSharedBytes;

  static constexpr int kLaunchRegisters = launch_registers(kBlocks * (kWarpgroups + 1));
  static constexpr int kConsumerRegisters =
      smaller(((kWarpgroups + 1) * kLaunchRegisters - (Config::paired ? 40 : 24)) / kWarpgroups / 8 * 8, 240);
  static constexpr int kProducerRegisters =
      smaller((kWarpgroups + 1) * kLaunchRegisters - kWarpgroups * kConsumerRegisters, 40);

  using Work = ForwardWork<Config>;
  using QueryTile = Tile<Config::tile_queries, Operands<Config>::key_columns, Config::swizzle>;
  using KeyTile = Tile<kKeys, Operands<Config>::key_columns, Config::swizzle>;
  static constexpr int kQueryStages = Config::query_stages;
  using Biases = BiasRing<Config>;

  // The rounded weights are summed by 8 columns of ones after the values. Where registers or shared memory have no room
  // for those, mma.sync sums them.
  static constexpr int kColumns = round_up(Config::value_size, 8);
  static constexpr int kOtherRegisters = 26;  // that a consumer needs beside its fragments
  static constexpr bool kOnesInValues =
      Work::kSumsRounded && (kColumns + 8) / 2 + kKeys * 3 / 4 + kOtherRegisters <= kConsumerRegisters &&
      kQueryStages * sizeof(QueryTile) + 2 * (sizeof(KeyTile) + sizeof(Tile<kKeys, kColumns + 8, Config::swizzle>)) <=
          kSharedBytes - 3072 - Biases::kBytes;
  static constexpr bool kSumsApart = Work::kSumsRounded && !kOnesInValues;

  using Output = Fragment<kColumns + (kOnesInValues ? 8 : 0)>;
  using ValueTile = Either<Config::float8, Tile<kColumns, kKeys / 2, widest_swizzle(kKeys)>,
                           Tile<kKeys, 2 * Output::size, Config::swizzle>>;
  // FP8 flushes its sums to shared memory, and long rows theirs to local memory.
  static constexpr bool kFlushes = Config::float8 || Config::long_rows;
  static constexpr int kFlushKeys = Config::float8 ? 2048 : kHalfFlushTokens;

  struct SecondLevel {
    float4 of_warp[4 * kWarpgroups][Output::size / 4][32];
  };

  // Keys and values take the memory that the queries leave. Keys get the odd stage, as they are held through the
  // softmax.
  static constexpr int kRoom = kSharedBytes - (Config::int8 ? 3072 : 1024) - Biases::kBytes -
                               kQueryStages * int(sizeof(QueryTile)) - (Config::float8 ? int(sizeof(SecondLevel)) : 0);
  static constexpr int kValueStages = smaller(kRoom / int(sizeof(KeyTile) + sizeof(ValueTile)), 4);
  static constexpr int kKeyStages = smaller((kRoom - kValueStages * int(sizeof(ValueTile))) / int(sizeof(KeyTile)), 4);
  static_assert(kValueStages >= 2, "the tiles do not fit in shared memory");

  /// Under a block mask, the producer draws each work tile after the block's first, and hands it to the consumers.
  struct Drawn {
    Ring<1> ring;
    u32 index;

    DEVICE u32 draw(const Cursor<1>& at, int* counter) {
      const u32 next = gridDim.x + atomicAdd(counter, 1);
      ring.wait_empty(at);
      index = next;
      ring.full[0].arrive();
      return next;
    }
    DEVICE u32 take(const Cursor<1>& at) {
      ring.wait_full(at);
      const u32 next = uniform(int(index));
      ring.release(at);
      return next;
    }
  };

  struct Shared : Biases::Tiles {
    QueryTile query[kQueryStages];
    KeyTile key[kKeyStages];
    ValueTile value[kValueStages];
    Ring<kQueryStages> query_ring;
    Ring<kKeyStages> key_ring;
    Ring<kValueStages> value_ring;
    alignas(16) float key_scales[kKeyStages][Config::int8 ? kKeys : 1];
    Either<Config::float8, SecondLevel, Nothing> second_level;
    typename Biases::Barriers bias_ring;
    Drawn drawn;
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  DEVICE static void produce(const TmaForwardParams& params, Shared& shared) {
    Cursor<kQueryStages> query_at;
    Cursor<kKeyStages> key_at;
    Cursor<kValueStages> value_at;
    const auto fill = [](auto& tiles, auto& ring, auto& at, const TensorMap& map, int batch, int head, int token,
                         int more_bytes = 0) {
      ring.wait_empty(at);
      tiles[at.stage()].load(map, ring.expect(at, tiles[0].bytes + more_bytes), batch, head, token);
      at.advance();
    };
    for (u32 index = blockIdx.x, turn = 0; index < params.scheduler.count;
         index = Config::block_mask ? shared.drawn.draw({turn++}, params.scoring.blocks.drawn) : index + gridDim.x) {
      const Work work(params.scheduler.work(index), params);
      const auto walk = work.walk(params);
      const int key_head = work.key_head(params);
      const auto fill_keys = [&](int position) {
        const int tile = walk[position].tile;
        const u32 stage = key_at.stage();
        fill(shared.key, shared.key_ring, key_at, params.key_map, work.batch, key_head, tile * kKeys,
             Config::int8 ? sizeof(shared.key_scales[0]) : 0);
        if constexpr (Config::int8)
          ptx::load_bulk(shared.key_scales[stage], work.key_scales(tile, params), shared.key_ring.full[stage]);
      };
      if (walk.first == walk.end) continue;

      // In the order of use: each tile's values come after the next tile's keys.
      fill(shared.query, shared.query_ring, query_at, params.query_map, work.batch, work.head, work.first_query);
      fill_keys(walk.first);
#pragma unroll 1
      for (int position = walk.first; position < walk.end; ++position) {
        if (position + 1 < walk.end) fill_keys(position + 1);
        const int tile = walk[position].tile;
        if constexpr (Config::float8) {
          fill(shared.value, shared.value_ring, value_at, params.value_map, work.key_matrix(params), tile, 0);
        } else if constexpr (kOnesInValues) {
          shared.value_ring.wait_empty(value_at);
          shared.value[value_at.stage()].template load_first<kColumns>(
              params.value_map, params.value_rest_map, shared.value_ring.expect(value_at, kKeys * kColumns * 2),
              work.batch, key_head, tile * kKeys);
          value_at.advance();
        } else {
          fill(shared.value, shared.value_ring, value_at, params.value_map, work.batch, key_head, tile * kKeys);
        }
      }
    }
  }

  /// A thread of its own loads the biases, which come from further away than the keys, and so must not wait for them.
  DEVICE static void produce_biases(const TmaForwardParams& params, Shared& shared) {
    u32 count = 0;
    for (u32 index = blockIdx.x; index < params.scheduler.count; index += gridDim.x) {
      const Work work(params.scheduler.work(index), params);
      const auto walk = work.walk(params);
#pragma unroll 1
      for (int position = walk.first; position < walk.end; ++position) {
        const Visit visit = walk[position];
        Biases::fill(shared, count++, visit.partial, params.bias_map, params.scoring.biases, work.batch, work.head,
                     work.first_query, visit.tile * kKeys);
      }
    }
  }

  /// One warpgroup.
  class Consumer {
   public:
    DEVICE Consumer(const TmaForwardParams& params, Shared& shared, int warpgroup)
        : params_(params), shared_(shared), warpgroup_(warpgroup), ping_pong_(warpgroup) {}

    DEVICE void run() {
      for (u32 index = blockIdx.x, turn = 0; index < params_.scheduler.count;
           index = Config::block_mask ? shared_.drawn.take({turn++}) : index + gridDim.x) {
        const Work work(params_.scheduler.work(index), params_);
        if (!Config::block_mask && !params_.scheduler.includes(index, warpgroup_)) return stand_by(work);
        Output output{};
        RowSoftmax softmax;
        float rounded_sum = 0;
        attend(work, output, softmax, rounded_sum);
        if constexpr (kOnesInValues) rounded_sum = own_row(output[kColumns / 2], output[kColumns / 2 + 2]);
        // Finding the work tile again is cheaper than holding it in registers.
        Work(params_.scheduler.work(ptx::opaque(int(index))), params_)
            .store(reinterpret_cast<Fragment<kColumns>&>(output), softmax, rounded_sum, params_, first_row(),
                   {0, Config::value_size});
      }
    }

   private:
    using RowSoftmax = typename Work::RowSoftmax;
    using Scores = Fragment<kKeys>;
    using Weights = PackedFragment<Operands<Config>::of_output, kKeys>;
    static constexpr int kAtOnce = Biases::kActive || Config::dropout ? 8 : 1;  // elements
    static constexpr int kOverlapped = Scores::size * Config::overlapped_eighths / 8 / kAtOnce * kAtOnce;

    DEVICE int first_row() const { return 64 * warpgroup_ + 16 * warp_in_group(); }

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

    DEVICE void attend(const Work& work, Output& output, RowSoftmax& softmax, float& rounded_sum) {
      const auto walk = work.walk(params_);
      const Span common = work.mask(params_).common_keys(work.first_query + first_row());
      const int end = uniform(walk.end);
      int position = uniform(walk.first);
      if (position == end) return;

      const ProductScales<Config, false> scales(work, first_row(), params_);
      shared_.query_ring.wait_full(query_at_);
      ResidentRows<Operands<Config>::of_scores, QueryTile, Config::query_in_registers> query(
          shared_.query[query_at_.stage()], 64 * warpgroup_);
      if constexpr (Config::query_in_registers) release(shared_.query_ring, query_at_);

      Scores scores;
      Weights weights;
      TwoLevelAccumulator<2 * Output::size, Config::float8 ? 32 : 1> accumulator;
      float4 local[Config::long_rows ? Output::size / 4 : 1];
      const auto flush_memory = [&] {
        if constexpr (Config::float8)
          return shared_.second_level.of_warp[first_row() / 16][0] + lane();
        else
          return local + blockIdx.y;  // as in LocalAccumulators
      };
      float rescale[2];
      const auto key_scales = [&] { return shared_.key_scales[key_at_.stage()]; };
      const auto start_scores = [&] {
        ptx::wgmma_fence();
        query.start_product(scores, shared_.key[key_at_.stage()]);
        ptx::wgmma_commit();
      };
      const auto start_values = [&] {
        shared_.value_ring.wait_full(value_at_);
        pin(output, weights);
        ptx::wgmma_fence();
        start_adding(output, weights, shared_.value[value_at_.stage()]);
        ptx::wgmma_commit();
      };
      Fragment<8> tile_sums;
      const auto start_sums = [&] {
        if constexpr (kSumsApart) {
          const u32 ones[2] = {ptx::pack<Config::element>(1, 1), ptx::pack<Config::element>(1, 1)};
          tile_sums = {};
#pragma unroll
          for (int step = 0; step < Weights::steps; ++step)
            ptx::mma<Config::element>(tile_sums.x, weights.step(step), ones);
        }
      };
      const auto finish_sums = [&] {
        if constexpr (kSumsApart) {
          rounded_sum += own_row(tile_sums[0], tile_sums[2]);
          ptx::pin(rounded_sum);
          ptx::scheduling_fence();  // or all four sums are held through the next products
        }
      };
      const auto finish_values = [&] {
        ptx::wgmma_wait<0>();
        pin(output, weights);
        release(shared_.value_ring, value_at_);
      };
      const auto needs_mask = [&](const Visit& visit) { return any_lane(TileWalk<Config>::needs_mask(visit, common)); };
      const auto dense_tile = [&](const Visit& visit) {
        return work.mask(params_).dense_tile(work.first_query, visit, first_row(),
                                             Biases::staged(shared_, key_at_.count));
      };
      const auto online_step = [&](const auto& dense, bool masked) {
        // Opaque, or the entry's address is kept in registers for this.
        const int tile = walk[TileWalk<Config>::kSkipsKeyTiles ? ptx::opaque(position) : position].tile;
        work.to_weights(scores, softmax, rescale, params_, first_row(), tile, dense, masked);
      };

      // The first tile sets the reference.
      const auto first_dense = dense_tile(walk[position]);
      shared_.key_ring.wait_full(key_at_);
      start_scores();
      bool masked = needs_mask(walk[position]);
      Biases::wait(shared_, key_at_.count);
      ptx::wgmma_wait<0>();
      pin(scores);
      scales.apply(scores, key_scales());
      release(shared_.key_ring, key_at_);
      online_step(first_dense, masked);
      Biases::release(shared_, key_at_.previous().count);
      weights.round_from(scores);

      // Each later tile's skip-rescale step starts beside the product of the tile before with its values.
#pragma unroll 1
      while (++position < end) {
        const Visit visit = walk[position];  // early, to hide the load
        start_sums();
        shared_.key_ring.wait_full(key_at_);
        ping_pong_.wait();
        finish_sums();
        start_scores();
        start_values();
        ping_pong_.pass();
        const auto dense = dense_tile(visit);
        masked = needs_mask(visit);
        Biases::wait(shared_, key_at_.count);
        ptx::wgmma_wait<1>();
        pin(scores);

        bool online = !Work::is_quick(dense) || masked || !softmax.may_skip_rescale();
        float sum[2] = {};
        if (!online) {
          scales.template skip_rescale_part<0, kOverlapped>(softmax, scores, key_scales(), params_.scoring.scale, dense,
                                                            sum);
          work.template drop<0, kOverlapped>(scores, params_, first_row(), visit.tile);
        }
        pin(scores);
        finish_values();
        // Opaque, or the compiler merges the two tests, and with two places that wait it copies the output's registers.
        if (ScoreTransform<Config>::kPlain && ptx::opaque(int(online)) == 0) {
          scales.template skip_rescale_part<kOverlapped, Scores::size>(softmax, scores, key_scales(),
                                                                       params_.scoring.scale, dense, sum);
          work.template drop<kOverlapped, Scores::size>(scores, params_, first_row(), visit.tile);
          weights.round_from(scores);
          online = !softmax.template accept<Biases::kActive>(scores, sum);
          if (online) query.warp_product(scores, shared_.key[key_at_.stage()]);
        }
        if (Config::int8 && online) scales.apply(scores, key_scales());
        release(shared_.key_ring, key_at_);
        if (online) {
          online_step(dense, masked);
          output.scale_rows(rescale);
          if constexpr (kSumsApart) rounded_sum *= own_row(rescale[0], rescale[1]);
          accumulator.scale_rows(rescale);
          weights.round_from(scores);
        }
        Biases::release(shared_, key_at_.previous().count);
        if constexpr (kFlushes) {
          if (u32(position) % (kFlushKeys / kKeys) == 0) accumulator.flush(flush_memory(), output);
        }
      }
      if constexpr (!Config::query_in_registers) release(shared_.query_ring, query_at_);
      start_sums();
      finish_sums();
      start_values();
      finish_values();
      if constexpr (kFlushes) accumulator.add_flushed(flush_memory(), output);
    }

    template <int Stages>
    DEVICE static void release(Ring<Stages>& ring, Cursor<Stages>& at) {
      ring.release(at);
      at.advance();
    }

    const TmaForwardParams& params_;
    Shared& shared_;
    int warpgroup_;
    PingPong<kWarpgroups, Config::ping_pong> ping_pong_;
    Cursor<kQueryStages> query_at_;
    Cursor<kKeyStages> key_at_;
    Cursor<kValueStages> value_at_;
  };

  DEVICE static void run(const TmaForwardParams& params) {
    Shared& shared = shared_memory<Shared>();
    if (threadIdx.x == 0) {
      ptx::prefetch(params.query_map);
      ptx::prefetch(params.key_map);
      ptx::prefetch(params.value_map);
      if constexpr (kOnesInValues && kColumns % ValueTile::chunk_columns != 0) ptx::prefetch(params.value_rest_map);
      shared.query_ring.init(1, 4 * kWarpgroups);
      shared.key_ring.init(1, 4 * kWarpgroups);
      shared.value_ring.init(1, 4 * kWarpgroups);
      if constexpr (Config::block_mask) shared.drawn.ring.init(1, 4 * kWarpgroups);
      Biases::init(shared, params.bias_map, 4 * kWarpgroups);
      ptx::fence_async();
    }
    if constexpr (kOnesInValues) {
      for (u32 i = threadIdx.x; i < kValueStages * kKeys; i += kThreads)
        shared.value[i / kKeys].template end_with_ones<Config::element>(i % kKeys);
      ptx::fence_async();
    }
    __syncthreads();
    ptx::follow_previous_kernel();

    const int warpgroup = uniform(int(threadIdx.x / 128));
    if (warpgroup == 0) {
      ptx::set_registers<kLaunchRegisters, kProducerRegisters>();
      if (threadIdx.x == 0) produce(params, shared);
      if (Biases::kActive && threadIdx.x == 32) produce_biases(params, shared);
    } else {
      ptx::set_registers<kLaunchRegisters, kConsumerRegisters>();
      Consumer(params, shared, warpgroup - 1).run();
    }
  }
};

extern "C" __global__ void __launch_bounds__(Forward<Config>::kThreads, Forward<Config>::kBlocks)
    anyattn_hopper_forward(const __grid_constant__ TmaForwardParams params) {
  Forward<Config>::run(params);
}

}  // namespace anyattn::kernels::hopper
