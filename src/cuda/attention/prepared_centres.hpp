// The centres of the keys and values, for the calls that subtract them.
#pragma once

#include "cuda/attention/prepared_mask.hpp"

namespace anyattn::cuda {

class PreparedCentres {
 public:
  PreparedCentres(const Problem& problem, Pass pass, Workspace& workspace);

  /// The kernels that `fill` launches.
  static std::vector<Kernel> kernels_for(const Problem& problem, Pass pass);
  void fill(Launcher& launcher, const AlignedInput& key, const Tensor& value, const PreparedMask& mask) const;

  const kernels::Centres& centres() const { return params_.centres; }
  /// In exact mode `fill` does nothing, and this many blocks of prepare_backward.cuh find the centres.
  int64_t sampling_blocks() const { return sampling_blocks_; }

 private:
  const Problem& problem_;
  Pass pass_;
  kernels::FindCentresParams params_{};
  int64_t sampling_blocks_ = 0;
};

}  // namespace anyattn::cuda
