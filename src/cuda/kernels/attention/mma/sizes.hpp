// The sizes of the mma kernels' tiles. The planner reads this file too.
#pragma once

namespace anyattn::kernels::mma {

/// An odd multiple of 16 bytes, so that eight rows start in different banks.
constexpr int row_bytes(int columns, int element_bytes) { return (columns * element_bytes / 16 | 1) * 16; }

/// A head too wide for registers or shared memory is cut into slices of this many channels.
constexpr int slice_width(int width, int slices) { return (width + 8 * slices - 1) / (8 * slices) * 8; }

/// Whether the backward makes each step's dQ during the next step. That takes a second tile of dS, and saves a barrier.
constexpr bool makes_grad_query_late(int stages, int slices) { return stages == 2 && slices == 1; }

}  // namespace anyattn::kernels::mma
