#include "cuda/attention/hopper/backend.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "cuda/attention/backend.hpp"
#include "cuda/attention/split_keys.hpp"

namespace anyattn::hopper {
namespace {

constexpr cuda::KernelFile kForward{"attention/hopper/forward.cuh", "anyattn_hopper_forward"};
constexpr cuda::KernelFile kInt8Forward{"attention/hopper/int8_forward.cuh", "anyattn_hopper_int8_forward"};
constexpr cuda::KernelFile kBackward{"attention/hopper/backward.cuh", "anyattn_hopper_backward"};

ANYATTN_CONFIG(ForwardTuning, ANYATTN_HOPPER_FORWARD_FIELDS);
ANYATTN_CONFIG(BackwardTuning, ANYATTN_HOPPER_BACKWARD_FIELDS);
using cuda::Rule;

// clang-format off
constexpr Rule<ForwardTuning> kForwardRules[] = {
    // width  warpgroups  keys  swizzle  query stages  in registers  ping-pong, overlapped, microseconds
    {48,     {4,          80,   128,     2,            false,        true,  8},      12.5},
    {48,     {2,          128,  128,     2,            true,         true,  4},      8.1},
    {48,     {1,          128,  128,     2,            true,         false, 4},      6.2},
    {64,     {4,          64,   128,     2,            false,        true,  8},      15.2},
    {64,     {3,          128,  128,     2,            false,        true,  4},      10.9},
    {64,     {3,          80,   128,     2,            false,        true,  4},      11.8},
    {64,     {2,          128,  128,     2,            true,         true,  2},      8.6},
    {64,     {1,          128,  128,     2,            true,         false, 4},      6.6},
    {72,     {4,          64,   64,      2,            false,        true,  8},      15.9},
    {72,     {2,          128,  128,     2,            true,         true,  4},      11.0},
    {72,     {1,          128,  128,     2,            true,         false, 4},      8.4},
    {80,     {3,          80,   128,     2,            false,        true,  4},      13.0},
    {80,     {2,          128,  128,     2,            true,         true,  4},      9.7},
    {80,     {1,          128,  128,     2,            true,         false, 4},      7.4},
    {128,    {2,          128,  128,     2,            true,         true,  4},      12.0},
    {128,    {1,          64,   128,     2,            true,         false, 4},      9.5},
    {160,    {2,          96,   64,      2,            false,        true,  8},      16.0},
    {160,    {1,          64,   64,      2,            false,        false, 8},      11.5},
    {192,    {2,          96,   128,     1,            false,        true,  8},      17.0},
    {192,    {1,          96,   128,     1,            false,        false, 8},      13.6},
    {256,    {2,          80,   128,     1,            false,        true,  8},      21.0},
    {256,    {1,          80,   128,     1,            false,        false, 8},      16.8},
};

constexpr Rule<BackwardTuning> kBackwardRules[] = {
    // width  keys  swizzle  work stages  keys, values in registers  one score tile
    {48,     {128,  128,     2,          true,  true,               false}},
    {64,     {128,  128,     2,          true,  false,              false}},
    {80,     {128,  64,      2,          true,  true,               true}},
    {96,     {128,  64,      1,          true,  false,              true}},
    {128,    {128,  128,     1,          false, false,              true}},
    {160,    {64,   64,      1,          true,  false,              true}},
    {256,    {64,   128,     1,          false, false,              true}},
};

// For calls that do much work on each score, and need registers for it.
constexpr Rule<ForwardTuning> kPerScoreForwardRules[] = {
    {128,    {2,          64,   128,     2,            false,        false, 8},      18.0},
    {256,    {2,          48,   128,     1,            false,        false, 8},      30.0},
};

constexpr Rule<BackwardTuning> kPerScoreBackwardRules[] = {
    {128,    {64,   128,     2,          false, false,              true}},
    {256,    {64,   128,     1,          false, false,              true}},
};

// For additive dense masks of 16 bits. The last field is their stages.
constexpr Rule<ForwardTuning> kBiasForwardRules[] = {
    {64,     {2,          128,  128,     2,            true,         true,  4, 3},   10.0},
    {64,     {1,          64,   128,     2,            true,         false, 4, 4},   8.0},
    {128,    {2,          128,  128,     1,            true,         true,  4, 2},   14.0},
    {256,    {2,          64,   128,     1,            false,        true,  8, 2},   25.0},
};

constexpr Rule<BackwardTuning> kBiasBackwardRules[] = {
    {48,     {128,  128,     2,          true,  true,               false, 3}},
    {64,     {128,  128,     2,          true,  false,              false, 3}},
    {96,     {128,  64,      1,          true,  false,              true,  3}},
    {128,    {128,  128,     1,          false, false,              true,  2}},
    {160,    {64,   64,      1,          true,  false,              true,  3}},
    {256,    {64,   128,     1,          false, false,              true,  2}},
};

// Under a block mask. `fit_blocks` halves the forward's tiles for blocks of 64.
constexpr Rule<ForwardTuning> kBlockForwardRules[] = {
    {128,    {2,          128,  128,     2,            true,         true,  4},      12.0},
    {256,    {2,          64,   128,     1,            false,        true,  8},      22.0},
};

// Paired blocks have no room for 8 bits, and no registers for dropout.
constexpr Rule<BackwardTuning> kPairedBackwardRules[] = {
    {48,     {64,   128,     1,          true,  false,              true,  0, true}},
    {64,     {64,   128,     1,          false, false,              true,  0, true}},
};

constexpr Rule<BackwardTuning> kNarrowBlockBackwardRules[] = {
    {64,     {64,   128,     2,          true,  true,               false}},
    {96,     {64,   64,      2,          true,  false,              false}},
    {128,    {64,   128,     2,          true,  false,              false}},
    {160,    {64,   64,      1,          true,  false,              true}},
    {256,    {64,   128,     1,          false, false,              true}},
};

constexpr Rule<ForwardTuning> kInt8ForwardRules[] = {
    {80,     {3,          128,  128,     1,            false,        true,  0},      12.2},
    {128,    {3,          128,  128,     1,            false,        true,  0},      14.5},
    {192,    {2,          128,  128,     1,            false,        true,  8},      13.5},
    {256,    {2,          64,   128,     1,            false,        true,  8},      15.8},
};

constexpr Rule<ForwardTuning> kFloat8ForwardRules[] = {
    {80,     {3,          128,  128,     1,            false,        true,  0},      11.6},
    {128,    {3,          128,  128,     1,            false,        true,  0},      13.2},
    {256,    {2,          64,   128,     1,            false,        true,  8},      14.4},
};

constexpr Rule<BackwardTuning> kInt8BackwardRules[] = {
    {64,     {128,  128,     1,          true,  false,              false}},
    {96,     {128,  64,      1,          true,  false,              true}},
    {128,    {128,  128,     1,          false, false,              true}},
    {256,    {64,   128,     1,          false, false,              true}},
};
// clang-format on

/// A tile of float32 biases fits only beside the small tiles of the rules for work on each score.
bool has_half_biases(const Problem& problem) {
  return cuda::wants_staged_biases(problem) && problem.visibility.mask.dtype != DType::float32;
}

template <class Tuning>
using Rules = std::span<const Rule<Tuning>>;

/// The rules of the narrowest width that holds the problem.
template <class Tuning>
Rules<Tuning> rules_for(Rules<Tuning> rules, const Problem& problem) {
  const auto from_width = [&](int64_t width) {
    return std::find_if(rules.begin(), rules.end(), [&](const auto& rule) { return rule.max_width >= width; });
  };
  const auto first = from_width(cuda::width_of(problem));
  return {first, from_width(first->max_width + 1)};
}

auto wide_enough(const Problem& problem) {
  return [width = cuda::width_of(problem)](const auto& rule) { return rule.max_width >= width; };
}

int64_t forward_work_tiles(const Problem& problem, const ForwardTuning& tuning) {
  return problem.batch * problem.heads * ceil_div(problem.queries, int64_t{64} * tuning.warpgroups);
}

/// Where the last wave would leave most of the card idle, several blocks share out the warpgroups of each of its work
/// tiles.
int last_wave_splits(const Problem& problem, const ForwardTuning& tuning, const cuda::Card& card) {
  const int64_t rest = forward_work_tiles(problem, tuning) % card.multiprocessors;
  if (rest == 0 || problem.visibility.blocks) return 1;
  return int(std::min<int64_t>(card.multiprocessors / rest, tuning.warpgroups));
}

Rules<ForwardTuning> forward_rules(const Problem& problem) {
  const bool slow_mask =
      problem.has_mask(MaskKind::dense) && !cuda::has_bit_tiles(problem) && !has_half_biases(problem);
  if (problem.softcap != 0 || slow_mask) return kPerScoreForwardRules;
  if (has_half_biases(problem)) return kBiasForwardRules;
  if (problem.visibility.blocks) return kBlockForwardRules;
  if (cuda::uses_float8(problem, cuda::Pass::forward)) return kFloat8ForwardRules;
  if (cuda::uses_int8(problem)) return kInt8ForwardRules;
  return kForwardRules;
}

struct Estimate {
  const Rule<ForwardTuning>& rule;
  double microseconds;
};

/// Taller work tiles share each tile of keys among more queries, but leave more of the last wave idle.
Estimate fastest_forward(const Problem& problem, const cuda::Card& card) {
  const auto time = [&](const Rule<ForwardTuning>& rule) {
    const ForwardTuning& tuning = rule.tuning;
    if (cuda::has_long_rows(problem) && tuning.warpgroups > 2)
      return HUGE_VAL;  // they have no registers for a second level
    const int64_t waves = ceil_div(forward_work_tiles(problem, tuning), card.multiprocessors);
    const int64_t last_warpgroups = ceil_div(tuning.warpgroups, last_wave_splits(problem, tuning, card));
    const double last_wave = double(2 + last_warpgroups) / (2 + tuning.warpgroups);
    const auto longest = double(round_up(problem.keys, tuning.keys) + cuda::start_cost(problem));
    // Causal work tiles run longest first, which evens the blocks out.
    if (waves > 1 && tuning.warpgroups > 1 && problem.visibility.band.causal() && problem.queries <= problem.keys) {
      const double mean = longest - double(std::max<int64_t>(problem.queries - int64_t{64} * tuning.warpgroups, 0)) / 2;
      return std::max(longest, mean * double(forward_work_tiles(problem, tuning)) / card.multiprocessors) *
             rule.microseconds;
    }
    return (double(waves - 1) + last_wave) * longest * rule.microseconds;
  };
  const auto rules = rules_for(forward_rules(problem), problem);
  const auto& fastest = *std::ranges::min_element(rules, {}, time);
  return {fastest, time(fastest) / 1024};
}

/// The microseconds of a call's passes, with quantising.
double call_time(Problem problem, Precision precision, const cuda::Card& card) {
  constexpr double kBackwardInForwards = 3.1;  // the same in all precisions
  constexpr double kQuantiseStart = 7, kKeyElementsInMicrosecond = 7e5, kQueryCostInKeys = 150;
  const auto forward_in = [&](Precision wanted) {
    problem.precision = wanted;
    return fastest_forward(problem, card).microseconds;
  };
  const double backward = problem.needs_backward ? kBackwardInForwards * forward_in(Precision::exact) : 0;
  if (precision == Precision::exact) return forward_in(precision) + backward;
  const int64_t channels = problem.head_size + (precision == Precision::int8_fp8 ? problem.value_size : 0);
  const double quantising =
      kQuantiseStart + double(problem.batch * problem.kv_heads * problem.keys * channels) / kKeyElementsInMicrosecond;
  return forward_in(precision) * (1 + kQueryCostInKeys / double(problem.keys)) + backward +
         quantising * (problem.needs_backward ? 2 : 1);
}

/// With many short sequences, or the first steps of decoding, a block's time goes into starting work tiles. So these
/// are small, and loaded far ahead.
void shorten(ForwardTuning& tuning, const Problem& problem) {
  constexpr int64_t kShort = 64, kWidest = 128, kFewestSequences = 512, kDecoding = 8;
  if (std::max(problem.queries, problem.keys) > kShort) return;
  const bool many = problem.batch * problem.heads >= kFewestSequences;
  if (!many && (problem.queries > kDecoding || problem.has_mask(MaskKind::dense) || problem.softcap != 0)) return;
  if (cuda::width_of(problem) > kWidest || cuda::uses_int8(problem)) return;
  const int keys = int(many ? round_up(problem.keys, 32) : kShort);
  tuning = {1, keys, 128, 4, true, false, 4, cuda::width_of(problem) <= 64 ? 4 : 2};
}

/// A lone warpgroup has no partner for ping-pong, so a second block takes that place.
void fit_blocks(ForwardTuning& tuning, const Problem& problem) {
  constexpr int64_t kWidestPaired = 128;
  const auto& blocks = problem.visibility.blocks;
  if (!blocks) return;
  tuning.keys = std::min(tuning.keys, cuda::longest_tile_side(blocks->keys, blocks->columns));
  if (cuda::longest_tile_side(blocks->queries, blocks->rows) == 128) return;
  tuning.warpgroups = 1;
  tuning.ping_pong = false;
  tuning.paired = cuda::width_of(problem) <= kWidestPaired && tuning.keys <= 64;
  if (!tuning.paired) return;
  tuning.query_stages = 1;
  if (cuda::width_of(problem) <= 64) tuning.overlapped_eighths = 8;
}

/// Under a block mask, a work tile of 64 tokens waits for its loads. Wide rows load faster from the start of a sector,
/// which repays a copy if enough work tiles load each.
bool streams_sectors(const Problem& problem, int tile_tokens, int64_t tokens) {
  constexpr int64_t kFewestLoads = 16;
  return problem.visibility.blocks && tile_tokens == 64 && cuda::width_of(problem) > 64 && !cuda::uses_int8(problem) &&
         tokens / tile_tokens / cuda::assumed_sparsity(problem) >= kFewestLoads;
}

class Hopper final : public cuda::CudaBackend {
 public:
  Hopper()
      : CudaBackend({.name = "hopper",
                     .takes_float32 = false,
                     .max_head_size = 256,
                     .first_architecture = 90,
                     .last_architecture = 90,
                     .first_fp8_nvrtc = 1201}) {}

