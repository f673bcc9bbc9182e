// Online softmax, with conditional rescaling.
//
// Softmax needs some reference near the row's maximum, not the maximum itself. So most tiles take the skip-rescale
// step, which keeps the reference and saves the maximum and the rescaling. Its sums show afterwards whether a weight
// grew too large; then the kernel computes the tile's products again and takes the usual online step.
#pragma once

#include "attention/quantise/quantised.cuh"
#include "attention/visibility/dense_tile.cuh"

namespace anyattn::kernels {

/// Past this size of a reference or a log-sum-exp, fusing its subtraction with the scaling costs over 1e-4 of a weight.
constexpr float kModerateScore = 1024.f;

/// The state of a thread's two rows, whose weights will be rounded to Element.
template <DType Element>
class Softmax {
 public:
  /// Whether the next tile may take the skip-rescale step.
  DEVICE bool may_skip_rescale() const { return may_skip_rescale_; }

  /// Part of the skip-rescale step: turns the products from `From` up to `To` into weights, and sums them by row.
  template <int From, int To, int Columns>
  DEVICE void skip_rescale_part(Fragment<Columns>& x, float scale, float (&sum)[2]) const {
#pragma unroll
    for (int i = From; i < To; ++i) {
      x[i] = ptx::exp2(fmaf(x[i], scale * kLog2e, lifted(reference_[half_of(i)] * -kLog2e)));
      sum[half_of(i)] = column_of(i) == 0 ? x[i] : sum[half_of(i)] + x[i];
    }
  }

  /// The same under a tile of a dense mask.
  template <int From, int To, int Columns, class Dense>
  DEVICE void skip_rescale_part(Fragment<Columns>& x, float scale, const Dense& dense, float (&sum)[2]) const {
    if (Dense::kQuick && dense.partial) {
      return dense.template for_each<From, To>([&](int i, auto entry) {
        x[i] = ptx::exp2(masked_exponent<false>(x[i], scale, reference_[half_of(i)] * -kLog2e, entry));
        sum[half_of(i)] = column_of(i) == 0 ? x[i] : sum[half_of(i)] + x[i];
      });
    }
    skip_rescale_part<From, To>(x, scale, sum);
  }

  /// Ends the skip-rescale step. Returns false, with the state untouched, if a weight may be too large to round to
  /// Element. If `Biased`, a NaN may be one that the online step would hide, so it is turned down too.
  template <bool Biased>
  DEVICE bool accept(const float (&sum)[2]) {
    if (any_lane(Biased ? !(sum[0] + sum[1] <= kWeightLimit) : sum[0] + sum[1] > kWeightLimit)) return false;
    sum_[0] += sum[0];
    sum_[1] += sum[1];
    return true;
  }

  /// Turns masked scores into weights. Whatever was summed with earlier weights must be multiplied by `rescale`.
  template <int Columns>
  DEVICE void online_step(Fragment<Columns>& x, float (&rescale)[2]) {
    float top[2] = {reference_[0], reference_[1]};
#pragma unroll
    for (int i = 0; i < Fragment<Columns>::size; ++i) top[half_of(i)] = fmaxf(top[half_of(i)], x[i]);

    bool unstable = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float previous = reference_[half];
      reference_[half] = quad_max(top[half]);
      top[half] = reference_[half] == -infinity() ? 0.f : reference_[half];
      rescale[half] = ptx::exp2((previous - top[half]) * kLog2e);
      sum_[half] *= rescale[half];
      lost_[half] *= rescale[half];
      // Scores that climb along the keys would fail one skip-rescale step after another.
      const bool climbing = previous != -infinity() && reference_[half] > previous + 1.f;
      unstable |= climbing || fabsf(reference_[half]) > kModerateScore;
    }
    may_skip_rescale_ = !any_lane(unstable);

    // For float32 accuracy over long rows, a tile is summed apart, on top of what the last addition lost.
    constexpr bool kCompensated = Element == DType::float32;
#pragma unroll
    for (int i = 0; i < Fragment<Columns>::size; ++i) {
      x[i] = ptx::exp2(lifted((x[i] - top[half_of(i)]) * kLog2e));
      (kCompensated ? lost_ : sum_)[half_of(i)] += x[i];
    }
#pragma unroll
    for (int half = 0; half < (kCompensated ? 2 : 0); ++half) {
      const float total = __fadd_rn(sum_[half], lost_[half]);
      lost_[half] -= __fadd_rn(total, -sum_[half]);
      sum_[half] = total;
    }
  }

  struct Row {
    float sum;
    float normaliser;  // 0 if no key was visible
    float lse, lse_residual;
  };

  DEVICE Row finish(int half) const { return finished(reference_[half], quad_sum(sum_[half])); }
  DEVICE float reference(int half) const { return reference_[half]; }

  DEVICE static Row finished(float reference, float sum) {
    const float log_sum = Element == DType::float32 ? logf(sum) : __logf(sum / (1 << kLift));
    const float lse = reference + log_sum;
    return {sum, ptx::select(sum == 0.f, 0.f, __fdividef(1.f, sum)), lse,
            ptx::select(sum == 0.f, 0.f, (reference - lse) + log_sum)};
  }

 protected:
  static constexpr float kWeightLimit = Element == DType::float16 ? 6e4f : 1e9f;

  /// FP8 weights are 2^kLift at the reference. That leaves 2.6 nats above it, and 10 below before they round to 0.
  static constexpr int kLift = Element == DType::float8 ? 5 : 0;
  DEVICE static float lifted(float exponent) { return kLift == 0 ? exponent : exponent + kLift; }

  float reference_[2] = {-infinity(), -infinity()};
  float sum_[2] = {};  // this thread's part

 private:
  float lost_[2] = {};
  bool may_skip_rescale_ = false;
};

}  // namespace anyattn::kernels
