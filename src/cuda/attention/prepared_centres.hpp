// The centres of the keys and values, for the calls that subtract them.
#pragma once

#include "cuda/attention/prepared_mask.hpp"

namespace anyattn::cuda {

ANYATTN_CONFIG(ValueRangeConfig, ANYATTN_VALUE_RANGE_FIELDS);

/// Whether the main kernel reads centred and scaled values in place of the caller's.
inline bool scales_values(const Problem& problem, const Tiling& tiling, Pass pass) {
  return uses_float8(problem, pass) || tiling.half_sums;
}

class PreparedCentres {
 public:
  PreparedCentres(const Problem& problem, const Tiling& tiling, Pass pass, Workspace& workspace);

  /// The kernels that `fill` launches.
  static std::vector<Kernel> kernels_for(const Problem& problem, const Tiling& tiling, Pass pass);
  void fill(Launcher& launcher, const AlignedInput& key, const Tensor& value, const kernels::Scoring& scoring) const;

  const kernels::Centres& centres() const { return centres_; }
  /// In exact mode `fill` does nothing, and this many blocks of prepare_backward.cuh find the centres.
  int64_t sampling_blocks() const { return sampling_blocks_; }

 private:
  const Problem& problem_;
  const Tiling& tiling_;
  Pass pass_;
  kernels::Centres centres_{};
  int64_t blocks_ = 0, sampling_blocks_ = 0;
};

}  // namespace anyattn::cuda