 private:
  std::optional<std::string> usual_drawback(const Problem& problem, int architecture) const override {
    constexpr int64_t kNarrowest = 80, kTrainedHeadSize = 128, kFewestMet = 4096;
    constexpr double kLeastGain = 1.02;
    const Visibility& visibility = problem.visibility;
    if (problem.head_size < kNarrowest)
      return concat("exponentials set the pace at head sizes under ", kNarrowest, ", and 8 bits do not shorten them");
    if (problem.needs_backward && problem.head_size != kTrainedHeadSize)
      return concat("its 8-bit backward pays only at head size ", kTrainedHeadSize);
    if (problem.has_mask(MaskKind::dense) || visibility.blocks)
      return "in 8 bits every tile that a dense or block mask cuts takes a slower step";
    if ((visibility.packing || !visibility.band.open()) && problem.tokens_met() < kFewestMet)
      return concat("here each token meets only ", problem.tokens_met(), " others, which does not repay quantising");
    const cuda::Card card = cuda::find_card(problem.device().index, architecture);
    if (4 * forward_work_tiles(problem, fastest_forward(problem, card).rule.tuning) < 3 * card.multiprocessors)
      return "its queries are too few to fill the card, and only its exact kernels can split the keys";
    const double time = kLeastGain * call_time(problem, problem.precision, card);
    for (int more = 0; more < int(problem.precision); ++more) {
      if (call_time(problem, Precision(more), card) < time)
        return "at these sizes it would be no faster than more bits";
    }
    return std::nullopt;
  }

