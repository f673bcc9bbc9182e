// The forward-mode derivative by mma.sync. One block for each work tile; each warp owns 16 queries.
#pragma once

#include "attention/jvp_rows.cuh"
#include "attention/mma/jvp_params.hpp"
#include "attention/mma/tile.cuh"
#include "common/accumulator.cuh"

namespace anyattn::kernels::mma {

template <class Config>
struct Jvp {
  static constexpr int kThreads = 32 * Config::warps;
  static constexpr int kKeys = Config::tile_keys;

  using Engine = EngineFor<Config::element>;
  using Rows = JvpRows<Config, Engine::stored>;
  using QueryTile = Tile<Config::element, Config::tile_queries, round_up(Config::head_size, 8)>;
  using KeyTile = Tile<Config::element, kKeys, QueryTile::columns>;
  using ValueTile = Tile<Config::element, kKeys, 2 * Rows::Tangent::size>;
  static constexpr int kFlushTokens = Config::element == DType::float32 ? kFloatFlushTokens
                                      : Config::long_rows || (Config::element == DType::float16 && kArchitecture < 80)
                                          ? kHalfFlushTokens
                                          : 0;  // as in the forward
  using SecondLevel = LocalAccumulators<kFlushTokens, 1, ValueTile::columns>;

  struct Stage {
    KeyTile key, tangent_key;
    ValueTile value, tangent_value;
  };
  struct Shared {
    QueryTile query, tangent_query;
    Stage stages[Config::stages];
  };
  static_assert(sizeof(Shared) == jvp_shared_bytes(Config::tile_queries, kKeys, Config::stages, Config::head_size,
                                                   Config::value_size, sizeof(typename Engine::Stored)));

  DEVICE static void run(const JvpParams& params) {
    Shared& shared = shared_memory<Shared>();
    const Sizes& sizes = params.scoring.sizes;
    const ForwardWork<Config> work(blockIdx.x, params);
    const int key_head = work.key_head(params);
    const int first_row = int(threadIdx.x / 32) * 16;
    ptx::follow_previous_kernel();
    if (Rows::is_done(params, work)) return;

    const auto walk = work.walk(params);
    if (walk.first < walk.end) {
      const Place queries{work.batch, work.head, {work.first_query, sizes.queries}, {0, Config::head_size}};
      shared.query.template load<kThreads>(params.query, queries);
      if constexpr (Config::tangent_query) shared.tangent_query.template load<kThreads>(params.tangent_query, queries);
    }
    const auto load = [&](u32 item, int index, bool /*wanted*/) {
      const Span tokens{walk[walk.first + int(item)].tile * kKeys, sizes.keys};
      const Place keys{work.batch, key_head, tokens, {0, Config::head_size}};
      const Place values{work.batch, key_head, tokens, {0, Config::value_size}};
      Stage& stage = shared.stages[index];
      stage.key.template load<kThreads>(params.key, keys);
      if constexpr (Config::tangent_key) stage.tangent_key.template load<kThreads>(params.tangent_key, keys);
      if constexpr (Rows::kScoresMove) stage.value.template load<kThreads>(params.value, values);
      if constexpr (Config::tangent_value) stage.tangent_value.template load<kThreads>(params.tangent_value, values);
    };
    Pipeline<Config::stages, false, decltype(load)> pipeline(walk.end - walk.first, load);

    Rows rows(params, work, first_row);
    typename Rows::Tangent tangent[1] = {};
    typename SecondLevel::Memory memory;
    SecondLevel second_level(memory);
    const auto add_weighted = [&](const typename Rows::Scores& x, const ValueTile& values) {
      LeftOperand<Engine, 1, kKeys> weights;
      weights.set(0, x);
      add_products(tangent, weights, values);
    };
#pragma unroll 1
    for (int position = walk.first; position < walk.end; ++position) {
      const Visit visit = walk[position];
      const auto dense = rows.dense_tile(visit);
      pipeline.begin();
      const Stage& stage = shared.stages[pipeline.stage()];
      typename Rows::Scores scores{}, moved{};
      add_row_products<1>(&scores, shared.query, first_row, stage.key);
      if constexpr (Config::tangent_query) add_row_products<1>(&moved, shared.tangent_query, first_row, stage.key);
      if constexpr (Config::tangent_key) add_row_products<1>(&moved, shared.query, first_row, stage.tangent_key);
      rows.to_weights(scores, moved, visit, dense, [&](const float(&factor)[2]) {
        tangent[0].scale_rows(factor);
        second_level.scale_rows(0, factor);
      });
      if constexpr (Rows::kScoresMove) add_weighted(moved, stage.value);
      if constexpr (Config::tangent_value) add_weighted(scores, stage.tangent_value);
      pipeline.end();
      second_level.template flush_if_due<kKeys>(position, tangent);
    }
    second_level.add_flushed(tangent);
    rows.store(tangent[0]);
  }
};

extern "C" __global__ void __launch_bounds__(Jvp<Config>::kThreads, 1)
    anyattn_mma_jvp(const __grid_constant__ JvpParams params) {
  Jvp<Config>::run(params);
}

}  // namespace anyattn::kernels::mma
