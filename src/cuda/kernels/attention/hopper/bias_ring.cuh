// The stages through which an additive dense mask reaches the consumers. Every visited tile takes one, but only a
// partial tile is loaded.
#pragma once

#include "attention/hopper/tile.cuh"
#include "attention/visibility/element_mask.cuh"
#include "common/pipeline.cuh"

namespace anyattn::kernels::hopper {

template <class Config>
struct BiasRing {
  static constexpr bool kActive = Config::bias_stages > 0;
  static constexpr int kStages = kActive ? Config::bias_stages : 1;
  static constexpr int kPairs = size_of(Config::mask_element) / 2;  // TMA counts elements of 16 bits
  static constexpr int kColumns = Config::tile_keys * (kActive ? kPairs : 1);
  using BiasTile = Tile<Config::tile_queries, kColumns, widest_swizzle(2 * kColumns)>;
  static constexpr int kBytes = kActive ? kStages * int(sizeof(BiasTile)) : 0;

  struct Stages {
    BiasTile biases[kStages];
  };
  struct NoStages {};

  /// A kernel's shared memory derives from `Tiles`, and has `Barriers bias_ring`.
  using Tiles = Either<kActive, Stages, NoStages>;
  using Barriers = Either<kActive, Ring<kStages>, Nothing>;

  DEVICE static void init(auto& shared, const TensorMap& map, int reading_warps) {
    if constexpr (kActive) {
      ptx::prefetch(map);
      shared.bias_ring.init(1, reading_warps);
    }
  }

  /// `count` is that of the tiles that the block has visited before.
  DEVICE static void fill(auto& shared, u32 count, bool partial, const TensorMap& map, const View& biases, int batch,
                          int head, int first_query, int first_key) {
    if constexpr (kActive) {
      const Cursor<kStages> at{count};
      shared.bias_ring.wait_empty(at);
      ptx::Barrier& full = shared.bias_ring.expect(at, partial ? BiasTile::bytes : 0);
      if (partial) {
        shared.biases[at.stage()].load(map, full, biases.batch_stride != 0 ? batch : 0,
                                       biases.head_stride != 0 ? head : 0, first_query, first_key * kPairs);
      }
    }
  }

  DEVICE static void wait(auto& shared, u32 count) {
    if constexpr (kActive) shared.bias_ring.wait_full({count});
  }
  DEVICE static void release(auto& shared, u32 count) {
    if constexpr (kActive) shared.bias_ring.release({count});
  }

  /// For ElementMask::dense_tile.
  DEVICE static auto staged(const auto& shared, u32 count) {
    if constexpr (kActive) {
      return &shared.biases[count % kStages];
    } else {
      return Nothing{};
    }
  }
};

}  // namespace anyattn::kernels::hopper