  cuda::Tiling tile_forward(const Problem& problem, const cuda::Card& card, cuda::Choice& choice) const override {
    const Estimate fastest = fastest_forward(problem, card);
    ForwardTuning tuning = fastest.rule.tuning;
    shorten(tuning, problem);
    tuning = choice.pick(tuning, forward_rules(problem), wide_enough(problem));
    fit_blocks(tuning, problem);
    if (cuda::wants_staged_biases(problem)) tuning.bias_stages = std::max(tuning.bias_stages, 2);
    const bool int8 = cuda::uses_int8(problem);
    if (int8) tuning.keys = int(round_up(tuning.keys, kernels::kRunKeys));
    choice.apply_overrides(tuning);
    if (!cuda::wants_staged_biases(problem)) tuning.bias_stages = 0;
    return {.kernel = cuda::Kernel(int8 ? kInt8Forward : kForward, tuning),
            .tile_queries = 64 * tuning.warpgroups,
            .tile_keys = tuning.keys,
            .threads = 128 * (tuning.warpgroups + 1),
            .shared_bytes = tuning.paired ? kernels::kPairedSharedBytes : kernels::kHopperSharedBytes,
            .blocks_per_multiprocessor = tuning.paired ? 2 : 1,
            .splits = last_wave_splits(problem, tuning, card),
            .persistent = true,
            .tile_microseconds = fastest.rule.microseconds,
            .microseconds = fastest.microseconds,
            .tma_swizzle = tuning.swizzle,
            .streams_sectors = streams_sectors(problem, 64 * tuning.warpgroups, problem.group() * problem.queries),
            .stages_biases = tuning.bias_stages > 0,
            .quantises_queries = int8};
  }

