// exp and tanh on vectors. The polynomials are minimax fits of relative error.
#pragma once

#include "cpu/runtime/simd/common.hpp"

namespace anyattn::cpu {

/// For x below 88, to 2e-7. Exactly 1 at 0, and exactly 0 from -88 down to -inf. Keeps NaN.
template <class V>
ANYATTN_INLINE V exponential(V x) {
  // exp(x) = 2^n * 2^r with n = round(x log2(e)). Adding 1.5 * 2^23 rounds, and leaves n + 127 in the lowest bits.
  const V log2e = V::all(1.44269504F);
  const V shifter = V::all(0x1.8p23F + 127);
  x = max(V::all(-88), x);
  const V shifted = fma(x, log2e, shifter);
  const V r = fma(x, log2e, shifter - shifted);
  V power = fma(V::all(0.0013264739F), r, V::all(0.00967151672F));
  power = fma(power, r, V::all(0.0555073358F));
  power = fma(power, r, V::all(0.240222424F));
  power = fma(power, r, V::all(0.693147004F));
  return fma(power, r, V::all(1)) * shifted_to_exponent(shifted);
}

/// cap * tanh(score / cap), with a small relative error however large the cap is.
template <class V>
ANYATTN_INLINE V soft_capped(V score, V cap) {
  const V zero = V::all(0);
  const V one = V::all(1);
  const V x = score / cap;
  const V square = x * x;
  V ratio = fma(V::all(-0.00570494635F), square, V::all(0.0206390526F));
  ratio = fma(ratio, square, V::all(-0.0537397042F));
  ratio = fma(ratio, square, V::all(0.133314416F));
  ratio = fma(ratio, square, V::all(-0.333332807F));
  const V near = fma(ratio * square, score, score);

  const V magnitude = max(x, zero - x);
  const V decay = exponential(V::all(-2) * magnitude);
  const V far = (one - decay) / (one + decay) * if_less(x, zero, zero - cap, cap);
  return if_less(magnitude, V::all(0.625F), near, far);
}

}  // namespace anyattn::cpu
