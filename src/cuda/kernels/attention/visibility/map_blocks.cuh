// Writes the TileMap of a BlockTable, with one warp for each line. Further warps write the table's witnesses.
#pragma once

#include "attention/visibility/block_tile.cuh"
#include "attention/visibility/tile_walk.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

/// The blocks that a tile overlaps along one axis.
DEVICE Span blocks_under(int tile, int tile_size, int tokens, const Divisor& block) {
  return {int(block.quotient(tile * tile_size)), int(block.quotient(min((tile + 1) * tile_size, tokens) - 1)) + 1};
}

DEVICE int entry_of(const MapBlocksParams& params, const BlockMatrix& matrix, int line, int tile) {
  const Scoring& scoring = params.scoring;
  const Span rows =
      blocks_under(params.backward ? tile : line, params.tile_queries, scoring.sizes.queries, scoring.blocks.queries);
  const Span columns =
      blocks_under(params.backward ? line : tile, params.tile_keys, scoring.sizes.keys, scoring.blocks.keys);
  bool visible = false;
  bool partial = false;
#pragma unroll 1
  for (int row = rows.first; row < rows.end; ++row) {
#pragma unroll 1
    for (int column = columns.first; column < columns.end; ++column) {
      const int kind = matrix.row(row)[column];
      visible |= kind != kHiddenBlock;
      partial |= kind != kFullBlock;
    }
  }
  return visible ? 2 * tile + int(partial) : kHiddenTile;
}

/// A full block is the best witness, and after it the last partial one.
DEVICE int find_witness(const BlockMatrix& matrix, int rows, int column) {
  int witness = -1;
  for (int first = 0; first < rows; first += 32) {
    const int kind = first + lane() < rows ? matrix.row(first + lane())[column] : kHiddenBlock;
    if (const u32 full = __ballot_sync(kAllLanes, kind == kFullBlock)) return first + 31 - __clz(int(full));
    if (const u32 listed = __ballot_sync(kAllLanes, kind != kHiddenBlock)) witness = first + 31 - __clz(int(listed));
  }
  return witness;
}

extern "C" __global__ void __launch_bounds__(32 * kBlockWarps)
    anyattn_map_blocks(const __grid_constant__ MapBlocksParams params) {
  ptx::follow_previous_kernel();
  const u32 blocks = ceil_div(params.lines + params.witnesses, kBlockWarps);
  const int index = int(blockIdx.x / blocks);
  const int line = int(blockIdx.x % blocks * kBlockWarps + threadIdx.x / 32);
  const BlockMatrix matrix(params.scoring, index / params.heads, index % params.heads);
  if (line < params.lines) {
    const TileMap& map = params.scoring.map;
    write_line(map.lines + (i64(index) * params.lines + line) * (2 * map.tiles + 1), map.tiles,
               [&](int tile) { return entry_of(params, matrix, line, tile); });
  } else if (const int column = line - params.lines; column < params.witnesses) {
    const int witness = find_witness(matrix, params.scoring.blocks.rows, column);
    if (lane() == 0) matrix.witnesses()[column] = witness;
  }
}

}  // namespace anyattn::kernels
