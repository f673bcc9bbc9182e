// output = activation(x) * y or, given the gradient of that, those of x and y.
#pragma once

#include "rowwise/activation.cuh"
#include "rowwise/operand.cuh"

namespace anyattn::kernels {

extern "C" __global__ void __launch_bounds__(Config::threads, Config::resident)
    anyattn_activate(const __grid_constant__ RowParams params) {
  Share share(params);
  ANYATTN_GRADIENT(x);
  ANYATTN_GRADIENT(y);
  do {
    ANYATTN_INPUT(x);
    ANYATTN_INPUT(y);
    const Incoming<Config::output_dtype, Config::output_use & kHasGradient> grad(params.output.gradient, share);
    ANYATTN_EACH_CHUNK(row, k) {
      const Floats given = x(row, k);
      const Floats values = Floats::of([&](int i) { return activated(given[i]).value; });
      if constexpr (grad.kPresent) {
        const Floats slopes = Floats::of([&](int i) { return activated(given[i]).slope; });
        grad_x.take(row, k, y.times(grad(row, k), row, k) * slopes);
        grad_y.take(row, k, grad(row, k) * values);
      } else {
        write<Config::output_dtype>(params.output.value, share, row, k, y.times(values, row, k));
      }
    }
  } while (share.advance());
}

}  // namespace anyattn::kernels
