// The one pass over the inputs of an 8-bit call. Its blocks take a run of keys each, then 64 queries each unless the
// main kernel quantises those, then four patches of scaled values each.
//
// It follows find_centres.cuh, which lets it start only once all earlier kernels are done. So it may load before it
// waits.
#pragma once

#include "attention/quantise/quantise_grad_output.cuh"
#include "attention/quantise/quantise_keys.cuh"
#include "attention/quantise/quantise_values.cuh"

namespace anyattn::kernels {

/// A warp's 16 of some QuantisedRows.
struct RowsOfWarp {
  const QuantisedRows& all;
  Piece piece;
  int first;
  i64 first_scale;

  DEVICE RowsOfWarp(const QuantisedRows& rows, u32 block, const Divisor& heads, const Divisor& runs)
      : all(rows),
        piece(block, heads, runs),
        first(piece.index * kRunKeys + 16 * warp_in_group()),
        first_scale(i64(piece.batch * heads.value + piece.head) * rows.pitch + first) {}

  template <class Rounded>
  DEVICE void store(const Rounded& rounded, int tokens) const {
    const int odd = lane() % 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = thread_row() + 8 * half;
      const bool inside = first + row < tokens;
      // Neighbouring lanes swap a register, so that a row's four lanes write one whole sector.
      u16* start =
          ptx::indivisible(row_of<u16>(all.bytes, piece.batch, piece.head, first + row) + odd * 8 + lane() % 4 / 2 * 4);
#pragma unroll
      for (int step = 0; step < RowPairs<Config>::kSteps; ++step) {
        const u32 left = rounded.bytes[4 * step + half], right = rounded.bytes[4 * step + 2 + half];
        const u32 other = __shfl_xor_sync(kAllLanes, odd != 0 ? left : right, 1);
        ptx::store_if(inside, start + 16 * step, odd != 0 ? uint2{other, right} : uint2{left, other});
      }
      if (thread_column() == 0) all.scales[first_scale + row] = inside ? rounded.scales[half] : 0.f;
    }
  }
};

constexpr int kQuantiseBlocks = Config::head_size > 128 ? 2 : Config::grad_weights ? 3 : 5;

extern "C" __global__ void __launch_bounds__(kQuantiseThreads, kQuantiseBlocks)
    anyattn_quantise_inputs(const __grid_constant__ QuantiseParams params) {
  const Sizes& sizes = params.scoring.sizes;
  ptx::let_next_kernel_start();
  if (blockIdx.x < params.key_blocks) {
    const RowsOfWarp rows(params.quantised.key, blockIdx.x, params.key_heads, params.key_runs);
    const QuantisedKeys keys(params, rows.piece, rows.first);
    rows.store(keys, sizes.keys);
    if (threadIdx.x == 0) params.quantised.run_scales[rows.first_scale / kRunKeys] = keys.run_scale;
  } else if (const u32 block = blockIdx.x - params.key_blocks; block < params.query_blocks) {
    const RowsOfWarp rows(params.quantised.query, block, params.heads, params.query_runs);
    ptx::await_previous_kernel();
    const auto [batch, head, run] = rows.piece;
    if constexpr (Config::grad_weights) {
      rows.store(quantised_grad_output(params, batch, head, rows.first), sizes.queries);
    } else {
      rows.store(QuantisedQueries<Config>(params, batch, head, rows.first), sizes.queries);
    }
  } else if constexpr (Config::float8 || Config::narrow_values) {
    const u32 index = (block - params.query_blocks) * (kQuantiseThreads / 32) + warp_in_group();
    if (index >= params.value_patches) return;
    ValuePatch patch(params, index);
    ptx::await_previous_kernel();
    patch.round(params.centres.sampled_reach);
  }
}

}  // namespace anyattn::kernels
