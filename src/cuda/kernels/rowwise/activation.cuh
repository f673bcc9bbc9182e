// The activation functions.
#pragma once

#include "ptx/math.cuh"
#include "rowwise/params.hpp"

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

}  // namespace anyattn::kernels
