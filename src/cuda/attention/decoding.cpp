#include "cuda/attention/decoding.hpp"

#include <algorithm>

#include "cuda/kernels/attention/decoding_params.hpp"
#include "cuda/runtime/tuning.hpp"

namespace anyattn::cuda {
namespace {

constexpr KernelFile kDecoding{"attention/decoding.cuh", "anyattn_decoding"};
constexpr const char* kOverrides = "ANYATTN_TUNE_DECODING";

ANYATTN_CONFIG(DecodingConfig, ANYATTN_DECODING_FIELDS);

struct Tuning : DecodingConfig {
  int warps, splits;  // of a block, and the blocks of a work tile

  template <class Visitor>
  void visit(const Visitor& f) {
    DecodingConfig::visit(f);
    f("warps", warps);
    f("splits", splits);
  }
};

int64_t rows_of(const Problem& problem) { return problem.group() * problem.queries; }

int64_t keys_seen(const Problem& problem) {
  return std::min(problem.keys, problem.queries + problem.visibility.band.right);
}

int64_t work_tiles(const Problem& problem, int tile_rows) {
  return problem.batch * problem.kv_heads * ceil_div(rows_of(problem), tile_rows);
}

/// The registers hold a step's keys and values, the queries and the output.
DecodingConfig config_for(const Problem& problem) {
  const int64_t width = width_of(problem);
  if (rows_of(problem) > 8 && width <= 128) return {16, 16, width <= 64 ? 12 : 8};
  return {8, 16, width <= 64 ? 16 : width <= 128 ? 12 : 8};
}

Tuning tuning_for(const Problem& problem, const Card& card) {
  constexpr int64_t kMaxSplits = 128, kLongestSum = 65536;
  Tuning tuning{config_for(problem), 0, 0};
  apply_overrides(kOverrides, tuning);
  const int64_t tiles = work_tiles(problem, tuning.rows), steps = ceil_div(keys_seen(problem), tuning.keys);
  const int64_t resident = int64_t{card.multiprocessors} * tuning.resident_warps;
  if (tuning.warps == 0) {
    const int64_t per_multiprocessor = ceil_div(tiles, card.multiprocessors);
    tuning.warps =
        int(std::min(steps, std::max<int64_t>(tuning.resident_warps / per_multiprocessor, steps > 16 ? 4 : 1)));
  }
  tuning.warps = std::min(tuning.warps, tuning.resident_warps);
  if (tuning.splits == 0) {
    const int64_t splits = std::min({resident / (tiles * tuning.warps), ceil_div(steps, tuning.warps), kMaxSplits});
    const int64_t rounds = ceil_div(steps, tuning.warps);
    tuning.splits = splits > 1 && rounds - ceil_div(rounds, splits) >= 4 ? int(splits) : 1;
  }
  if (has_long_rows(problem)) tuning.splits = std::max(tuning.splits, int(ceil_div(problem.keys, kLongestSum)));
  return tuning;
}

}  // namespace

bool suits_decoding(const Problem& problem, const Card& card) {
  constexpr int64_t kMostRows = 16, kWidest = 256;
  const Visibility& visibility = problem.visibility;
  if (problem.dtype() == DType::float32 || uses_int8(problem) || problem.dropout != 0) return false;
  if (card.architecture < 80 && (problem.dtype() == DType::bfloat16 || width_of(problem) > 128)) return false;
  if (visibility.packing || visibility.blocks || width_of(problem) > kWidest) return false;
  if (!environment(kOverrides).empty()) return true;
  return problem.queries == 1 || (rows_of(problem) <= kMostRows && problem.keys >= 8 * problem.queries);
}

DecodingPlan plan_decoding(const Problem& problem, const Card& card, bool residual) {
  const Tuning tuning = tuning_for(problem, card);
  MaskConfig mask = raw_mask_config(problem);
  mask.dense_mask = problem.visibility.mask.present();
  mask.key_mask = mask.bit_tiles = false;
  mask.banded = !problem.visibility.band.open();
  const ResidualConfig keeps{residual};
  const int row_bytes = kernels::decoding_row_bytes(int(problem.value_size));
  return {
      .kernel = Kernel(kDecoding, DecodingConfig(tuning), head_config(problem), mask,
                       ScoreConfig{.softcap = problem.softcap != 0}, keeps),
      .combine = SplitResults::kernel(problem, keeps),
      .geometry = {.blocks = work_tiles(problem, tuning.rows) * tuning.splits,
                   .threads = 32 * tuning.warps,
                   .shared_bytes = tuning.warps * int(std::min<int64_t>(rows_of(problem), tuning.rows)) * row_bytes,
                   .most_shared_bytes = std::min(tuning.resident_warps * tuning.rows * row_bytes, card.shared_bytes)},
      .tile_rows = tuning.rows,
      .step_keys = tuning.keys,
      .key_splits = tuning.splits};
}

std::string describe(const Problem& problem, const DecodingPlan& plan) {
  return concat("decoding tiles of ", plan.tile_rows, " queries x ", plan.step_keys, " keys on ", plan.geometry.blocks,
                " blocks of ", plan.geometry.threads / 32, " warps with ", plan.geometry.shared_bytes,
                " bytes of shared memory", problem.group() > 1 ? "; a group's query heads share their tiles" : "",
                plan.key_splits > 1 ? concat("; the keys are split into ", plan.key_splits, " parts") : "");
}

DecodingCall::DecodingCall(const Problem& problem, const ForwardTensors& tensors, const DecodingPlan& plan,
                           Workspace& workspace)
    : problem_(problem),
      plan_(plan),
      query_(problem.query, workspace),
      key_(problem.key, workspace),
      value_(problem.value, workspace),
      results_(problem, tensors, plan.key_splits > 1 ? plan.key_splits : 0, workspace) {}

void DecodingCall::enqueue(Launcher& launcher) const {
  using kernels::Divisor;
  for (const AlignedInput* input : {&query_, &key_, &value_}) input->fill(launcher);
  const Band& band = problem_.visibility.band;
  const kernels::DecodingParams params{.row_tiles = Divisor(ceil_div(rows_of(problem_), plan_.tile_rows)),
                                       .key_heads = Divisor(problem_.kv_heads),
                                       .queries = Divisor(problem_.queries),
                                       .group = int(problem_.group()),
                                       .rows = int(rows_of(problem_)),
                                       .keys = int(keys_seen(problem_)),
                                       .left = int(std::min(band.left, problem_.queries)),
                                       .right = int(std::min(band.right, problem_.keys)),
                                       .scale = problem_.scale,
                                       .softcap = problem_.softcap,
                                       .query = query_.view(),
                                       .key = key_.view(),
                                       .value = value_.view(),
                                       .mask = view_of(problem_.visibility.mask),
                                       .results = results_.params()};
  launcher.launch(plan_.kernel, plan_.geometry, params);
  results_.combine(launcher, plan_.combine);
}

}  // namespace anyattn::cuda
