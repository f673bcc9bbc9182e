// The kernels of a group norm's pass.
#pragma once

#include <vector>

#include "core/workspace.hpp"
#include "cuda/rowwise/partial_sums.hpp"
#include "rowwise/problem.hpp"

namespace anyattn::cuda {

class GroupNormCall {
 public:
  GroupNormCall(const rowwise::Problem& problem, const Card& card, Workspace& workspace);

  void enqueue(Launcher& launcher) const;
  std::string compile(const Target& target) const;

 private:
  kernels::GroupParams params_{};
  std::vector<Kernel> phases_;
  SummedGradients summed_;
};

}  // namespace anyattn::cuda
