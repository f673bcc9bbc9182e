// Writes a BlockTable's kinds from the caller's lists, with one warp for each row. No other kernel reads the lists, and
// this one drops whatever lies out of range.
#pragma once

#include "attention/visibility/block_tile.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

DEVICE void enter(int* kinds, const BlockListView& lists, const int* first_tiles, const MapBlocksParams& params,
                  int batch, int head, int row) {
  if (lists.counts == nullptr) return;
  const BlockTable& table = params.scoring.blocks;
  const i64 list = i64(batch * lists.batch_stride + head * lists.head_stride) * table.rows + row;
  const int count = min(lists.counts[list * lists.count_stride], lists.width);
  const i64 first = first_tiles != nullptr ? first_tiles[list * lists.count_stride] : 0;
#pragma unroll 4
  for (i64 entry = lane(); entry < count; entry += 32) {
    const int column = lists.indices[list * lists.index_stride + entry];
    if (column < 0 || column >= table.columns) continue;
    if (first_tiles == nullptr) {
      kinds[column] = kFullBlock;
    } else if (const i64 tile = first >= 0 ? first + entry : ~first + column; tile < params.tile_count) {
      atomicMax(kinds + column, int(tile));  // of a block that is listed twice, the later tile counts
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * kBlockWarps)
    anyattn_tabulate_blocks(const __grid_constant__ MapBlocksParams params) {
  ptx::follow_previous_kernel();
  const BlockTable& table = params.scoring.blocks;
  const int matrix = int(blockIdx.x / ceil_div(table.rows, kBlockWarps));
  const int row = int(blockIdx.x % ceil_div(table.rows, kBlockWarps) * kBlockWarps + threadIdx.x / 32);
  if (blockIdx.x == 0 && threadIdx.x == 0) *table.drawn = 0;
  if (row >= table.rows) return;
  const int batch = matrix / params.heads, head = matrix % params.heads;
  int* kinds = BlockMatrix(params.scoring, batch, head).row(row);
  for (int column = lane(); column < table.columns; column += 32) kinds[column] = kHiddenBlock;
  __syncwarp();
  enter(kinds, params.partial, params.first_tiles, params, batch, head, row);
  __syncwarp();
  enter(kinds, params.full, nullptr, params, batch, head, row);
}

}  // namespace anyattn::kernels
