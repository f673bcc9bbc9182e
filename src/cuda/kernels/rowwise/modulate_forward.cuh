// sum = x + gate * y, and output = (norm(sum) * weight + bias) * (1 + scale) + shift.
#pragma once

#include "rowwise/normalise.cuh"

namespace anyattn::kernels {

extern "C" __global__ void __launch_bounds__(Config::threads, Config::resident)
    anyattn_modulate_forward(const __grid_constant__ RowParams params) {
  GroupSum<Config::threads> sum_over_row;
  Share share(params);
  do {
    ANYATTN_INPUT(x);
    ANYATTN_INPUT(y);
    ANYATTN_INPUT(gate);
    ANYATTN_INPUT(weight);
    ANYATTN_INPUT(bias);
    ANYATTN_INPUT(scale);
    ANYATTN_INPUT(shift);
    Rows rows;
    ANYATTN_EACH_CHUNK(row, k) {
      rows[row][k] = x(row, k);
      if constexpr (y.kPresent) {  // the norm is of the rounded sum, which is what the backward gets
        rows[row][k] =
            write<Config::sum_dtype>(params.sum.value, share, row, k, rows[row][k] + gate.times(y(row, k), row, k));
      }
    }
    if constexpr (Config::norm == kLayerNorm) centre(rows, share, sum_over_row);
    if constexpr (Config::norm != kNoNorm) {
      float squares[Config::rows] = {};
      ANYATTN_EACH_CHUNK(row, k) squares[row] += rows[row][k].dot(rows[row][k]);
      sum_over_row(squares);
      ANYATTN_EACH_CHUNK(row, k) rows[row][k] = rows[row][k] * rsqrtf(squares[row] * kPerChannel + params.eps);
    }
    if constexpr (Config::output_use != 0) {
      ANYATTN_EACH_CHUNK(row, k) {
        Floats result = bias.plus(weight.times(rows[row][k], row, k), row, k);
        if constexpr (scale.kPresent) result = result * (scale(row, k) + 1);
        write<Config::output_dtype>(params.output.value, share, row, k, shift.plus(result, row, k));
      }
    }
  } while (share.advance());
}

}  // namespace anyattn::kernels
