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
  const int first = int(index % vectors) * 8;
  const auto row_in = [&](const View& view) {
    return row_of<Element>(view, int(matrix / params.heads), int(matrix % params.heads), int(row % params.tokens));
  };
  const Element* source = row_in(params.source);
  Eight eight{};
  if (params.aligned) {
    if (first < params.channels) eight = *reinterpret_cast<const Eight*>(source + first);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (first + i < params.channels) eight.x[i] = source[(first + i) * params.source.channel_stride];
    }
  }
  *reinterpret_cast<Eight*>(row_in(params.destination) + first) = eight;
}

}  // namespace anyattn::kernels
