// The forward-mode derivative on Hopper. One block for each work tile, with 64 queries for each consumer warpgroup. One
// thread of a producer warpgroup loads the tiles.
#pragma once

#include "attention/hopper/tile.cuh"
#include "attention/jvp_rows.cuh"
#include "common/accumulator.cuh"
#include "common/pipeline.cuh"

namespace anyattn::kernels::hopper {

template <class Config>
struct Jvp {
  static constexpr int kWarpgroups = Config::tile_queries / 64;
  static constexpr int kThreads = 128 * (kWarpgroups + 1);
  static constexpr int kKeys = Config::tile_keys;

  using Work = ForwardWork<Config>;
  using Rows = JvpRows<Config, Config::element>;
  using QueryTile = Tile<Config::tile_queries, Config::head_size, Config::swizzle>;
  using KeyTile = Tile<kKeys, Config::head_size, Config::swizzle>;
  using ValueTile = Tile<kKeys, 2 * Rows::Tangent::size, Config::swizzle>;

  static constexpr int kRoom = kHopperSharedBytes - 1024 - 2 * int(sizeof(QueryTile));
  static constexpr int kStages = smaller(kRoom / (2 * int(sizeof(KeyTile) + sizeof(ValueTile))), 4);
  static_assert(kStages >= 2, "the tiles do not fit in shared memory");

  /// The tiles of an input and of its tangent, as far as each is needed.
  template <class Stage, int Stages, bool Primal, bool Tangent>
  struct Duals {
    Stage primal[Stages], tangent[Stages];

    DEVICE void fill(Ring<Stages>& ring, Cursor<Stages>& at, const TensorMap& map, const TensorMap& tangent_map,
                     int batch, int head, int token) {
      ring.wait_empty(at);
      ptx::Barrier& barrier = ring.expect(at, (int(Primal) + int(Tangent)) * Stage::bytes);
      if constexpr (Primal) primal[at.stage()].load(map, barrier, batch, head, token);
      if constexpr (Tangent) tangent[at.stage()].load(tangent_map, barrier, batch, head, token);
      at.advance();
    }
  };

  struct Shared {
    Duals<QueryTile, 1, true, Config::tangent_query> query;
    Duals<KeyTile, kStages, true, Config::tangent_key> key;
    Duals<ValueTile, kStages, Rows::kScoresMove, Config::tangent_value> value;
    Ring<1> query_ring;
    Ring<kStages> key_ring, value_ring;
  };
  static_assert(sizeof(Shared) <= kHopperSharedBytes);

  DEVICE static void produce(const TmaJvpParams& params, Shared& shared, const Work& work) {
    const auto walk = work.walk(params);
    if (walk.first == walk.end) return;
    const int key_head = work.key_head(params);
    Cursor<1> query_at;
    Cursor<kStages> key_at, value_at;
    const auto fill_keys = [&](int position) {
      shared.key.fill(shared.key_ring, key_at, params.key_map, params.tangent_key_map, work.batch, key_head,
                      walk[position].tile * kKeys);
    };

    // In the order of use: each tile's values come after the next tile's keys.
    shared.query.fill(shared.query_ring, query_at, params.query_map, params.tangent_query_map, work.batch, work.head,
                      work.first_query);
    fill_keys(walk.first);
#pragma unroll 1
    for (int position = walk.first; position < walk.end; ++position) {
      if (position + 1 < walk.end) fill_keys(position + 1);
      shared.value.fill(shared.value_ring, value_at, params.value_map, params.tangent_value_map, work.batch, key_head,
                        walk[position].tile * kKeys);
    }
  }

  /// Starts adding dQ K^T to Q dK^T, if there is that.
  DEVICE static void start_moved_queries(typename Rows::Scores& moved, const QueryTile& queries, int first_row,
                                         const KeyTile& keys) {
    const ptx::Descriptor left = queries.descriptor() + QueryTile::offset(first_row, 0);
    const ptx::Descriptor right = keys.descriptor();
#pragma unroll
    for (int step = 0; step < QueryTile::column_steps; ++step) {
      ptx::Wgmma<kKeys>::template from_shared<Config::element, 0, 0>(moved.x, left + QueryTile::offset(0, 16 * step),
                                                                     right + KeyTile::offset(0, 16 * step),
                                                                     Config::tangent_key || step > 0);
    }
  }

