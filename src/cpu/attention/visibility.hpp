// Which keys a tile of queries sees, and its scores for them. The forward and the backward share this.
#pragma once

#include "cpu/attention/tiling.hpp"

namespace anyattn::cpu {

struct TileVisibility {
  int keys = 0;         // all that follow the tile's first `keys` keys are hidden; 0 means that the tile is skipped
  bool masked = false;  // whether the mask changes a score of those keys
};

TileVisibility find_visibility(const CpuTiling& tiling, const Tile& queries, const Tile& keys);
bool sees_several_key_tiles(const CpuTiling& tiling, const Tile& queries);

/// Applies the soft cap, the mask and the band to a tile of dot products. The result's pending scale is positive.
/// `slopes`, if not null, receives the soft cap's derivative. Dropout is drawn into `dropout`, of CpuTiling's shape.
Scores make_scores(const CpuTiling& tiling, Matrix products, const Tile& queries, const Tile& keys,
                   TileVisibility visibility, float* slopes, Matrix dropout);

}  // namespace anyattn::cpu
