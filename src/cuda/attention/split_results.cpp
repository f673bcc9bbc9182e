#include "cuda/attention/split_results.hpp"

#include "cuda/attention/aligned_input.hpp"

namespace anyattn::cuda {
namespace {

constexpr KernelFile kCombineSplits{"attention/combine_splits.cuh", "anyattn_combine_splits"};

}  // namespace

SplitResults::SplitResults(const Problem& problem, const ForwardTensors& tensors, int splits, Workspace& workspace)
    : params_{.batch = int(problem.batch),
              .heads = int(problem.heads),
              .queries = int(problem.queries),
              .kept_factor = Dropout::with_probability(problem.dropout).factor,
              .output = view_of(tensors.output),
              .lse = tensors.lse,
              .lse_residual = tensors.lse_residual,
              .output_residual = tensors.output_residual} {
  if (splits == 0) return;
  const int64_t count = problem.rows() * splits;
  params_.partials = {kernels::Divisor(splits), workspace.take<kernels::PartialRow>(count),
                      workspace.take<float>(count * round_up(problem.value_size, 8))};
  threads_ = problem.rows() * round_up(problem.value_size, 32);
}

Kernel SplitResults::kernel(const Problem& problem, const ResidualConfig& residual) {
  return Kernel(kCombineSplits, head_config(problem), residual);
}

void SplitResults::combine(Launcher& launcher, const Kernel& kernel) const {
  if (threads_ > 0)
    launcher.launch(kernel, {ceil_div(threads_, kernels::kCombineThreads), kernels::kCombineThreads}, params_);
}

}  // namespace anyattn::cuda