  cuda::Tiling tile_backward(const Problem& problem, const cuda::Card& /*card*/, cuda::Choice& choice) const override {
    constexpr int64_t kWidestWithBiases = 192;  // wider tiles leave them no room
    const bool staged = cuda::wants_staged_biases(problem) && cuda::width_of(problem) <= kWidestWithBiases;
    // With one score tile, widening float16 weights takes the registers that dropout needs.
    const bool tight_dropout =
        problem.dropout != 0 && problem.dtype() == DType::float16 && cuda::width_of(problem) > 64;
    const bool per_score_work =
        problem.softcap != 0 || problem.mask_gradient || tight_dropout || (staged && !has_half_biases(problem));
    const auto& blocks = problem.visibility.blocks;
    const bool narrow_blocks = blocks && cuda::longest_tile_side(blocks->keys, blocks->columns) == 64;
    const bool paired = narrow_blocks && cuda::width_of(problem) <= std::rbegin(kPairedBackwardRules)->max_width &&
                        !cuda::uses_int8(problem) && problem.dropout == 0;
    const auto rules = per_score_work             ? Rules<BackwardTuning>(kPerScoreBackwardRules)
                       : paired                   ? Rules<BackwardTuning>(kPairedBackwardRules)
                       : narrow_blocks            ? Rules<BackwardTuning>(kNarrowBlockBackwardRules)
                       : staged                   ? Rules<BackwardTuning>(kBiasBackwardRules)
                       : cuda::uses_int8(problem) ? Rules<BackwardTuning>(kInt8BackwardRules)
                                                  : Rules<BackwardTuning>(kBackwardRules);
    BackwardTuning tuning = choice.pick(rules_for(rules, problem).front().tuning, rules, wide_enough(problem));
    if (cuda::uses_int8(problem)) tuning.work_stages = 1;  // to make room for the bytes
    if (staged) tuning.bias_stages = std::max(tuning.bias_stages, 2);
    choice.apply_overrides(tuning);
    if (!staged) tuning.bias_stages = 0;
    return {.kernel = cuda::Kernel(kBackward, tuning),
            .tile_queries = kernels::kStatisticsRows,
            .tile_keys = tuning.keys,
            .threads = (tuning.paired ? 3 : 4) * 128,
            .shared_bytes = tuning.paired ? kernels::kPairedSharedBytes : kernels::kHopperSharedBytes,
            .blocks_per_multiprocessor = tuning.paired ? 2 : 1,
            .persistent = true,
            .order_counters = 4,  // each warp adds its own rows
            .can_centre_keys = tuning.keys_in_registers || cuda::uses_int8(problem) ||
                               ((tuning.keys == 128 || tuning.paired) && !staged),  // in place, or into a second tile
            .tma_swizzle = tuning.swizzle,
            .streams_sectors = streams_sectors(problem, tuning.keys, problem.keys),
            .stages_biases = tuning.bias_stages > 0};
  }
};

}  // namespace

const Backend& backend() {
  static const Hopper instance;
  return instance;
}

}  // namespace anyattn::hopper
