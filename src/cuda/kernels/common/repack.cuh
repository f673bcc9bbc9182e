// Copies a tensor with any strides into aligned rows that are padded with zeros to a multiple of 8 channels.
// Each thread writes 8 channels.
#pragma once

#include "common/view.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

extern "C" __global__ void anyattn_repack(const __grid_constant__ RepackParams params) {
  using Element = Bits<Config::element>;
  struct alignas(16) Eight {
    Element x[8];
  };
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const int vectors = params.padded_channels / 8;
  const i64 row = index / vectors;
  ptx::follow_previous_kernel();
  if (row >= params.rows) return;

  const i64 matrix = row / params.tokens;
  const auto* source =
      row_of<Element>(params.source, int(matrix / params.heads), int(matrix % params.heads), int(row % params.tokens));
  Eight eight{};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int channel = int(index % vectors) * 8 + i;
    if (channel < params.channels) eight.x[i] = source[channel * params.source.channel_stride];
  }
  static_cast<Eight*>(params.destination)[index] = eight;
}

}  // namespace anyattn::kernels
