// The tuning of the mma kernels, and the sizes of their tiles.
#pragma once

#define ANYATTN_MMA_TUNING_FIELDS(X)                                                                     \
  X(int, warps, 4) /* they share out a tile's queries in the forward, and its keys in the backward */    \
  X(int, queries, 64)                                                                                    \
  X(int, keys, 128)                                                                                      \
  X(int, split, 128) /* the most channels that a block makes */                                          \
  X(int, stages, 1)                                                                                      \
  X(int, blocks, 1)             /* that a multiprocessor has registers for */                            \
  X(bool, whole_queries, false) /* whether a forward with head splits holds all splits of its queries */ \
  X(int, max_group_blocks, 8)   /* see cooperative_group.cuh; 0 stands for 8 */                          \
  X(bool, half_sums, false)     /* whether an 8-bit forward sums each tile's P V in float16 */

#define ANYATTN_MMA_LAYOUT_FIELDS(X) \
  X(int, bias_stages, 0)             \
  X(int, head_splits, 1)             \
  X(int, shared_bytes, 0)            \
  X(int, group_blocks, 1)            \
  X(int, group_bytes, 0)

namespace anyattn::kernels::mma {

/// An odd multiple of 16 bytes, so that eight rows start in different banks.
constexpr int row_bytes(int columns, int element_bytes) { return (columns * element_bytes / 16 | 1) * 16; }

/// The rows of a tile that is copied from global memory. Where they are whole lines of 128 bytes, they stay so and are
/// swizzled instead, as a copy that straddles lines is slow.
constexpr int operand_row_bytes(int columns, int element_bytes) {
  return element_bytes == 2 && columns % 64 == 0 ? 2 * columns : row_bytes(columns, element_bytes);
}

/// The scales that a backward holds for its keys fill whole lines, so that the tiles after them start on one.
constexpr int held_key_scales(int keys) { return keys < 32 ? 32 : keys; }

/// A head too wide for registers or shared memory is split into parts of this many channels.
constexpr int split_width(int width, int head_splits) { return (width + 8 * head_splits - 1) / (8 * head_splits) * 8; }

/// The sizes of wide_forward.cuh: its tiles have as many queries as keys, and come in chunks of channels. Rows that are
/// read along their channels, 8 bytes a lane, are an odd multiple of 32 bytes apart.
constexpr int kWideWarps = 8, kWideTile = 64, kWidestChunk = 128;
constexpr int wide_chunk(int head_size, int value_size) {
  const int width = head_size > value_size ? head_size : value_size;
  return (split_width(width, (width + kWidestChunk - 1) / kWidestChunk) + 15) / 16 * 16;
}
constexpr int wide_row_bytes(int chunk) { return 4 * chunk + 32; }
constexpr int wide_shared_bytes(int head_size, int value_size) {
  const int chunk = wide_chunk(head_size, value_size);
  return ((head_size + chunk - 1) / chunk + 2) * kWideTile * wide_row_bytes(chunk) + 4 * kWideTile * kWideTile;
}

/// Whether two warps of the backward share each 16 keys, as one lacks the registers for all channels of their sums.
constexpr bool pairs_warps(int warps, int keys) { return 16 * warps > keys; }

/// Whether the backward makes each step's dQ during the next step. That takes a second tile of dS, and saves a barrier.
constexpr bool makes_grad_query_late(int stages, int head_splits) { return stages > 1 && head_splits == 1; }

}  // namespace anyattn::kernels::mma
