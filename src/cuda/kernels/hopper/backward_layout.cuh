// The tiles, shared memory and register budget of the backward. Config is a cuda::BackwardConfig of a
// hopper::BackwardTuning.
#pragma once

#include "backward_job.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/tile.cuh"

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
  static constexpr int kLoadRegisters = 24;
  static constexpr int kSpareRegisters = (kKeyWarpgroups + 2) * kLaunchRegisters - kLoadRegisters;
  static constexpr int kKeyRegisters = (kSpareRegisters - kPieceColumns / 2 - 26) / kKeyWarpgroups / 8 * 8;
  static constexpr int kQueryRegisters = kSpareRegisters - kKeyWarpgroups * kKeyRegisters;

  using KeyTile = Tile<kKeys, Config::head_size, Config::swizzle>;
  using ValueTile = Tile<kKeys, Config::value_size, Config::swizzle>;
  using QueryTile = Tile<kStatisticsRows, Config::head_size, Config::swizzle>;
  using GradOutputTile = Tile<kStatisticsRows, Config::value_size, Config::swizzle>;
  using GradScoresTile = Tile<kKeys, kStatisticsRows, 128>;
  using StagedPiece = SumBlock[Config::one_key_tile ? 1 : kPieceColumns / 8];

  static constexpr int kJobStages = Config::job_stages;
  static constexpr int kScoreStages = 2;

  // Queries take the memory that the rest leaves.
  static constexpr int kRoom = kHopperSharedBytes - 512 - kJobStages * int(sizeof(KeyTile) + sizeof(ValueTile)) -
                               kScoreStages * int(sizeof(GradScoresTile)) - 4 * int(sizeof(StagedPiece));
  static constexpr int kQueryStages =
      smaller(kRoom / int(sizeof(QueryTile) + sizeof(GradOutputTile) + sizeof(RowStatistics)), 6);
  static_assert(kQueryStages >= 2, "the tiles do not fit in shared memory");

  struct Shared {
    KeyTile key[kJobStages];
    ValueTile value[kJobStages];
    QueryTile query[kQueryStages];
    GradOutputTile grad_output[kQueryStages];
    GradScoresTile grad_scores[kScoreStages];
    StagedPiece staged[4];  // one for each warp
    RowStatistics statistics[kQueryStages];
    BackwardJob<Config> job[kJobStages];
    Ring<kJobStages> job_ring;      // job, key and value
    Ring<kQueryStages> query_ring;  // query, grad_output and statistics
    Ring<kScoreStages> scores_ring;
  };
  static_assert(sizeof(Shared) <= kHopperSharedBytes);
};

}  // namespace anyattn::kernels::hopper
