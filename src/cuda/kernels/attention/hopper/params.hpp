// The arguments and tunings of the Hopper kernels.
#pragma once

#include "attention/params.hpp"

#define ANYATTN_HOPPER_FORWARD_FIELDS(X)                                                     \
  X(int, warpgroups, 1) /* consumers, of 64 queries each */                                  \
  X(int, keys, 128)                                                                          \
  X(int, swizzle, 64) /* bytes of a row in each chunk of a shared tile: 32, 64 or 128 */     \
  X(int, query_stages, 2)                                                                    \
  X(bool, query_in_registers, true)                                                          \
  X(bool, ping_pong, true)                                                                   \
  X(int, overlapped_eighths, 4) /* the share of exponentials that run beside the last P V */ \
  X(int, bias_stages, 0)        /* with none, an additive dense mask is read in place */     \
  X(bool, paired, false)        /* two blocks share a multiprocessor */

#define ANYATTN_HOPPER_BACKWARD_FIELDS(X)                                                \
  X(int, keys, 128) /* or 64, where one warpgroup cannot hold both gradients */          \
  X(int, swizzle, 64)                                                                    \
  X(int, work_stages, 1)                                                                 \
  X(bool, keys_in_registers, true)                                                       \
  X(bool, values_in_registers, false)                                                    \
  X(bool, one_score_tile, true) /* hold one float32 tile of scores at a time, not two */ \
  X(int, bias_stages, 0)                                                                 \
  X(bool, paired, false) /* two blocks share a multiprocessor */

namespace anyattn::kernels {

/// A persistent block takes every gridDim.x-th index. The first `unsplit` work tiles have one index each. Those of the
/// last wave have `splits`, whose blocks share out the work tile's warpgroups. Under a block mask work
/// tiles differ in length, so none is split, and a block draws each index after its first from a counter.
struct TileScheduler {
  unsigned count, unsplit;
  Divisor splits;

  unsigned work(unsigned index) const {
    const unsigned whole = index < unsplit ? index : unsplit;
    return whole + splits.quotient(index - whole);
  }
  bool includes(unsigned index, int warpgroup) const {
    return index < unsplit || splits.remainder(index - unsplit) == splits.remainder(warpgroup);
  }
};

/// Maps whose boxes end where the rows do. A box that reaches further makes several requests to L2 for each row, and
/// those can set a kernel's pace.
struct RowMaps {
  TensorMap first;  // a chunk of a tile, or the whole of a narrower row
  TensorMap last;   // what a wider row fills of its last chunk, unless that is all
};

struct TmaForwardParams : ForwardParams {
  TileScheduler scheduler;
  RowMaps query_maps, key_maps, value_maps;
  TensorMap bias_map;
};

struct TmaBackwardParams : BackwardParams {
  RowMaps query_maps, key_maps, value_maps, grad_output_maps;
  TensorMap query_bytes_map, key_bytes_map, bias_map;
};

/// The swizzle for a tile whose rows must fill its chunks: that of biases, or the transposed one of FP8 values.
constexpr int widest_swizzle(int row_bytes) { return row_bytes % 128 == 0 ? 128 : row_bytes % 64 == 0 ? 64 : 32; }

/// The shared memory that a block may use on sm_90, alone and as one of two.
constexpr int kHopperSharedBytes = 227 * 1024, kPairedSharedBytes = 113 * 1024;

}  // namespace anyattn::kernels
