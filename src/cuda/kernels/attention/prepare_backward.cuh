// Runs before the backward's main kernel: writes the RowStatistics, and zeroes what that kernel adds to. One block for
// each RowStatistics, with four threads a row.
#pragma once

#include "attention/params.hpp"
#include "attention/softmax.cuh"
#include "common/row_dot.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

/// All blocks together zero `count` things.
template <class T>
DEVICE void clear(void* memory, i64 count) {
#pragma unroll 1
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += i64(gridDim.x) * blockDim.x)
    static_cast<T*>(memory)[i] = {};
}

extern "C" __global__ void __launch_bounds__(4 * kStatisticsRows)
    anyattn_prepare_backward(const __grid_constant__ BackwardParams params) {
  constexpr int kVectors = round_up(Config::value_size, 8) * size_of(Config::element) / 16;
  const Sizes& sizes = params.scoring.sizes;
  const BackwardBuffers& buffers = params.buffers;
  const int matrix = int(blockIdx.x / buffers.row_blocks);
  const int row = int(threadIdx.x / 4);
  const int wanted = int(blockIdx.x % buffers.row_blocks) * kStatisticsRows + row;
  const int query = min(wanted, sizes.queries - 1);
  const i64 at = i64(matrix) * sizes.queries + query;
  const auto vectors = [&](const View& view) {
    return reinterpret_cast<const uint4*>(
        row_of<Bits<Config::element>>(view, matrix / sizes.heads, matrix % sizes.heads, query));
  };
  ptx::let_next_kernel_start();
  if (params.statistics_wait) ptx::await_previous_kernel();

  float lse = params.lse[at];
  float residual = params.lse_residual != nullptr ? params.lse_residual[at] : 0.f;
  if (params.quantised.lse_shift != nullptr) shift_exactly(lse, residual, -params.quantised.lse_shift[at]);
  const float grad_lse = params.grad_lse != nullptr ? params.grad_lse[at] : 0.f;
  const float delta =
      row_dot<Config::element, kVectors>(vectors(params.output), vectors(params.grad_output)) - grad_lse;

  const bool empty = wanted != query || lse == -infinity();
  RowStatistics& statistics = buffers.statistics[blockIdx.x];
  if (lane() % 4 == 0) {
    statistics.lse2[row] = empty ? infinity() : fmaf(lse, kLog2e, residual * kLog2e);
    statistics.delta[row] = empty ? 0.f : delta;
    statistics.lse[row] = empty ? infinity() : lse;
    statistics.residual2[row] = empty ? 0.f : residual * kLog2e;
  }
  const int extreme = __syncthreads_or(int(!empty && fabsf(lse) > kModerateScore));
  if (threadIdx.x == 0) statistics.extreme = extreme;

  const i64 summed_queries = buffers.summed_queries * Config::query_copies;
  const i64 summed_keys = buffers.summed_keys * params.schedule.copies;
  clear<float4>(buffers.query_sums, summed_queries * round_up(Config::head_size, 8) / 4);
  clear<float4>(buffers.key_sums, summed_keys * round_up(Config::head_size, 8) / 4);
  clear<float4>(buffers.value_sums, summed_keys * round_up(Config::value_size, 8) / 4);
  if (buffers.row_sums != nullptr) clear<float>(buffers.row_sums, summed_queries);
  clear<int>(buffers.counters, buffers.counter_count);
  clear<float>(params.grad_mask.data, params.grad_mask_size);
  // Otherwise it runs beside the mask's kernels, and must only outlast them.
  if (blockIdx.x == gridDim.x - 1) ptx::await_previous_kernel();
}

}  // namespace anyattn::kernels
