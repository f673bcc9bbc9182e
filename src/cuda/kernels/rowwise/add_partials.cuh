// Adds up the blocks' partial sums of each shared operand's gradient, in a fixed order.
#pragma once

#include "ptx/math.cuh"
#include "ptx/sync.cuh"
#include "rowwise/params.hpp"

namespace anyattn::kernels {

extern "C" __global__ void __launch_bounds__(AddPartialsParams::kThreads)
    anyattn_add_partials(const __grid_constant__ AddPartialsParams params) {
  constexpr int kColumns = AddPartialsParams::kColumns, kLanes = kColumns / 4,
                kGroups = AddPartialsParams::kThreads / kLanes;
  __shared__ __align__(16) float of_groups[kGroups][kColumns];
  const int index = int(blockIdx.x) / params.column_blocks, result = index % params.most_results;
  const int first = int(blockIdx.x) % params.column_blocks * kColumns;
  const int group = int(threadIdx.x / kLanes), column = int(threadIdx.x % kLanes) * 4;
  const PartialSums& sums = params.sums[index / params.most_results];
  ptx::await_previous_kernel();
  if (result >= sums.results) return;

  float4 total{};
  const float* partials = sums.partials + result * sums.result_stride + first + column;
  if (const int left = params.channels - first - column; left >= 4) {
#pragma unroll 8
    for (int term = group; term < sums.terms; term += kGroups) {
      const float4 four = *reinterpret_cast<const float4*>(partials + term * sums.term_stride);
      total = {total.x + four.x, total.y + four.y, total.z + four.z, total.w + four.w};
    }
  } else {
    for (int term = group; term < sums.terms; term += kGroups) {
      const auto at = [&](int i) { return i < left ? partials[term * sums.term_stride + i] : 0.0f; };
      total = {total.x + at(0), total.y + at(1), total.z + at(2), 0};
    }
  }
  *reinterpret_cast<float4*>(&of_groups[group][column]) = total;
  __syncthreads();

  const int channel = first + int(threadIdx.x);
  if (threadIdx.x >= kColumns || channel >= params.channels) return;
  float sum = 0;
#pragma unroll
  for (const auto& of_group : of_groups) sum += of_group[threadIdx.x];
  const i64 offset = result * sums.row_stride + channel * sums.channel_stride;
  if (sums.is_float32) {
    static_cast<float*>(sums.gradient)[offset] = sum;
  } else {
    static_cast<u16*>(sums.gradient)[offset] =
        u16(sums.is_bfloat16 ? ptx::pack<DType::bfloat16>(sum, 0) : ptx::pack<DType::float16>(sum, 0));
  }
}

}  // namespace anyattn::kernels
