#include "cuda/prepared_centres.hpp"

#include <algorithm>

namespace anyattn::cuda {
namespace {

constexpr KernelFile kFindCentres{"find_centres.cuh", "anyattn_find_centres"};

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
}

bool PreparedCentres::needed(const Problem& problem, Pass pass) {
  return uses_int8(problem) || (problem.centre_keys && pass == Pass::backward);
}

Kernel PreparedCentres::kernel(const Problem& problem, Pass pass) {
  Kernel result(kFindCentres);
  define_heads(result, problem).define("float8", uses_float8(problem, pass));
  return define_raw_mask(result, problem);
}

void PreparedCentres::fill(Launcher& launcher, const AlignedInput& key, const AlignedInput& value,
                           const PreparedMask& mask) const {
  if (!needed(problem_, pass_)) return;
  const Packing packing = problem_.packing.value_or(Packing{});
  launcher.launch(kernel(problem_, pass_), {rows_ * (uses_float8(problem_, pass_) ? 2 : 1), 1024},
                  kernels::FindCentresParams{key.view(), value.view(), mask.scoring(), packing.key_starts,
                                             int(packing.count), centres_});
}

}  // namespace anyattn::cuda
