// The skip-rescale step on products of bytes, for a tile whose keys share their runs' scales.
//
// FP8 leaves weights so little room that the reference rises often. Computing such a tile twice would cost too much,
// and so would finding every tile's maximum. So the weights are shrunk while they are still float32.
#pragma once

#include "attention/softmax.cuh"

namespace anyattn::kernels::hopper {

/// The products must have started from kIntegerZero.
template <DType Element, int Runs>
class IntegerSoftmax : public Softmax<Element> {
  using Softmax<Element>::kLift, Softmax<Element>::lifted, Softmax<Element>::reference_, Softmax<Element>::sum_;

  using Products = Fragment<Runs * kRunKeys>;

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

    /// Not if a run has no shared scale, the call's scale is not positive, or the scores are huge.
    DEVICE bool suit() const {
      float least = of[0][0], most = of[0][0];
#pragma unroll
      for (int i = 1; i < 2 * Runs; ++i) {
        least = fminf(least, of[i / 2][i % 2]);
        most = fmaxf(most, of[i / 2][i % 2]);
      }
      return fminf(least, kLargestFactor - most) > 0;
    }
  };

  /// What a step has summed in each row, and a bound on its weights.
  struct Sums {
    float sum[2], bound[2];
  };

  /// Takes the reference from a work tile's first products. Returns false if that is too large for `to_weights`.
  DEVICE bool start(const Products& x, const Factors& factors) {
    float top[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int run = 0; run < Runs; ++run) {
        const float score = largest(x, run, half) * factors.of[run][half];
        top[half] = run == 0 ? score : fmaxf(top[half], score);
      }
      top[half] = quad_max(top[half]) * (1 / kLog2e);
    }
    if (any_lane(!is_moderate(top))) return false;
    reference_[0] = top[0];
    reference_[1] = top[1];
    return true;
  }

  /// Whether this thread's reference suits `to_weights`.
  DEVICE bool is_settled() const { return is_moderate(reference_); }

  DEVICE Sums to_weights(Products& x, const Factors& factors) const {
    // In FP8 the sum of 8 weights at the reference stays within the limit, where that of the row's would not.
    constexpr int kGroup = Element == DType::float8 ? 16 : Products::size;
    Sums sums;
    float part[2];
#pragma unroll
    for (int i = 0; i < Products::size; ++i) {
      const int half = half_of(i);
      const float factor = factors.of[column_of(i) / kRunKeys][half];
      x[i] = ptx::exp2(fmaf(x[i], factor, fmaf(factor, -kIntegerZero, offset(half))));
      part[half] = column_of(i % kGroup) == 0 ? x[i] : part[half] + x[i];
      if (column_of(i % kGroup) != column_of(kGroup - 1)) continue;
      sums.sum[half] = i < kGroup ? part[half] : sums.sum[half] + part[half];
      sums.bound[half] = i < kGroup ? part[half] : fmaxf(sums.bound[half], part[half]);
    }
    return sums;
  }

  /// Whether the weights are too large to round to Element.
  DEVICE static bool overflow(const Sums& sums) { return any_lane(fmaxf(sums.bound[0], sums.bound[1]) > kLimit); }

  /// Raises the reference of the rows that overflow, and shrinks their weights. Whatever was summed with earlier
  /// weights must be multiplied by `rescale`. Returns false, with the state untouched, if a weight is beyond float32.
  DEVICE bool make_room(Products& x, Sums& sums, float (&rescale)[2]) {
    if (any_lane(fmaxf(sums.bound[0], sums.bound[1]) > 1e30f)) return false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float bound = quad_max(sums.bound[half]), previous = reference_[half];
      if (bound > kRaiseAt) reference_[half] += __logf(bound * (1.f / (1 << kLift)));
      rescale[half] = ptx::exp2((previous - reference_[half]) * kLog2e);
      sum_[half] *= rescale[half];
      sums.sum[half] *= rescale[half];
    }
    x.scale_rows(rescale);
    return true;
  }

  DEVICE void add(const Sums& sums) {
    sum_[0] += sums.sum[0];
    sum_[1] += sums.sum[1];
  }

 private:
  static constexpr float kLimit = Element == DType::float8 ? kLargestFloat8 : Softmax<Element>::kWeightLimit;
  /// Rows near the limit rise with the others, and so need no turn of their own.
  static constexpr float kRaiseAt = 0.6f * kLimit;

  DEVICE static bool is_moderate(const float (&scores)[2]) {
    return fabsf(scores[0]) + fabsf(scores[1]) <= kModerateScore;
  }

  DEVICE float offset(int half) const { return lifted(reference_[half] * -kLog2e); }

  DEVICE static float largest(const Products& x, int run, int half) {
    const float* first = x.x + run * kRunKeys / 2 + 2 * half;
    int top = max(__float_as_int(first[0]), __float_as_int(first[1]));
#pragma unroll
    for (int i = 4; i < kRunKeys / 2; i += 4)
      top = max(max(top, __float_as_int(first[i])), __float_as_int(first[i + 1]));
    return __int_as_float(top) - kIntegerZero;
  }
};

}  // namespace anyattn::kernels::hopper
