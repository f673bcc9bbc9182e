#include "cuda/rowwise/group_norm.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "cuda/rowwise/operands.hpp"

namespace anyattn::cuda {
namespace {

using namespace rowwise;
using kernels::GroupParams;

ANYATTN_CONFIG(GroupConfig, ANYATTN_GROUP_FIELDS);
constexpr KernelFile kGroupNorm{"rowwise/group_norm.cuh", "anyattn_group_norm"};

/// Each warp reads the sums of all its group's segments, so there are few, unless it takes more to fill the card.
int64_t segment_length(const Problem& problem, const Card& card) {
  constexpr int64_t kFewSegments = 64, kWarpsPerMultiprocessor = 32;
  const int64_t of_group =
      std::max(kFewSegments, card.multiprocessors * kWarpsPerMultiprocessor / (problem.batch * problem.heads));
  return round_up(ceil_div(problem.channels, ceil_div(of_group, problem.tokens)), GroupParams::kStep);
}

Kernel kernel_for(const Problem& problem, int phase) {
  const bool aligned = has_whole_chunks(problem[kX].value) && has_whole_chunks(problem[kX].gradient) &&
                       has_whole_chunks(problem[kOutput].either());
  return Kernel(kGroupNorm, GroupConfig{phase, aligned}, RowConfig{ANYATTN_OPERAND(kX), ANYATTN_OPERAND(kOutput), 0},
                YConfig{ANYATTN_OPERAND(kY)}, WeightConfig{ANYATTN_OPERAND(kWeight)},
                BiasConfig{ANYATTN_OPERAND(kBias)}, ActivationConfig{problem.activation});
}

}  // namespace

GroupNormCall::GroupNormCall(const Problem& problem, const Card& card, Workspace& workspace)
    : summed_(problem.heads * problem.tokens) {
  if (problem[kX].value.empty()) fail<Unsupported>("x is empty");
  const int64_t planes = problem.heads * problem.tokens, segment = segment_length(problem, card);
  const int64_t segments = ceil_div(problem.channels, segment), stride = round_up(planes, kernels::kChunk);
  if (problem.channels > kMostCount || planes > kMostCount / segments / problem.batch)
    fail<Unsupported>("x is too large to count in 32 bits");
  params_ = {.x = views_of(problem[kX]),
             .y = views_of(problem[kY]),
             .weight = views_of(problem[kWeight]),
             .bias = views_of(problem[kBias]),
             .output = views_of(problem[kOutput]),
             .sums_stride = stride,
             .groups = unsigned(problem.heads),
             .planes = unsigned(problem.tokens),
             .segments = unsigned(segments),
             .warps = unsigned(problem.batch * planes * segments),
             .length = int(problem.channels),
             .segment = int(segment),
             .eps = problem.eps};
  const auto take = [&] { return workspace.take<float>(problem.batch * segments * stride); };
  const auto take_for = [&](Role role) {
    float* sums = take();
    if (const Tensor& gradient = problem[role].gradient; gradient.present()) {
      const int64_t plane_stride = gradient.strides[problem.tokens == 1 ? 1 : 2];
      if (problem.heads > 1 && gradient.strides[1] != problem.tokens * plane_stride)
        fail<Unsupported>("the planes of a gradient must be evenly spaced");
      summed_.add({.partials = sums,
                   .result_stride = segments * stride,
                   .term_stride = stride,
                   .terms = int(role == kY ? segments : problem.batch * segments)},
                  gradient, 0, plane_stride);
    }
    return sums;
  };
  params_.means = take();
  params_.squares = take();
  phases_.push_back(kernel_for(problem, kernels::kMoments));
  if (problem.backward) {
    params_.weighted_sums = take();
    params_.weighted_dots = take();
    params_.grad_y = take_for(kY);
    params_.grad_weight = take_for(kWeight);
    params_.grad_bias = take_for(kBias);
    phases_.push_back(kernel_for(problem, kernels::kGradientSums));
  }
  phases_.push_back(kernel_for(problem, kernels::kResults));
}

void GroupNormCall::enqueue(Launcher& launcher) const {
  const Geometry geometry{ceil_div(params_.warps, GroupParams::kThreads / 32), GroupParams::kThreads};
  for (const Kernel& phase : phases_) launcher.launch(phase, geometry, params_);
  summed_.enqueue(launcher);
}

std::string GroupNormCall::compile(const Target& target) const {
  std::string report;
  for (const Kernel& phase : phases_) report += phase.compile(target);
  return report + summed_.compile(target);
}

}  // namespace anyattn::cuda
