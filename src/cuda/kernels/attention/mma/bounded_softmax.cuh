// Online softmax of 8-bit scores, whose weights never pass a bound.
//
// Where a tile's keys share a scale, a row's largest score is that of its largest integer. So it is cheap to know
// before the exponentials that the reference can stay, and they need no branch between them and the product with V.
#pragma once

#include "attention/softmax.cuh"

namespace anyattn::kernels::mma {

/// A weight is exp2(x * factor + offset), with the entries for its row.
struct Exponents {
  float factor[2], offset[2];
};

/// The state of a thread's two rows in each of `Count` fragments, whose weights will be rounded to Element.
///
/// `Narrow` weights stay within FP8's range, and multiply centred values. The others are summed as they were rounded,
/// so that an offset of the values comes through unchanged. An `Isolated` row's reference never rises for another row's
/// sake, which may be of another sequence.
template <DType Element, bool Narrow, bool Isolated, int Count>
class BoundedSoftmax {
 public:
  /// For products of bytes that started from kIntegerZero. `scale` turns them into scores.
  DEVICE Exponents of_integers(int m, const float (&scale)[2]) const {
    Exponents result;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      result.factor[half] = scale[half] * kLog2e;
      result.offset[half] = fmaf(result.factor[half], -kIntegerZero, fmaf(reference_[m][half], -kLog2e, kLift));
    }
    return result;
  }

  /// Whether those give this thread accurate weights within the bound.
  template <int Columns>
  DEVICE static bool suit(const Exponents& exponents, const Fragment<Columns>& x) {
    int top[2] = {};
#pragma unroll
    for (int i = 0; i < Fragment<Columns>::size; ++i) top[half_of(i)] = max(top[half_of(i)], __float_as_int(x[i]));
    bool result = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      result &= fmaf(__int_as_float(top[half]), exponents.factor[half], exponents.offset[half]) <= kLargestExponent;
      result &= __float_as_uint(exponents.factor[half]) <= __float_as_uint(kLargestFactor);  // nor is it negative
    }
    return result;
  }

  /// Takes the reference from masked scores. If it has to rise, `output` is rescaled.
  template <int Columns, int Channels>
  DEVICE Exponents of_scores(int m, Fragment<Columns>& x, Fragment<Channels>& output) {
    float top[2] = {reference_[m][0], reference_[m][1]};
#pragma unroll
    for (int i = 0; i < Fragment<Columns>::size; ++i) top[half_of(i)] = fmaxf(top[half_of(i)], x[i]);
    constexpr float kHeadroom = (kLargestExponent - kLift) / kLog2e;
    if (any_lane(top[0] - reference_[m][0] > kHeadroom || top[1] - reference_[m][1] > kHeadroom)) {
      float factors[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float previous = reference_[m][half];
        const float largest = quad_max(top[half]);
        if (!Isolated || largest - previous > kHeadroom) reference_[m][half] = largest;
        factors[half] = ptx::exp2((previous - finite_reference(m, half)) * kLog2e);
      }
      sums_[m].scale_rows(factors);
      output.scale_rows(factors);
    }
#pragma unroll
    for (int i = 0; i < Fragment<Columns>::size; ++i) x[i] -= finite_reference(m, half_of(i));
    return {{kLog2e, kLog2e}, {kLift, kLift}};
  }

  template <int Columns>
  DEVICE void to_weights(int m, Fragment<Columns>& x, const Exponents& exponents) {
#pragma unroll
    for (int i = 0; i < Fragment<Columns>::size; ++i) {
      x[i] = ptx::exp2(fmaf(x[i], exponents.factor[half_of(i)], exponents.offset[half_of(i)]));
      if (!kRounded) sums_[m][2 * half_of(i)] += x[i];
    }
  }

  /// Takes the same weights as a LeftOperand.
  DEVICE void add_rounded(const auto& weights) {
    if constexpr (kRounded) weights.add_row_sums(sums_);
  }

  /// For ForwardWork::store.
  struct Finished {
    float reference[2], sum[2];

    DEVICE auto finish(int half) const {
      auto row = Softmax<DType::float16>::finished(reference[half], sum[half] / (1 << kLift));
      row.normaliser /= 1 << kLift;
      return row;
    }
  };

  DEVICE Finished finished(int m) const {
    const auto sum = [&](int half) { return quad_sum(sums_[m][2 * half]); };
    return {{reference_[m][0], reference_[m][1]}, {sum(0), sum(1)}};
  }

 private:
  static_assert(Count <= 2);
  static constexpr bool kRounded = !Narrow;
  /// Weights are 2^kLift at the reference. Narrow ones have 2.6 nats above that, and in FP8 10 below.
  static constexpr int kLift = Narrow ? 5 : 0;
  static constexpr float kLargestExponent = Narrow ? 8.8f : Element == DType::float16 ? 15 : 30;

  DEVICE float finite_reference(int m, int half) const {
    return reference_[m][half] == -infinity() ? 0.f : reference_[m][half];
  }

  float reference_[2][2] = {{-infinity(), -infinity()}, {-infinity(), -infinity()}};
  Fragment<8> sums_[Count] = {};  // this thread's part, in the first and third element
};

}  // namespace anyattn::kernels::mma
