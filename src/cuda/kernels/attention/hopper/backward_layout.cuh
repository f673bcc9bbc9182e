// The tiles, shared memory and register budget of the backward.
#pragma once

#include "attention/backward_work.cuh"
#include "attention/hopper/tile.cuh"
#include "attention/quantise/quantised.cuh"
#include "common/pipeline.cuh"

namespace anyattn::kernels::hopper {

template <class Config>
struct BackwardLayout {
  static_assert(Config::tile_queries == kStatisticsRows);
  static constexpr int kKeys = Config::tile_keys;
  static constexpr int kKeyColumns = round_up(Config::head_size, 8);
  static constexpr int kValueColumns = round_up(Config::value_size, 8);

  /// With 64 keys a tile, two warpgroups share them: one sums the values' gradient and the other the keys'.
  static constexpr bool kSplitRoles = kKeys == 64;
  static constexpr int kKeyWarpgroups = 2;
  static constexpr int kThreads = 128 * (kKeyWarpgroups + 2);

  /// The queries' gradient is made in pieces of this many columns.
  static constexpr int kPieceColumns = kKeyColumns <= 96 ? kKeyColumns : 64;

  static constexpr int kLaunchRegisters = launch_registers(kKeyWarpgroups + 2);
  static constexpr int kProducerRegisters = 24;
  static constexpr int kSpareRegisters = (kKeyWarpgroups + 2) * kLaunchRegisters - kProducerRegisters;
  static constexpr int kKeyRegisters = (kSpareRegisters - kPieceColumns / 2 - 26) / kKeyWarpgroups / 8 * 8;
  static constexpr int kQueryRegisters = kSpareRegisters - kKeyWarpgroups * kKeyRegisters;

  using KeyTile = Tile<kKeys, Config::head_size, Config::swizzle>;
  using ValueTile = Tile<kKeys, Config::value_size, Config::swizzle>;
  using QueryTile = Tile<kStatisticsRows, Config::head_size, Config::swizzle>;
  using GradOutputTile = Tile<kStatisticsRows, Config::value_size, Config::swizzle>;
  using GradScoresTile = Tile<kKeys, kStatisticsRows, 128>;
  using StagedPiece = SumBlock[Config::one_key_tile ? 1 : kPieceColumns / 8];

  static constexpr int kWorkStages = Config::work_stages;
  static constexpr int kScoreStages = 2;

  // What K Q^T is made of. In 8 bits these are further tiles. The queries' bytes then come first, with the statistics
  // and in a ring of their own, as too few stages of the others would fit to hold those for a step longer.
  using KeyFactor = Tile<kKeys, Operands<Config>::key_columns, Config::swizzle>;
  using QueryFactor = Tile<kStatisticsRows, Operands<Config>::key_columns, Config::swizzle>;
  static constexpr int kFactorStages = kKeyColumns <= 128 ? 3 : 2;

  struct Factors {
    KeyFactor key_bytes[kWorkStages];
    QueryFactor query_bytes[kFactorStages];
    float key_scales[kWorkStages][kKeys];
    float query_scales[kFactorStages][kStatisticsRows];
    Ring<kFactorStages> factor_ring;
  };

  using Extras = Either<Config::int8, Factors, Nothing>;

  // Queries take the memory that the rest leaves.
  static constexpr int kRoom = kHopperSharedBytes - 512 - kWorkStages * int(sizeof(KeyTile) + sizeof(ValueTile)) -
                               kScoreStages * int(sizeof(GradScoresTile)) - 4 * int(sizeof(StagedPiece)) -
                               int(sizeof(Extras) + (Config::int8 ? kFactorStages * sizeof(RowStatistics) : 0));
  static constexpr int kQueryStages =
      smaller(kRoom / int(sizeof(QueryTile) + sizeof(GradOutputTile) + (Config::int8 ? 0 : sizeof(RowStatistics))), 6);
  static_assert(kQueryStages >= (Config::int8 && Config::one_score_tile ? 1 : 2),
                "the tiles do not fit in shared memory");
  static constexpr int kStatisticsStages = Config::int8 ? kFactorStages : kQueryStages;

  struct Shared : Extras {
    KeyTile key[kWorkStages];
    ValueTile value[kWorkStages];
    QueryTile query[kQueryStages];
    GradOutputTile grad_output[kQueryStages];
    GradScoresTile grad_scores[kScoreStages];
    StagedPiece staged[4];  // one for each warp
    Ones ones;
    RowStatistics statistics[kStatisticsStages];
    BackwardWork<Config> work[kWorkStages];
    Ring<kWorkStages> work_ring;    // work tile, key and value
    Ring<kQueryStages> query_ring;  // query and grad_output
    Ring<kScoreStages> scores_ring;
    u64 mailboxes[4];  // where work tiles are ordered, each warp's latest signal

    DEVICE KeyFactor& key_factor(u32 stage) {
      if constexpr (Config::int8)
        return this->key_bytes[stage];
      else
        return key[stage];
    }
    DEVICE QueryFactor& query_factor(u32 stage) {
      if constexpr (Config::int8)
        return this->query_bytes[stage];
      else
        return query[stage];
    }
    /// Guards the statistics and `query_factor`.
    DEVICE Ring<kStatisticsStages>& statistics_ring() {
      if constexpr (Config::int8)
        return this->factor_ring;
      else
        return query_ring;
    }
  };
  static_assert(sizeof(Shared) <= kHopperSharedBytes);
};

}  // namespace anyattn::kernels::hopper
