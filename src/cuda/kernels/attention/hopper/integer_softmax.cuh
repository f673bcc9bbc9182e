// A softmax step on products of bytes, for a tile whose keys share their runs' scales.
//
// A row's largest score there is that of its largest integer, which is cheap to find before the exponentials. FP8
// leaves weights so little room that the reference rises often, and computing such a tile twice would cost far more.
#pragma once

#include "attention/softmax.cuh"

namespace anyattn::kernels::hopper {

/// `Biased` is as for `dequantise`.
template <DType Element, bool Biased, int Runs>
class IntegerSoftmax : public Softmax<Element> {
  using Softmax<Element>::kLift, Softmax<Element>::lifted, Softmax<Element>::reference_, Softmax<Element>::sum_;

 public:
  /// What turns the integers into scores in base 2.
  struct Factors {
    float of[Runs][2];

    DEVICE Factors(const float (&runs)[Runs], const float2& rows, float scale) {
#pragma unroll
      for (int run = 0; run < Runs; ++run) {
        of[run][0] = rows.x * (scale * kLog2e) * runs[run];
        of[run][1] = rows.y * (scale * kLog2e) * runs[run];
      }
    }

    /// Not if a run has no shared scale, or the largest integer is not the largest score.
    DEVICE bool suit() const {
      float least = of[0][0], most = of[0][0];
#pragma unroll
      for (int i = 1; i < 2 * Runs; ++i) {
        least = fminf(least, of[i / 2][i % 2]);
        most = fmaxf(most, of[i / 2][i % 2]);
      }
      return (Biased ? fminf(least, kLargestFactor - most) : least) > 0;
    }
  };

  /// Raises the reference if a weight would be too large to round to Element, and then calls `rescale` with the rows'
  /// factors. Returns false, with nothing changed, if the scores are too large for `to_weights`.
  DEVICE bool make_room(const Fragment<Runs * kRunKeys>& x, const Factors& factors, const auto& rescale) {
    float top[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int run = 0; run < Runs; ++run) {
        const float score = largest(x, run, half) * factors.of[run][half];
        top[half] = run == 0 ? score : fmaxf(top[half], score);
      }
    }
    const float size = fabsf(top[0]) + fabsf(top[1]);
    const float exponent = fmaxf(top[0] + offset(0), top[1] + offset(1));
    if (any_lane(ptx::select(size <= kModerateScore, exponent, infinity()) > kLargestExponent)) {
      if (any_lane(!(size <= kModerateScore))) return false;
      float shrink[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float previous = reference_[half];
        reference_[half] = fmaxf(previous, quad_max(top[half]) * (1 / kLog2e));
        shrink[half] = ptx::exp2((previous - reference_[half]) * kLog2e);
        sum_[half] *= shrink[half];
      }
      rescale(shrink);
    }
    return true;
  }

  DEVICE void to_weights(Fragment<Runs * kRunKeys>& x, const Factors& factors) {
    float sum[2];
#pragma unroll
    for (int i = 0; i < Runs * kRunKeys / 2; ++i) {
      const int half = half_of(i);
      const float factor = factors.of[column_of(i) / kRunKeys][half];
      x[i] = ptx::exp2(Biased ? fmaf(x[i], factor, fmaf(factor, -kIntegerZero, offset(half)))
                              : fmaf(float(__float_as_int(x[i])), factor, offset(half)));
      sum[half] = column_of(i) == 0 ? x[i] : sum[half] + x[i];
    }
    sum_[0] += sum[0];
    sum_[1] += sum[1];
  }

 private:
  static constexpr float kLargestExponent = Element == DType::float8 ? 8.8f : Element == DType::float16 ? 15 : 30;
  /// Up to this, taking kIntegerZero out through the offset costs no more than rounding a weight to bfloat16.
  static constexpr float kLargestFactor = 0x1p-7f;

  DEVICE float offset(int half) const { return lifted(reference_[half] * -kLog2e); }

  DEVICE static float largest(const Fragment<Runs * kRunKeys>& x, int run, int half) {
    const float* first = x.x + run * kRunKeys / 2 + 2 * half;
    int top = max(__float_as_int(first[0]), __float_as_int(first[1]));
#pragma unroll
    for (int i = 4; i < (Config::trial & 8 ? 4 : kRunKeys / 2); i += 4)
      top = max(max(top, __float_as_int(first[i])), __float_as_int(first[i + 1]));
    return Biased ? __int_as_float(top) - kIntegerZero : float(top);
  }
};

}  // namespace anyattn::kernels::hopper
