#include "cuda/attention/decoding.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cuda/attention/split_keys.hpp"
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
  if (rows_of(problem) > 8 && width <= 128) return {.rows = 16, .blocks = 1};
  return {.rows = 8, .blocks = width <= 64 ? 2 : 1};
}

struct Schedule {
  int64_t warps, splits;
};

/// How warps share out a call's steps. The rates are an H100's.
class Scheduler {
 public:
  Scheduler(const Problem& problem, const Card& card, const DecodingConfig& config)
      : multiprocessors_(card.multiprocessors),
        resident_blocks_(config.blocks),
        tiles_(work_tiles(problem, config.rows)),
        steps_(ceil_div(keys_seen(problem), kernels::kDecodingKeys)),
        step_bytes_((problem.head_size + problem.value_size) * 2 * kernels::kDecodingKeys) {}

  /// Splits give every multiprocessor the same number of blocks: one, or more until enough loads are in flight.
  Schedule fastest(int64_t fewest_splits) const {
    constexpr int64_t kFewSplits = 32, kMaxSplits = 128, kFewestSteps = 4, kMostBlocks = 4, kEnoughBytes = 48 << 10;
    const int64_t most = std::min(ceil_div(steps_, kFewestSteps), std::clamp(steps_ / 16, kFewSplits, kMaxSplits));
    Schedule best = with(fewest_splits);
    for (int64_t blocks = 1; blocks <= kMostBlocks; blocks *= 2) {
      const Schedule other = with(std::max(std::min(blocks * multiprocessors_ / tiles_, most), fewest_splits));
      if (microseconds(other) < microseconds(best)) best = other;
      if (tiles_ * best.splits * best.warps * step_bytes_ >= multiprocessors_ * kEnoughBytes) break;
    }
    return best;
  }

 private:
  /// As many warps as the card holds at once, but more loads in flight than keep the memory busy only slow it down.
  /// Where blocks come in waves anyway, several warps keep the last wave short.
  Schedule with(int64_t splits) const {
    constexpr int64_t kLongStep = 10 << 10, kFewWarps = 4;
    const int64_t steps = ceil_div(steps_, splits);
    const int64_t room = multiprocessors_ * resident_blocks_ * kernels::kDecodingWarps / (tiles_ * splits);
    if (room == 0) return {steps >= 32 ? kFewWarps : 1, splits};
    const int64_t useful = steps > 16 && step_bytes_ < kLongStep ? kernels::kDecodingWarps : kFewWarps;
    return {std::min({int64_t(std::bit_floor(uint64_t(room))), steps, useful}), splits};
  }

  /// The longest of a warp's time, a multiprocessor's and the card's, and more where they are alike.
  double microseconds(const Schedule& schedule) const {
    constexpr double kCachedBytes = 32 << 20, kMultiprocessorRate = 65e3, kCombining = 1.1;
    const auto bytes = double(tiles_ * steps_ * step_bytes_);
    const double of_step = bytes <= kCachedBytes ? 0.45 : 0.9, rate = bytes <= kCachedBytes ? 5e6 : 3e6;
    const int64_t steps = ceil_div(steps_, schedule.splits);
    const int64_t blocks = ceil_div(tiles_ * schedule.splits, multiprocessors_);
    const double limits[] = {double(ceil_div(steps, schedule.warps)) * of_step,
                             double(blocks * steps * step_bytes_) / kMultiprocessorRate, bytes / rate};
    double sum = 0;
    for (const double limit : limits) sum += limit * limit * limit * limit;
    return std::sqrt(std::sqrt(sum)) + (schedule.splits > 1 ? kCombining : 0);
  }

  int64_t multiprocessors_, resident_blocks_, tiles_, steps_, step_bytes_;
};

Tuning tuning_for(const Problem& problem, const Card& card) {
  constexpr int64_t kLongestSum = 65536;
  const DecodingConfig config = config_for(problem);
  const Schedule schedule =
      Scheduler(problem, card, config).fastest(has_long_rows(problem) ? ceil_div(problem.keys, kLongestSum) : 1);
  Tuning tuning{config, int(schedule.warps), int(schedule.splits)};
  apply_overrides(kOverrides, tuning);
  tuning.warps = std::clamp(tuning.warps, 1, kernels::kDecodingWarps);
  tuning.splits = std::max(tuning.splits, 1);
  return tuning;
}

}  // namespace

bool suits_decoding(const Problem& problem, const Card& card) {
  const Visibility& visibility = problem.visibility;
  if (problem.dtype() == DType::float32 || uses_int8(problem) || problem.dropout != 0) return false;
  if (visibility.packing || visibility.blocks || width_of(problem) > (card.architecture < 80 ? 128 : 256)) return false;
  if (card.architecture < 80 && problem.dtype() == DType::bfloat16) return false;
  if (rows_of(problem) <= 8 || (problem.queries == 1 && !can_pack_heads(problem))) return true;
  // More rows are done sooner in tiles, unless those would each read a group's keys, or spend their time on starting.
  constexpr int64_t kMostRows = 16, kLongRow = 256, kManySequences = 512;
  const bool shares_keys = problem.group() > 1 && problem.queries > 1 && problem.keys >= kLongRow;
  return rows_of(problem) <= kMostRows && (shares_keys || problem.batch * problem.kv_heads >= kManySequences);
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
                   .most_shared_bytes = std::min(kernels::kDecodingWarps * tuning.rows * row_bytes, card.shared_bytes)},
      .tile_rows = tuning.rows,
      .key_splits = tuning.splits};
}

std::string describe(const Problem& problem, const DecodingPlan& plan) {
  return concat("decoding tiles of ", plan.tile_rows, " queries x ", kernels::kDecodingKeys, " keys on ",
                plan.geometry.blocks, " blocks of ", plan.geometry.threads / 32, " warps with ",
                plan.geometry.shared_bytes, " bytes of shared memory",
                problem.group() > 1 ? "; a group's query heads share their tiles" : "",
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
