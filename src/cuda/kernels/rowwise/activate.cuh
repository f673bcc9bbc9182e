// output = activation(x) * y or, given the gradient of that, those of x and y.
#pragma once

#include "rowwise/operand.cuh"

namespace anyattn::kernels {

struct Activated {
  float value, slope;
};

DEVICE Activated activated(float x) {
  if constexpr (Config::activation == kIdentity) {
    return {x, 1};
  } else if constexpr (Config::activation == kGelu) {
    const float share = 0.5f + 0.5f * erff(0.70710678f * x);
    return {x * share, share + x * 0.39894228f * ptx::exp2(-0.5f * kLog2e * x * x)};
  } else {
    // Both are x sigmoid(x (a + b x x)).
    constexpr float kA = Config::activation == kSilu ? 1 : 1.59576912f, kB = 0.044715f * kA;
    const auto polynomial = [&](float a, float b) { return Config::activation == kSilu ? a : a + b * (x * x); };
    const float share = __fdividef(1, 1 + ptx::exp2(x * polynomial(-kLog2e * kA, -kLog2e * kB)));
    return {x * share, share + x * share * (1 - share) * polynomial(kA, 3 * kB)};
  }
}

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
