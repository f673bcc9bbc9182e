// The tiles, shared memory and register budget of the backward.
#pragma once

#include "attention/backward_work.cuh"
#include "attention/hopper/bias_ring.cuh"
#include "attention/quantise/quantised.cuh"
#include "common/pipeline.cuh"

namespace anyattn::kernels::hopper {

template <class Config>
struct BackwardLayout {
  static_assert(Config::tile_queries == kStatisticsRows);
  static constexpr int kKeys = Config::tile_keys;
  static constexpr int kKeyColumns = round_up(Config::head_size, 8);
  static constexpr int kValueColumns = round_up(Config::value_size, 8);

  /// With 64 keys a tile, two warpgroups share them: one sums the values' gradient and the other the keys'. Where
  /// two blocks share a multiprocessor, each has one for both.
  static constexpr int kBlocks = Config::paired ? 2 : 1;
  static constexpr bool kSplitRoles = kKeys == 64 && !Config::paired;
  static constexpr int kKeyWarpgroups = 2 / kBlocks;
  static_assert(kKeys == 64 || !Config::paired);
  static constexpr int kThreads = 128 * (kKeyWarpgroups + 2);

  /// The queries' gradient is made in pieces of this many columns.
  static constexpr int kPieceColumns = kKeyColumns <= 96 ? kKeyColumns : 64;

  static constexpr int kLaunchRegisters = launch_registers(kBlocks * (kKeyWarpgroups + 2));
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
  using Biases = BiasRing<Config>;

  // What K Q^T is made of; see backward_factors.cuh.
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

  /// Once K Q^T has its keys in registers or as bytes, their tile serves only dQ and is centred in place.
  static constexpr bool kSubtractsCentre = Config::centred_keys;
  static constexpr bool kCentredTile = kSubtractsCentre && !Config::keys_in_registers && !Config::int8;
  struct CentredTiles {
    KeyTile centred_key[kWorkStages];
  };
  using Centre = float[kSubtractsCentre ? kKeyColumns : 4];
  using Extras = Either<Config::int8, Factors, Either<kCentredTile, CentredTiles, Nothing>>;

  // Queries take the memory that the rest leaves.
  static constexpr int kSharedBytes = Config::paired ? kPairedSharedBytes : kHopperSharedBytes;
  static constexpr int kRoom = kSharedBytes - (Config::sums_rows ? 768 : 384) -
                               (Biases::kActive ? Biases::kBytes + 64 : 0) -
                               kWorkStages * int(sizeof(KeyTile) + sizeof(ValueTile) + sizeof(Centre)) -
                               kScoreStages * int(sizeof(GradScoresTile)) - 4 * int(sizeof(StagedPiece)) -
                               int(sizeof(Extras) + (Config::int8 ? kFactorStages * sizeof(RowStatistics) : 0));
  static constexpr int kStepBytes =
      sizeof(QueryTile) + sizeof(GradOutputTile) + (Config::int8 ? 0 : sizeof(RowStatistics));
  static_assert(kRoom / kStepBytes >= (Config::int8 && Config::one_score_tile ? 1 : 2),
                "the tiles do not fit in shared memory");

  // With one score tile, a step is done with its dO before it is with its Q. Where the centred keys or the biases leave
  // room for only two steps, dO gets a ring of its own, and Q a third stage.
  static constexpr bool kGradOutputRing = (kCentredTile || Biases::kActive) && Config::one_score_tile && !kSplitRoles &&
                                          kRoom / kStepBytes == 2 && kRoom - 2 * kStepBytes >= int(sizeof(QueryTile));
  static constexpr int kGradOutputStages = smaller(kRoom / kStepBytes, 6);
  static constexpr int kQueryStages = kGradOutputStages + int(kGradOutputRing);
  static constexpr int kStatisticsStages = Config::int8 ? kFactorStages : kGradOutputStages;

  struct Shared : Extras, Biases::Tiles {
    KeyTile key[kWorkStages];
    ValueTile value[kWorkStages];
    QueryTile query[kQueryStages];
    GradOutputTile grad_output[kGradOutputStages];
    GradScoresTile grad_scores[kScoreStages];
    StagedPiece staged[4];  // one for each warp
    Either<Config::sums_rows, Ones, uint4> ones;
    float staged_row_sums[Config::sums_rows ? 4 : 1][Config::sums_rows ? 16 : 4];
    Centre centre[kWorkStages];
    RowStatistics statistics[kStatisticsStages];
    BackwardWork<Config> work[kWorkStages];
    Ring<kWorkStages> work_ring;               // work tile, key and value
    Ring<kQueryStages> query_ring;             // query and grad_output
    Ring<kGradOutputStages> grad_output_ring;  // with kGradOutputRing: that and the statistics
    Ring<kScoreStages> scores_ring;
    u64 mailboxes[4];  // where work tiles are ordered, each warp's latest signal
    typename Biases::Barriers bias_ring;

    /// What dQ's product reads.
    DEVICE KeyTile& key_of_grad_query(u32 stage) {
      if constexpr (kCentredTile)
        return this->centred_key[stage];
      else
        return key[stage];
    }
  };
  static_assert(sizeof(Shared) <= kSharedBytes);
};

}  // namespace anyattn::kernels::hopper
