// How the 8-bit precisions stand for their operands.
//
//   query . (key - centre) = query's scale * key's scale * (query's bytes . key's bytes)
//   value = centre + reach / kLargestFloat8 * (value's FP8 number)
//
// Softmax does not see the keys' centre, so only the log-sum-exp has to be shifted by it.
#pragma once

#include "attention/quantise/params.hpp"
#include "attention/thresholds.hpp"
#include "common/fragment.cuh"

namespace anyattn::kernels {

constexpr float kLargestFloat8 = 448;

/// Takes the place of that where P V is summed in float16, which holds 64 products of the two. In `int8` the values are
/// then scaled too, and are float16.
constexpr float kLargestNarrowValue = 2.25f;

/// What the two products of the forward multiply.
template <class Config>
struct Operands {
  static constexpr DType of_scores = Config::int8 ? DType::int8 : Config::element;
  static constexpr DType of_output = Config::float8 ? DType::float8 : Config::element;
  static constexpr int key_columns = Config::int8 ? quantised_pairs(Config::head_size) : Config::head_size;
};

/// An integer added to this float's bits is also added to its value. Sums that start from it need no conversion, which
/// some cards make as slowly as an exponential. 256 products of bytes stay within its range.
constexpr float kIntegerZero = 12582912.f;

/// Up to this factor of the integers in an exponent, taking kIntegerZero out through its offset costs no more than
/// rounding a weight to bfloat16.
constexpr float kLargestFactor = 0x1p-7f;

/// A scale with few enough digits that its product with kIntegerZero is exact.
DEVICE float shortened(float scale) { return __uint_as_float(__float_as_uint(scale) & ~3U); }

/// Scales a product of bytes, held as an integer's bits. It started from kIntegerZero if `Biased`.
template <bool Biased>
DEVICE float dequantise(float bits, float short_scale) {
  if constexpr (Biased) return __fmaf_rn(bits, short_scale, short_scale * -kIntegerZero);
  return __fmul_rn(float(__float_as_int(bits)), short_scale);
}

/// Where the Centres of a token start. Keys are numbered after the queries.
template <int Width, bool MayBePacked = true>
DEVICE i64 centre_offset(const Scoring& scoring, int batch, int key_head, int token) {
  const int segment = MayBePacked && scoring.sequence_of != nullptr ? scoring.sequence_of[token] : batch;
  return (i64(segment) * (scoring.sizes.heads / scoring.sizes.gqa_group) + key_head) * round_up(Width, 8);
}

/// Takes the centre out of pairs of keys' elements, and multiplies them by kCentredKeyFactor.
template <DType Element>
class PairCentre {
 public:
  PairCentre() = default;
  DEVICE PairCentre(float low, float high)
      : shift_(ptx::pack<Element>(low * -kCentredKeyFactor, high * -kCentredKeyFactor)) {}
  DEVICE explicit PairCentre(u32 shifts) : shift_(shifts) {}
  DEVICE u32 shifts() const { return shift_; }
  DEVICE void subtract_from(u32& pair) const {
    if constexpr (kArchitecture >= 80 || Element == DType::float16) {
      pair = ptx::fma_pairs<Element>(pair, kFactors, shift_);
    } else {
      const auto half = [&](int i) {
        return fmaf(ptx::widen<Element>(pair, i), kCentredKeyFactor, ptx::widen<Element>(shift_, i));
      };
      pair = ptx::pack<Element>(half(0), half(1));
    }
  }

 private:
  static_assert(kCentredKeyFactor == 0.5f);
  static constexpr u32 kFactors = Element == DType::bfloat16 ? 0x3f003f00 : 0x38003800;
  u32 shift_;
};

/// Adds to a number that is held as a float and its residual, without losing either.
DEVICE void shift_exactly(float& value, float& residual, float shift) {
  if (value == -infinity()) return;
  const float sum = __fadd_rn(value, shift);
  const float taken = __fadd_rn(sum, -value);
  residual += __fadd_rn(__fadd_rn(value, __fadd_rn(taken, -sum)), __fadd_rn(shift, -taken));
  value = sum;
}

/// Moves a log-sum-exp between that of the caller's keys and that of the centred ones.
DEVICE void shift_lse(float& lse, float& residual, float shift) {
  if (!absorbs_shift(lse, shift)) shift_exactly(lse, residual, shift);
}

}  // namespace anyattn::kernels
