// What the layer norm's forward and backward share.
#pragma once

#include "rowwise/operand.cuh"

namespace anyattn::kernels {

using Rows = Floats[Config::rows][Config::chunks];
constexpr float kPerChannel = 1.0f / Config::channels;

/// Takes each row's mean from it.
DEVICE void centre(Rows& x, const Share& share, GroupSum<Config::threads>& sum_over_row) {
  float sums[Config::rows] = {};
  ANYATTN_EACH_CHUNK(row, k) sums[row] += x[row][k].sum();
  sum_over_row(sums);
  ANYATTN_EACH_CHUNK(row, k) {
    // One step of Newton's method makes the quotient exact where it can be, so that a constant row gives zeros.
    const float rough = sums[row] * kPerChannel;
    const float mean = fmaf(fmaf(-rough, Config::channels, sums[row]), kPerChannel, rough);
    const Channels<> channels = channels_of(share, k);
    x[row][k] = Floats::of([&](int i) { return channels.has(i) ? x[row][k][i] - mean : 0.0f; });
  }
}

}  // namespace anyattn::kernels
