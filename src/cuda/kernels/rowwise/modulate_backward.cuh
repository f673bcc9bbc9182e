// The backward of modulate_forward.cuh. x is what was normalised. Its statistics are found again, as the row is in
// registers anyway.
#pragma once

#include "ptx/sync.cuh"
#include "rowwise/normalise.cuh"

namespace anyattn::kernels {

extern "C" __global__ void __launch_bounds__(Config::threads, Config::resident)
    anyattn_modulate_backward(const __grid_constant__ RowParams params) {
  constexpr bool kModulated = Config::output_use != 0, kCentred = Config::norm == kLayerNorm;
  GroupSum<Config::threads> sum_over_row;
  Share share(params);
  ANYATTN_GRADIENT(x);
  ANYATTN_GRADIENT(y);
  ANYATTN_GRADIENT(gate);
  ANYATTN_GRADIENT(weight);
  ANYATTN_GRADIENT(bias);
  ANYATTN_GRADIENT(scale);
  ANYATTN_GRADIENT(shift);
  do {
    ANYATTN_INPUT(x);
    const Incoming<Config::output_dtype, Config::output_use> grad_output(params.output.gradient, share);
    const Incoming<Config::sum_dtype, Config::sum_use> grad_sum(params.sum.gradient, share);
    ANYATTN_INPUT(y);
    ANYATTN_INPUT(gate);
    ANYATTN_INPUT(weight);
    ANYATTN_INPUT(bias);
    ANYATTN_INPUT(scale);
    const auto scaled = [&](int row, int k) {
      return scale.kPresent ? grad_output(row, k) * (scale(row, k) + 1) : grad_output(row, k);
    };

    Rows rows;
    float sums[(kCentred ? 3 : 2) * Config::rows] = {};  // of each row: x x, grad x, and for a layer norm grad
    if constexpr (kModulated) {
      ANYATTN_EACH_CHUNK(row, k) rows[row][k] = x(row, k);
      if constexpr (kCentred) centre(rows, share, sum_over_row);
      ANYATTN_EACH_CHUNK(row, k) {
        const Floats grad = weight.times(scaled(row, k), row, k);
        sums[row] += rows[row][k].dot(rows[row][k]);
        sums[Config::rows + row] += grad.dot(rows[row][k]);
        if constexpr (kCentred) sums[2 * Config::rows + row] += grad.sum();
      }
      if constexpr (Config::norm != kNoNorm) sum_over_row(sums);
    }
    ANYATTN_EACH_CHUNK(row, k) {
      Floats grad;
      if constexpr (kModulated) {
        Floats normed = rows[row][k];
        grad = weight.times(scaled(row, k), row, k);
        if constexpr (Config::norm != kNoNorm) {
          const float factor = rsqrtf(sums[row] * kPerChannel + params.eps);
          const float along = sums[Config::rows + row] * kPerChannel * factor;
          normed = normed * factor;
          if constexpr (kCentred) grad = grad + sums[2 * Config::rows + row] * -kPerChannel;
          grad = (grad + normed * -along) * factor;
        }
        grad_shift.take(row, k, grad_output(row, k));
        grad_scale.take(row, k, grad_output(row, k) * bias.plus(weight.times(normed, row, k), row, k));
        grad_bias.take(row, k, scaled(row, k));
        grad_weight.take(row, k, scaled(row, k) * normed);
        grad = grad_sum.plus(grad, row, k);
      } else {
        grad = grad_sum(row, k);
      }
      grad_x.take(row, k, grad);
      grad_y.take(row, k, gate.times(grad, row, k));
      if constexpr (grad_gate.kWanted) grad_gate.take(row, k, grad * y(row, k));
    }
  } while (share.advance());
  ptx::let_next_kernel_start();
  grad_gate.finish();
  grad_weight.finish();
  grad_bias.finish();
  grad_scale.finish();
  grad_shift.finish();
}

}  // namespace anyattn::kernels
