// Runs before the backward's main kernel: writes each query tile's RowStatistics, and zeroes the sums and the job
// counter. One block for each tile, with four threads a row. Rows of output and grad_output are aligned to 16 bytes.
// Config gives `element`, `head_size`, `value_size`, `tile_keys` and `aligned_gradients`.
#pragma once

#include "ptx/sync.cuh"
#include "softmax.cuh"

namespace anyattn::kernels {

template <DType Element>
DEVICE float dot(const uint4& a, const uint4& b) {
  const auto pair = [](u32 x, u32 y) {
    return ptx::widen<Element>(x, 0) * ptx::widen<Element>(y, 0) +
           ptx::widen<Element>(x, 1) * ptx::widen<Element>(y, 1);
  };
  return pair(a.x, b.x) + pair(a.y, b.y) + pair(a.z, b.z) + pair(a.w, b.w);
}

/// All blocks together zero `count` floats.
DEVICE void clear(float* sums, i64 count) {
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < count / 4; i += i64(gridDim.x) * blockDim.x) {
    reinterpret_cast<float4*>(sums)[i] = {};
  }
}

extern "C" __global__ void __launch_bounds__(4 * kBackwardQueries)
    anyattn_prepare_backward(const __grid_constant__ PrepareBackwardParams params) {
  constexpr int kVectors = ceil_div(Config::value_size, 8);
  const Sizes& sizes = params.sizes;
  const int matrix = int(blockIdx.x / params.schedule.query_tiles);
  const int row = int(threadIdx.x / 4);
  const int query = int(blockIdx.x % params.schedule.query_tiles) * kBackwardQueries + row;
  ptx::follow_previous_kernel();

  float delta = 0;
  float lse = -infinity();
  float residual = 0;
  if (query < sizes.queries) {
    const auto vectors = [&](const View& view) {
      return reinterpret_cast<const uint4*>(row_of<u16>(view, matrix / sizes.heads, matrix % sizes.heads, query));
    };
    uint4 output[ceil_div(kVectors, 4)] = {};
    uint4 grad_output[ceil_div(kVectors, 4)] = {};
#pragma unroll
    for (int i = 0; i < ceil_div(kVectors, 4); ++i) {
      if (const int vector = 4 * i + lane() % 4; vector < kVectors) {
        output[i] = vectors(params.output)[vector];
        grad_output[i] = vectors(params.grad_output)[vector];
      }
    }
    const i64 at = i64(matrix) * sizes.queries + query;
    lse = params.lse[at];
    if (params.lse_residual != nullptr) residual = params.lse_residual[at];
    if (params.grad_lse != nullptr && lane() % 4 == 0) delta = -params.grad_lse[at];
#pragma unroll
    for (int i = 0; i < ceil_div(kVectors, 4); ++i) delta += dot<Config::element>(output[i], grad_output[i]);
  }
  delta = quad_sum(delta);

  const bool empty = lse == -infinity();
  auto& statistics = params.buffers.statistics[blockIdx.x];
  if (lane() % 4 == 0) {
    statistics.lse2[row] = empty ? infinity() : fmaf(lse, kLog2e, residual * kLog2e);
    statistics.delta[row] = empty ? 0.f : delta;
    statistics.lse[row] = empty ? infinity() : lse;
    statistics.residual2[row] = residual * kLog2e;
  }
  const int extreme = __syncthreads_or(int(!empty && fabsf(lse) > kModerateScore));
  if (threadIdx.x == 0) statistics.extreme = extreme;

  if (blockIdx.x == 0 && threadIdx.x == 0) *params.buffers.next_job = 0;
  clear(params.buffers.query_sums, params.buffers.summed_queries * round_up(Config::head_size, 8));
  clear(params.buffers.key_sums, params.buffers.summed_keys * round_up(Config::head_size, 8));
  clear(params.buffers.value_sums, params.buffers.summed_keys * round_up(Config::value_size, 8));
}

}  // namespace anyattn::kernels
