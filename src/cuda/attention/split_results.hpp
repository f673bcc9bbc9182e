// The partial sums of a forward whose keys are split, and the kernel that merges them into its results.
#pragma once

#include "core/workspace.hpp"
#include "cuda/attention/configs.hpp"
#include "cuda/runtime/kernel.hpp"

namespace anyattn::cuda {

class SplitResults {
 public:
  /// With 0 `splits` it holds no sums.
  SplitResults(const Problem& problem, const ForwardTensors& tensors, int splits, Workspace& workspace);

  static Kernel kernel(const Problem& problem, const ResidualConfig& residual);
  /// Enqueues that kernel, if there are sums.
  void combine(Launcher& launcher, const Kernel& kernel) const;

  const kernels::CombineParams& params() const { return params_; }

 private:
  kernels::CombineParams params_;
  int64_t threads_ = 0;
};

}  // namespace anyattn::cuda
