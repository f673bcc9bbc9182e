#include "cuda/attention/prepared_centres.hpp"

#include <algorithm>

namespace anyattn::cuda {
namespace {

constexpr KernelFile kFindCentres{"attention/quantise/find_centres.cuh", "anyattn_find_centres"};

Kernel kernel(const Problem& problem, const Tiling& tiling, Pass pass) {
  return Kernel(kFindCentres, head_config(problem), precision_config(problem, pass), raw_mask_config(problem),
                ValueRangeConfig{tiling.half_sums});
}

}  // namespace

PreparedCentres::PreparedCentres(const Problem& problem, const Tiling& tiling, Pass pass, Workspace& workspace)
    : problem_(problem), tiling_(tiling), pass_(pass) {
  const auto& packing = problem.visibility.packing;
  const int64_t rows = std::max(packing ? packing->count : 0, problem.batch) * problem.kv_heads;
  const bool sampled = samples_centres(problem) && pass == Pass::backward;
  if (sampled || uses_int8(problem)) centres_.key = workspace.take<float>(rows * round_up(problem.head_size, 8));
  if (sampled) sampling_blocks_ = rows * ceil_div(problem.head_size, kernels::kCentreChannels);
  if (!uses_int8(problem)) return;

  centres_.key_shifts = workspace.take<uint16_t>(rows * round_up(problem.head_size, 8));
  blocks_ = rows * ceil_div(problem.head_size, kernels::kFindChannels);
  if (!scales_values(problem, tiling, pass)) return;

  for (float** vectors : {&centres_.value, &centres_.value_reach, &centres_.sampled_reach})
    *vectors = workspace.take<float>(rows * round_up(problem.value_size, 8));
  centres_.out_of_reach = workspace.take<int>(1);
  blocks_ += rows * ceil_div(problem.value_size, kernels::kFindChannels);
}

std::vector<Kernel> PreparedCentres::kernels_for(const Problem& problem, const Tiling& tiling, Pass pass) {
  if (!uses_int8(problem)) return {};
  return {kernel(problem, tiling, pass)};
}

void PreparedCentres::fill(Launcher& launcher, const AlignedInput& key, const Tensor& value,
                           const kernels::Scoring& scoring) const {
  if (!uses_int8(problem_)) return;
  launcher.launch(kernel(problem_, tiling_, pass_), {blocks_, kernels::kFindThreads},
                  kernels::FindCentresParams{key.view(), view_of(value), scoring, centres_});
}

}  // namespace anyattn::cuda
