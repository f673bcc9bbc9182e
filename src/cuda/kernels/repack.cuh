// Copies a tensor of 16-bit elements with any strides into rows that are aligned and padded with zeros to 16 bytes.
// Each thread writes 16 bytes.
#pragma once

#include "ptx/sync.cuh"

namespace anyattn::kernels {

extern "C" __global__ void anyattn_repack(const RepackParams params) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const int vectors = params.padded_channels / 8;
  const i64 row = index / vectors;
  ptx::follow_previous_kernel();
  if (row >= params.rows) return;

  const i64 matrix = row / params.tokens;
  const u16* source =
      row_of<u16>(params.source, int(matrix / params.heads), int(matrix % params.heads), int(row % params.tokens));
  const auto element = [&](int offset) -> u32 {
    const int channel = int(index % vectors) * 8 + offset;
    return channel < params.channels ? source[channel * params.source.channel_stride] : 0;
  };
  const auto pair = [&](int offset) { return element(offset) | element(offset + 1) << 16; };
  static_cast<uint4*>(params.destination)[index] = {pair(0), pair(2), pair(4), pair(6)};
}

}  // namespace anyattn::kernels
