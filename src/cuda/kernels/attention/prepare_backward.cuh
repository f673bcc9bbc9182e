// Runs before the backward's main kernel: finds the keys' centres, writes the RowStatistics, and zeroes what that
// kernel adds to. After the centres' blocks comes one for each RowStatistics, with four threads a row.
#pragma once

#include "attention/output_residual.cuh"
#include "attention/params.hpp"
#include "attention/quantise/sampled_centre.cuh"
#include "attention/softmax.cuh"
#include "attention/thresholds.hpp"
#include "common/row_dot.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

/// The statistics' blocks together zero `count` things.
template <class T>
DEVICE void clear(void* memory, i64 count, u32 block, u32 blocks) {
#pragma unroll 1
  for (i64 i = i64(block) * kPrepareThreads + threadIdx.x; i < count; i += i64(blocks) * kPrepareThreads)
    static_cast<T*>(memory)[i] = {};
}

constexpr int kVectors = round_up(Config::value_size, 8) * size_of(Config::element) / 16;

/// With few registers, short calls run in one wave.
constexpr int kResidentBlocks = kArchitecture != 90 ? 4 : kVectors <= 8 ? 6 : 5;

extern "C" __global__ void __launch_bounds__(kPrepareThreads, kResidentBlocks)
    anyattn_prepare_backward(const __grid_constant__ BackwardParams params) {
  ptx::let_next_kernel_start();
  if (params.statistics_wait || (Config::block_mask && blockIdx.x < params.centre_blocks)) ptx::await_previous_kernel();
  if (blockIdx.x < params.centre_blocks)
    return sample_centre<kPrepareThreads>(params.key, params.scoring, blockIdx.x, params.key_centres);

  const u32 block = blockIdx.x - params.centre_blocks;
  const Sizes& sizes = params.scoring.sizes;
  const BackwardBuffers& buffers = params.buffers;
  // Neighbouring blocks take neighbouring heads, which most callers keep side by side.
  const int head = int(params.heads.remainder(block));
  const int row_block = int(params.row_blocks.remainder(params.heads.quotient(block)));
  const int batch = int(params.row_blocks.quotient(params.heads.quotient(block)));
  const int matrix = batch * sizes.heads + head;
  const int row = int(threadIdx.x / 4);
  const int wanted = row_block * kStatisticsRows + row;
  const int query = min(wanted, sizes.queries - 1);
  const i64 at = i64(matrix) * sizes.queries + query;
  const auto vectors = [&](const View& view) {
    return reinterpret_cast<const uint4*>(row_of<Bits<Config::element>>(view, batch, head, query));
  };
  float lse = params.lse[at];
  float residual = params.lse_residual != nullptr ? params.lse_residual[at] : 0.f;
  if (params.given_lse != nullptr) {
    const float* given_residual = params.given_lse_residual != nullptr ? params.given_lse_residual + at : nullptr;
    if (is_merged(params.given_lse[at], given_residual, lse, residual)) lse = not_a_number();
  }
  if (params.quantised.lse_shift != nullptr) shift_lse(lse, residual, -params.quantised.lse_shift[at]);
  const float grad_lse = params.grad_lse != nullptr ? params.grad_lse[at] : 0.f;
  float delta = -grad_lse;
  if (params.grad_weights.lse_shift != nullptr) delta -= params.grad_weights.lse_shift[at];
  if constexpr (Config::residual) {
    delta += OutputResidual<Config::element, Config::value_size>::dot(
        vectors(params.output), vectors(params.grad_output), params.output_residual, matrix, query, sizes.queries);
  } else {
    delta += row_dot<Config::element, kVectors>(vectors(params.output), vectors(params.grad_output));
  }

  const bool empty = wanted != query || lse == -infinity();
  if (Config::packed && !(fabsf(delta) < infinity())) lse = not_a_number();  // dV reads a finite copy of dO
  RowStatistics& statistics = buffers.statistics[matrix * buffers.row_blocks + row_block];
  if (lane() % 4 == 0) {
    statistics.lse2[row] = empty ? infinity() : fmaf(lse, kLog2e, residual * kLog2e);
    statistics.delta[row] = empty ? 0.f : delta;
    statistics.lse[row] = empty ? infinity() : lse;
    statistics.residual2[row] = empty ? 0.f : residual * kLog2e;
  }
  const bool extreme = !empty && fabsf(lse) > kModerateScore;
  int bits = 0;
#pragma unroll
  for (int i = 0; i < (Config::packed ? kStatisticsRows / 16 : 1); ++i)
    bits |= int(__syncthreads_or(int(extreme && (!Config::packed || row / 16 == i))) != 0) << i;
  if (threadIdx.x == 0) statistics.extreme = bits;

  const u32 blocks = gridDim.x - params.centre_blocks;
  clear<uint4>(buffers.zeroed, buffers.zeroed_runs, block, blocks);
  if (params.grad_mask_size > 0) clear<float>(params.grad_mask.data, params.grad_mask_size, block, blocks);
  // Otherwise it runs beside the mask's kernels, and must only outlast them.
  if (blockIdx.x == gridDim.x - 1) ptx::await_previous_kernel();
}

}  // namespace anyattn::kernels
