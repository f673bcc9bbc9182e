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
              .aligned = has_aligned_rows(tensors.output, 16),
              .output = view_of(tensors.output),
              .lse = tensors.lse,
              .lse_residual = tensors.lse_residual,
              .output_residual = tensors.output_residual} {
  if (splits == 0) return;
  const int64_t count = problem.rows() * splits;
  params_.partials = {kernels::Divisor(splits), workspace.take<kernels::PartialRow>(count),
                      workspace.take<float>(count * round_up(problem.value_size, 8))};
  // Sharing out a run's splits pays only while the card has idle threads.
  constexpr int64_t kIdleThreads = 1 << 15;
  threads_ = problem.rows() * ceil_div(problem.value_size, 8);
  params_.lanes = 1;
  while (params_.lanes < 32 && kernels::kSplitsAtOnce * params_.lanes < splits && threads_ <= kIdleThreads) {
    params_.lanes *= 2;
    threads_ *= 2;
  }
}

Kernel SplitResults::kernel(const Problem& problem, const ResidualConfig& residual) {
  return Kernel(kCombineSplits, head_config(problem), residual);
}

void SplitResults::combine(Launcher& launcher, const Kernel& kernel) const {
  if (threads_ > 0)
    launcher.launch(kernel, {ceil_div(threads_, kernels::kCombineThreads), kernels::kCombineThreads}, params_);
}

}  // namespace anyattn::cuda