  /// A warpgroup starts all five products at once: a tile's three with its keys, and the two of the tile before with
  /// its values. It makes its weights while the other warpgroup's products run.
  DEVICE static void consume(const TmaJvpParams& params, Shared& shared, const Work& work, int warpgroup) {
    Rows rows(params, work, 64 * warpgroup + 16 * warp_in_group());
    typename Rows::Tangent tangent[1] = {};
    const auto walk = work.walk(params);
    const int end = uniform(walk.end);
    int position = uniform(walk.first);
    if (position == end) return rows.store(tangent[0]);

    const PingPong<kWarpgroups, (kWarpgroups > 1)> ping_pong(warpgroup);
    shared.query_ring.wait_full({});
    ResidentRows<Config::element, QueryTile, false> query(shared.query.primal[0], 64 * warpgroup);
    Cursor<kStages> key_at, value_at;
    typename Rows::Scores scores, moved;
    PackedFragment<Config::element, kKeys> weights, moved_weights;
    using SecondLevel = LocalAccumulators<Config::long_rows ? kHalfFlushTokens : 0, 1, 2 * Rows::Tangent::size>;
    typename SecondLevel::Memory memory;
    SecondLevel second_level(memory);

    const auto start_scores = [&] {
      ptx::wgmma_fence();
      query.start_product(scores, shared.key.primal[key_at.stage()]);
      if constexpr (Config::tangent_key) query.start_product(moved, shared.key.tangent[key_at.stage()]);
      if constexpr (Config::tangent_query)
        start_moved_queries(moved, shared.query.tangent[0], 64 * warpgroup, shared.key.primal[key_at.stage()]);
      ptx::wgmma_commit();
    };
    const auto pin_factors = [&] {
      pin(tangent[0]);
      if constexpr (Rows::kScoresMove) pin(moved_weights);
      if constexpr (Config::tangent_value) pin(weights);
    };
    const auto start_values = [&] {
      shared.value_ring.wait_full(value_at);
      pin_factors();
      ptx::wgmma_fence();
      if constexpr (Rows::kScoresMove) start_adding(tangent[0], moved_weights, shared.value.primal[value_at.stage()]);
      if constexpr (Config::tangent_value) start_adding(tangent[0], weights, shared.value.tangent[value_at.stage()]);
      ptx::wgmma_commit();
    };
    const auto finish_scores = [&] {
      pin(scores);
      if constexpr (Rows::kScoresMove) pin(moved);
      shared.key_ring.release(key_at);
      key_at.advance();
    };
    const auto finish_values = [&] {
      ptx::wgmma_wait<0>();
      pin_factors();
      shared.value_ring.release(value_at);
      value_at.advance();
    };
    const auto make_weights = [&](const Visit& visit, const auto& dense) {
      rows.to_weights(scores, moved, visit, dense, [&](const float(&factor)[2]) {
        tangent[0].scale_rows(factor);
        second_level.scale_rows(0, factor);
      });
      weights.round_from(scores);
      if constexpr (Rows::kScoresMove) moved_weights.round_from(moved);
    };

    const auto first_dense = rows.dense_tile(walk[position]);
    shared.key_ring.wait_full(key_at);
    start_scores();
    ptx::wgmma_wait<0>();
    finish_scores();
    make_weights(walk[position], first_dense);
#pragma unroll 1
    while (++position < end) {
      const Visit visit = walk[position];
      shared.key_ring.wait_full(key_at);
      ping_pong.wait();
      start_scores();
      start_values();
      ping_pong.pass();
      const auto dense = rows.dense_tile(visit);
      ptx::wgmma_wait<1>();
      finish_scores();
      finish_values();
      make_weights(visit, dense);
      second_level.template flush_if_due<kKeys>(position, tangent);
    }
    start_values();
    finish_values();
    second_level.add_flushed(tangent);
    rows.store(tangent[0]);
  }

  DEVICE static void run(const TmaJvpParams& params) {
    Shared& shared = shared_memory<Shared>();
    if (threadIdx.x == 0) {
      shared.query_ring.init(1, 4 * kWarpgroups);
      shared.key_ring.init(1, 4 * kWarpgroups);
      shared.value_ring.init(1, 4 * kWarpgroups);
      ptx::fence_async();
    }
    __syncthreads();
    ptx::follow_previous_kernel();
    if (Rows::is_done(params, Work(blockIdx.x, params))) return;

    constexpr int kLaunchRegisters = launch_registers(kWarpgroups + 1);
    const int warpgroup = uniform(int(threadIdx.x / 128));
    if (warpgroup == 0) {
      ptx::set_registers<kLaunchRegisters, 24>();
      if (threadIdx.x == 0) produce(params, shared, Work(blockIdx.x, params));
    } else {
      ptx::set_registers<kLaunchRegisters, kWarpgroups == 1 ? kLaunchRegisters : 240>();
      consume(params, shared, Work(blockIdx.x, params), warpgroup - 1);
    }
  }
  static_assert(kWarpgroups <= 2, "more have too few registers");
};

extern "C" __global__ void __launch_bounds__(Jvp<Config>::kThreads, 1)
    anyattn_hopper_jvp(const __grid_constant__ TmaJvpParams params) {
  Jvp<Config>::run(params);
}

}  // namespace anyattn::kernels::hopper
