#include "cuda/attention/prepared_centres.hpp"

#include <algorithm>

namespace anyattn::cuda {
namespace {

constexpr KernelFile kFindCentres{"attention/quantise/find_centres.cuh", "anyattn_find_centres"};
constexpr KernelFile kColumnStats{"attention/quantise/column_stats.cuh", "anyattn_column_stats"};

Kernel kernel(const KernelFile& file, const Problem& problem, Pass pass) {
  return Kernel(file, head_config(problem), precision_config(problem, pass), raw_mask_config(problem));
}

}  // namespace

PreparedCentres::PreparedCentres(const Problem& problem, Pass pass, Workspace& workspace)
    : problem_(problem), pass_(pass) {
  const auto& packing = problem.visibility.packing;
  const int64_t rows = std::max(packing ? packing->count : 0, problem.batch) * problem.kv_heads;
  const int64_t key_channels = rows * round_up(problem.head_size, 8);
  if (samples_centres(problem) && pass == Pass::backward) {
    params_.centres.key = workspace.take<float>(key_channels);
    sampling_blocks_ = rows * ceil_div(problem.head_size, kernels::kCentreChannels);
  }
  if (!uses_int8(problem)) return;

  constexpr int64_t kStatsBlocks = 256, kMaxParts = 64;
  const int64_t parts = std::clamp<int64_t>(kStatsBlocks / std::max<int64_t>(rows, 1), 1, kMaxParts);
  const int64_t value_channels = uses_float8(problem, pass) ? rows * round_up(problem.value_size, 8) : 0;
  params_ = {.centres = {workspace.take<float>(key_channels), workspace.take<float>(value_channels),
                         workspace.take<float>(value_channels)},
             .key_stats = workspace.take<kernels::ColumnStats>(parts * key_channels),
             .value_stats = workspace.take<kernels::ColumnStats>(parts * value_channels),
             .rows = int(rows),
             .parts = int(parts)};
}

std::vector<Kernel> PreparedCentres::kernels_for(const Problem& problem, Pass pass) {
  if (!uses_int8(problem)) return {};
  return {kernel(kColumnStats, problem, pass), kernel(kFindCentres, problem, pass)};
}

void PreparedCentres::fill(Launcher& launcher, const AlignedInput& key, const Tensor& value,
                           const PreparedMask& mask) const {
  if (!uses_int8(problem_)) return;
  kernels::FindCentresParams params = params_;
  params.key = key.view();
  params.value = view_of(value);
  params.scoring = mask.scoring();
  const int64_t tensors = uses_float8(problem_, pass_) ? 2 : 1;
  launcher.launch(kernel(kColumnStats, problem_, pass_), {tensors * params.rows * params.parts, 256}, params);
  launcher.launch(kernel(kFindCentres, problem_, pass_), {params.rows, 512}, params);
}

}  // namespace anyattn::cuda
