#include "cuda/attention/prepared_centres.hpp"

#include <algorithm>

namespace anyattn::cuda {
namespace {

constexpr KernelFile kFindCentres{"attention/quantise/find_centres.cuh", "anyattn_find_centres"};
constexpr KernelFile kSurvey{"attention/quantise/survey.cuh", "anyattn_survey"};

bool needed(const Problem& problem, Pass pass) {
  return uses_int8(problem) || (problem.centre_keys && pass == Pass::backward);
}

Kernel kernel(const KernelFile& file, const Problem& problem, Pass pass) {
  Kernel result(file);
  define_heads(result, problem).define("float8", uses_float8(problem, pass));
  return define_raw_mask(result, problem);
}

}  // namespace

PreparedCentres::PreparedCentres(const Problem& problem, Pass pass, Workspace& workspace)
    : problem_(problem), pass_(pass) {
  if (!needed(problem, pass)) return;
  constexpr int64_t kSurveyBlocks = 256, kMaxParts = 64;
  const Packing packing = problem.visibility.packing.value_or(Packing{});
  const int64_t rows = std::max(packing.count, problem.batch) * problem.kv_heads;
  const int64_t parts = std::clamp<int64_t>(kSurveyBlocks / std::max<int64_t>(rows, 1), 1, kMaxParts);
  const int64_t key_channels = rows * round_up(problem.head_size, 8);
  const int64_t value_channels = uses_float8(problem, pass) ? rows * round_up(problem.value_size, 8) : 0;
  params_ = {.key_starts = packing.key_starts,
             .sequences = int(packing.count),
             .centres = {workspace.take<float>(key_channels), workspace.take<float>(value_channels),
                         workspace.take<float>(value_channels)},
             .key_surveys = workspace.take<kernels::Survey>(parts * key_channels),
             .value_surveys = workspace.take<kernels::Survey>(parts * value_channels),
             .rows = int(rows),
             .parts = int(parts)};
}

std::vector<Kernel> PreparedCentres::kernels_for(const Problem& problem, Pass pass) {
  if (!needed(problem, pass)) return {};
  return {kernel(kSurvey, problem, pass), kernel(kFindCentres, problem, pass)};
}

void PreparedCentres::fill(Launcher& launcher, const AlignedInput& key, const AlignedInput& value,
                           const PreparedMask& mask) const {
  if (!needed(problem_, pass_)) return;
  kernels::FindCentresParams params = params_;
  params.key = key.view();
  params.value = value.view();
  params.scoring = mask.scoring();
  const int64_t tensors = uses_float8(problem_, pass_) ? 2 : 1;
  launcher.launch(kernel(kSurvey, problem_, pass_), {tensors * params.rows * params.parts, 256}, params);
  launcher.launch(kernel(kFindCentres, problem_, pass_), {params.rows, 512}, params);
}

}  // namespace anyattn::cuda
