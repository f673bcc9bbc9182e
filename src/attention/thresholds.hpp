// How every fused back end reads an additive mask. NVRTC reads this too, so it includes nothing.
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

}  // namespace anyattn
