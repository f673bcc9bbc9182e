#include "cuda/prepared_centres.hpp"

#include <algorithm>

namespace anyattn::cuda {
namespace {

constexpr KernelFile kFindCentres{"find_centres.cuh", "anyattn_find_centres"};
constexpr KernelFile kSurveyValues{"survey_values.cuh", "anyattn_survey_values"};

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
    : problem_(problem),
      pass_(pass),
      rows_((problem.packing ? std::max<int64_t>(problem.packing->count, 1) : problem.batch) * problem.kv_heads) {
  if (!needed(problem, pass)) return;
  centres_.key = workspace.take<float>(rows_ * round_up(problem.head_size, 8));
  if (!uses_float8(problem, pass)) return;
  centres_.value = workspace.take<float>(rows_ * round_up(problem.value_size, 8));
  centres_.value_reach = workspace.take<float>(rows_ * round_up(problem.value_size, 8));
  constexpr int64_t kSurveyBlocks = 256, kMaxParts = 64;
  parts_ = int(std::clamp<int64_t>(kSurveyBlocks / rows_, 1, kMaxParts));
  surveys_ = workspace.take<kernels::ValueSurvey>(rows_ * parts_ * round_up(problem.value_size, 8));
}

std::vector<Kernel> PreparedCentres::kernels_for(const Problem& problem, Pass pass) {
  std::vector<Kernel> list;
  if (uses_float8(problem, pass)) list.push_back(kernel(kSurveyValues, problem, pass));
  if (needed(problem, pass)) list.push_back(kernel(kFindCentres, problem, pass));
  return list;
}

void PreparedCentres::fill(Launcher& launcher, const AlignedInput& key, const AlignedInput& value,
                           const PreparedMask& mask) const {
  if (!needed(problem_, pass_)) return;
  const Packing packing = problem_.packing.value_or(Packing{});
  const kernels::FindCentresParams params{key.view(),         value.view(), mask.scoring(), packing.key_starts,
                                          int(packing.count), centres_,     surveys_,       parts_};
  const bool values = uses_float8(problem_, pass_);
  if (values) launcher.launch(kernel(kSurveyValues, problem_, pass_), {rows_ * parts_, 256}, params);
  launcher.launch(kernel(kFindCentres, problem_, pass_), {rows_ * (values ? 2 : 1), 1024}, params);
}

}  // namespace anyattn::cuda
