// The thresholds that all fused back ends share. NVRTC reads this too, so it includes nothing.
#pragma once

namespace anyattn {

/// Padding is often hidden with a finite bias such as -10000. A key counts towards a centre only with more than this.
constexpr float kPaddingBias = -1000;

/// Whether a key counts towards a centre is asked of this many rows of a dense mask.
constexpr int kMaskProbes = 3;

/// The probes are spread evenly over the queries from `first` to `last`, which the band lets see the key.
template <class Index>
constexpr Index probed_query(Index first, Index last, int probe) {
  return first + (last - first) * probe / (kMaskProbes - 1);
}

/// A key whose bias lies this far below that of a visible one has a weight of exactly 0, if no score is larger in
/// magnitude than `score_bound`: exp(-128) is 0 in float32. So masks of 0 and -10000 can skip tiles.
constexpr float underflow_gap(float score_bound) { return 2.01F * score_bound + 128.F; }

/// The gap is counted from a row's largest bias less this share of its magnitude, which leaves room for rounding.
constexpr float kBiasRounding = 1e-3F;

/// The search for a row's largest bias ends at one of this or more: a higher one would hardly let more be skipped.
constexpr float kHighEnoughBias = -64;

/// Beside a huge bias float32 loses the scores, so it must lose an 8-bit centre's share of them too, or parts with
/// different centres would merge wrongly. The level is no round number, as a bias right at it could be shifted across.
constexpr bool absorbs_shift(float lse, float shift) {
  return (lse < -0x1.357p28F || lse > 0x1.357p28F) && shift > -4096 && shift < 4096;
}

/// Whether a row's lse, as the caller gave it, also counts other keys than those of the forward that gave `lse`.
constexpr bool is_merged(float given, const float* given_residual, float lse, float lse_residual) {
  const float excess = given - lse + (given_residual != nullptr ? *given_residual - lse_residual : 0.F);
  const float rounding = given_residual != nullptr ? 0.F : (given < 0 ? -given : given) * 0x1p-23F;
  return (excess < 0 ? -excess : excess) > 0x1p-16F + rounding;
}

}  // namespace anyattn
