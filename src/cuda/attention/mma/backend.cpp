#include "cuda/attention/mma/backend.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <span>
#include <vector>

#include "core/error.hpp"
#include "cuda/attention/backend.hpp"
#include "cuda/kernels/attention/mma/params.hpp"

namespace anyattn::mma {
namespace {

using kernels::mma::operand_row_bytes;

constexpr cuda::KernelFile kForward{"attention/mma/forward.cuh", "anyattn_mma_forward"};
constexpr cuda::KernelFile kInt8Forward{"attention/mma/int8_forward.cuh", "anyattn_mma_int8_forward"};
constexpr cuda::KernelFile kWideForward{"attention/mma/wide_forward.cuh", "anyattn_mma_wide_forward"};
constexpr cuda::KernelFile kBackward{"attention/mma/backward.cuh", "anyattn_mma_backward"};

ANYATTN_CONFIG(Tuning, ANYATTN_MMA_TUNING_FIELDS);
ANYATTN_CONFIG(LayoutConfig, ANYATTN_MMA_LAYOUT_FIELDS);

/// A problem takes the first rule that is wide enough and whose shared memory leaves a multiprocessor two warps for
/// each of its schedulers; failing that, the first that fits at all. One fits every card.
using Rule = cuda::Rule<Tuning>;

// clang-format off
constexpr Rule kHalfForward[] = {
    // width  warps  queries  keys  split  stages  blocks   whole queries
    {48,     {4,     128,     64,   128,   2,      3}},
    {72,     {4,     128,     48,   128,   2,      3}},
    {128,    {4,     128,     64,   128,   2,      2}},
    {80,     {4,     128,     48,   128,   1,      2}},
    {80,     {8,     256,     48,   128,   1,      1}},
    {128,    {8,     128,     48,   128,   2,      1}},
    {128,    {4,     64,      64,   128,   2,      3}},
    {160,    {4,     64,      64,   256,   2,      2}},
    {256,    {4,     64,      64,   256,   1,      2}},
    {256,    {8,     128,     64,   256,   2,      1}},
    {512,    {8,     128,     48,   256,   2,      1,       true}},
    {512,    {8,     128,     32,   256,   2,      1}},
    {512,    {8,     128,     32,   256,   1,      1}},
    {512,    {8,     128,     48,   128,   1,      1}},
    // Others for `anyattn tune` to try.
    {128,    {4,     128,     64,   128,   1,      2}},
    {128,    {4,     128,     32,   128,   2,      2}},
    {256,    {4,     64,      32,   256,   2,      2}},
};
constexpr Rule kHalfBackward[] = {
    {80,     {4,     32,      128,  128,   2,      2}},
    {128,    {8,     64,      128,  128,   2,      1}},
    {128,    {8,     32,      128,  128,   2,      1}},
    {128,    {8,     32,      128,  128,   1,      1}},
    {128,    {8,     16,      128,  128,   1,      1}},
    {160,    {4,     32,      64,   160,   2,      2}},
    {256,    {8,     32,      64,   256,   4,      1}},
    {256,    {8,     32,      64,   256,   2,      1}},
    {512,    {8,     64,      128,  128,   2,      1}},
    {512,    {8,     32,      128,  128,   1,      1}},
    {512,    {4,     32,      64,   128,   1,      2}},
    {512,    {4,     16,      64,   128,   1,      1}},
    {512,    {4,     32,      64,   64,    1,      1}},
};
constexpr Rule kByteForward[] = {
    {128,    {4,     128,     64,   256,   2,      2}},
    {128,    {4,     128,     64,   256,   1,      2}},
    {256,    {8,     128,     64,   256,   2,      1}},
    {256,    {8,     128,     32,   256,   1,      1}},
    {256,    {4,     64,      32,   256,   1,      2}},
};
constexpr Rule kFloatForward[] = {
    {48,     {4,     128,     32,   64,    2,      2}},
    {64,     {4,     64,      64,   64,    2,      2}},
    {512,    {4,     64,      32,   128,   2,      2}},
    {512,    {8,     128,     32,   128,   1,      1}},
    {512,    {8,     128,     32,   64,    1,      1}},
};
constexpr Rule kFloatBackward[] = {
    {512,    {4,     32,      64,   128,   1,      2}},
    {512,    {4,     32,      64,   64,    1,      2}},
    {512,    {4,     32,      64,   32,    1,      2}},
};
// clang-format on

int blocks_that_fit(const Tuning& tuning, int bytes, const cuda::Card& card) {
  constexpr int kReservedBytes = 1024;  // for each block
  return std::min(tuning.blocks, (card.shared_bytes + kReservedBytes) / (bytes + kReservedBytes));
}

/// A tuning applied to a problem. The kernels assert that their shared memory has just the size worked out here.
class Tiles {
 public:
  Tiles(const Tuning& tuning, const Problem& problem, int element_bytes, bool wants_biases)
      : tuning_(tuning),
        problem_(problem),
        element_bytes_(element_bytes),
        head_splits_(int(ceil_div(cuda::width_of(problem), tuning.split))),
        key_row_(operand_row_bytes(kernels::mma::split_width(int(problem.head_size), head_splits_), element_bytes)),
        value_row_(operand_row_bytes(kernels::mma::split_width(int(problem.value_size), head_splits_), element_bytes)),
        bias_stages_(wants_biases && head_splits_ == 1 ? tuning.stages : 0) {}

  int forward_bytes() const {
    if (cuda::uses_int8(problem_)) {
      const int channels = int(round_up(problem_.value_size, 8));
      const int values = problem_.precision == Precision::int8_fp8
                             ? channels * kernels::mma::row_bytes(tuning_.keys, 1)
                             : tuning_.keys * (tuning_.half_sums ? operand_row_bytes(channels, 2) : value_row_);
      const int row = byte_row(problem_.head_size);
      return tuning_.queries * (row + 4 * kScaleBytes) + tuning_.stages * (tuning_.keys * (row + kScaleBytes) + values);
    }
    const int value_stages = head_splits_ > 1 ? 1 : tuning_.stages;
    const int query_tiles = tuning_.whole_queries ? head_splits_ : resident_stages();
    return (query_tiles * tuning_.queries + tuning_.stages * tuning_.keys) * key_row_ +
           value_stages * tuning_.keys * value_row_ + bias_bytes();
  }

  int backward_bytes() const {
    constexpr int kIndexBytes = 16;
    const auto factors = [&](int64_t width) {
      return tuning_.keys * byte_row(width) + kernels::mma::held_key_scales(tuning_.keys) * kScaleBytes +
             tuning_.stages * (tuning_.queries * byte_row(width) + kernels::kStatisticsRows * kScaleBytes);
    };
    const int resident_rows = resident_stages() * tuning_.keys;
    const int values = quantises_grad_weights() ? factors(problem_.value_size) : resident_rows * value_row_;
    const int score_tiles = kernels::mma::pairs_warps(tuning_.warps, tuning_.keys)              ? 4
                            : kernels::mma::makes_grad_query_late(tuning_.stages, head_splits_) ? 2
                                                                                                : 1;
    return (cuda::uses_int8(problem_) ? factors(problem_.head_size) : 0) + resident_rows * key_row_ + values +
           tuning_.stages * tuning_.queries * (key_row_ + value_row_) +
           score_tiles * tuning_.keys * row_bytes(tuning_.queries) +
           tuning_.stages * int(sizeof(kernels::RowStatistics)) + kIndexBytes + bias_bytes();
  }

  cuda::Tiling tiling(const cuda::KernelFile& file, int bytes, const cuda::Card& card) const {
    cuda::Tiling tiling{
        .kernel = cuda::Kernel(file, tuning_),
        .tile_queries = tuning_.queries,
        .tile_keys = tuning_.keys,
        .threads = 32 * tuning_.warps,
        .shared_bytes = bytes,
        .blocks_per_multiprocessor = blocks_that_fit(tuning_, bytes, card),
        .head_splits = head_splits_,
        .order_counters = head_splits_,
        .can_centre_keys = element_bytes_ == 2 && !problem_.visibility.packing && !cuda::uses_int8(problem_),
        .stages_biases = bias_stages_ > 0,
        .quantises_queries = &file == &kInt8Forward,
        .half_sums = tuning_.half_sums,
        .quantises_grad_weights = &file == &kBackward && quantises_grad_weights()};
    if (&file == &kBackward) form_groups(tiling, card);
    tiling.kernel.add(LayoutConfig{bias_stages_, head_splits_, bytes, tiling.group_blocks, tiling.group_bytes});
    return tiling;
  }

 private:
  /// A group's blocks wait for each other, so it must be able to start even beside other streams' groups.
  void form_groups(cuda::Tiling& tiling, const cuda::Card& card) const {
    constexpr int kFewestGroups = 4;
    const int most = tuning_.max_group_blocks > 0 ? tuning_.max_group_blocks : 8;
    tiling.group_blocks = std::clamp(resident_blocks(tiling, card) / kFewestGroups, 1, most);
    while (head_splits_ % tiling.group_blocks != 0) --tiling.group_blocks;
    // Each member's P and dS, for two rounds.
    if (head_splits_ > 1)
      tiling.group_bytes = 2 * tiling.group_blocks * 2 * tuning_.keys * tuning_.queries * element_bytes_;
  }
  static constexpr int kScaleBytes = sizeof(float);

  int bias_bytes() const {
    const int element_bytes = int(size_of(problem_.visibility.mask.dtype));
    return bias_stages_ * tuning_.queries * kernels::mma::row_bytes(tuning_.keys, element_bytes);
  }
  static int byte_row(int64_t width) { return operand_row_bytes(kernels::quantised_pairs(int(width)), 2); }
  bool quantises_grad_weights() const { return cuda::uses_int8(problem_) && head_splits_ == 1; }
  int row_bytes(int columns) const { return kernels::mma::row_bytes(columns, element_bytes_); }
  /// The side that a block owns stays in shared memory, unless the head is split.
  int resident_stages() const { return head_splits_ > 1 ? tuning_.stages : 1; }

  Tuning tuning_;
  const Problem& problem_;
  int element_bytes_, head_splits_, key_row_, value_row_, bias_stages_;
};

/// Shrinks the tiles until they divide a block mask's blocks. A warp keeps at least 16 rows.
Tuning fit_blocks(Tuning tuning, const Problem& problem, bool backward) {
  const auto& blocks = problem.visibility.blocks;
  if (!blocks) return tuning;
  const auto fit = [](int side, int longest) { return std::min(int(std::bit_floor(unsigned(side))), longest); };
  const Tuning before = tuning;
  tuning.queries = fit(tuning.queries, cuda::longest_tile_side(blocks->queries, blocks->rows));
  tuning.keys = fit(tuning.keys, cuda::longest_tile_side(blocks->keys, blocks->columns));
  if (backward && tuning.keys == before.keys) return tuning;
  const int warps = std::min(tuning.warps, (backward ? tuning.keys : tuning.queries) / 16);
  tuning.blocks *= tuning.warps / warps;
  tuning.warps = warps;
  tuning.stages = std::min(tuning.stages, 2);  // more are for paired warps
  return tuning;
}

constexpr int kFewQueries = 64;

/// Whether a forward does better with tiles of kFewQueries. Their warps load twice as much for each product, so they
/// must run all at once: for heads whose pace those loads set, each on a multiprocessor of its own.
bool leaves_card_idle(const Problem& problem, const cuda::Card& card) {
  const int64_t blocks = cuda::width_of(problem) <= 72 ? 3 : 1;
  return problem.batch * problem.heads * ceil_div(problem.queries, kFewQueries) <= blocks * card.multiprocessors;
}

struct Direction {
  const cuda::KernelFile& file;
  std::span<const Rule> half_rules, float_rules;
  int (Tiles::*bytes)() const;
};

cuda::Tiling tile(const Direction& direction, const Problem& problem, const cuda::Card& card, cuda::Choice& choice) {
  // sm_75 has no bfloat16 products, so there it is widened on the way into shared memory.
  const bool floats =
      problem.dtype() == DType::float32 || (problem.dtype() == DType::bfloat16 && card.architecture < 80);
  const auto rules = floats ? direction.float_rules : direction.half_rules;
  bool wants_biases = cuda::wants_staged_biases(problem);
  const auto tiles = [&](const Tuning& tuning) { return Tiles(tuning, problem, floats ? 4 : 2, wants_biases); };
  const auto bytes = [&](const Tuning& tuning) { return (tiles(tuning).*direction.bytes)(); };
  const auto fitted = [&](const Rule& rule) { return fit_blocks(rule.tuning, problem, &direction.file == &kBackward); };
  const auto fits = [&](const Rule& rule, int warps) {
    const Tuning tuning = fitted(rule);
    return rule.max_width >= cuda::width_of(problem) &&
           tuning.warps * blocks_that_fit(tuning, bytes(tuning), card) >= warps;
  };
  const auto first_with = [&](int warps) {
    return std::find_if(rules.begin(), rules.end(), [&](const Rule& rule) { return fits(rule, warps); });
  };
  wants_biases = wants_biases && first_with(1) != rules.end();
  // Steps in floats are so long that reading biases in place costs less than smaller tiles.
  if (wants_biases && floats) {
    const auto staged = first_with(8);
    wants_biases = false;
    wants_biases = first_with(8) == staged;
  }
  const auto busy = first_with(8);
  Tuning tuning = fitted(*(busy != rules.end() ? busy : first_with(1)));
  if (&direction.file == &kForward && !floats && leaves_card_idle(problem, card)) {
    const auto small = std::find_if(rules.begin(), rules.end(), [&](const Rule& rule) {
      return rule.tuning.queries == kFewQueries && fits(rule, 1);
    });
    if (small != rules.end()) tuning = fitted(*small);
  }
  if (&direction.file == &kForward && problem.queries <= 16 * tuning.warps)
    tuning.queries = 16 * tuning.warps;  // a warp's second 16 would all lie past the end
  const int64_t most_splits = ceil_div(cuda::width_of(problem), tuning.split);
  tuning = choice.pick(tuning, rules, [&](const Rule& rule) {
    return fits(rule, 1) && ceil_div(cuda::width_of(problem), rule.tuning.split) <= most_splits;
  });
  tuning.blocks = blocks_that_fit(tuning, bytes(tuning), card);  // fewer blocks get more registers
  choice.apply_overrides(tuning);
  return tiles(tuning).tiling(direction.file, bytes(tuning), card);
}

/// Where float32 would take head splits, and the card has room for the kernel that needs none.
std::optional<cuda::Tiling> wide_tiling(const Problem& problem, const cuda::Card& card) {
  using namespace kernels::mma;
  const int bytes = wide_shared_bytes(int(problem.head_size), int(problem.value_size));
  if (problem.dtype() != DType::float32 || problem.value_size <= kWidestChunk || bytes > card.shared_bytes)
    return std::nullopt;
  return cuda::Tiling{.kernel = cuda::Kernel(kWideForward, LayoutConfig{}),
                      .tile_queries = kWideTile,
                      .tile_keys = kWideTile,
                      .threads = 32 * kWideWarps,
                      .shared_bytes = bytes};
}

/// Each tuning with the kind of sums that suits the card. Where GeForce cards share its architecture, `anyattn tune`
/// may try the other kind too.
std::vector<Rule> int8_forward_rules(const Problem& problem, const cuda::Card& card) {
  std::vector<Rule> rules(std::begin(kByteForward), std::end(kByteForward));
  const bool has_geforce = card.architecture < 90 ? card.architecture != 80 : card.architecture >= 120;
  // The values' scales cannot leave out a key that only some queries see.
  if (!has_geforce || problem.has_mask(MaskKind::dense) || problem.visibility.blocks) return rules;
  const bool lacks_products = problem.dtype() == DType::bfloat16 && card.architecture < 80;
  const size_t first = card.slow_float_sums || lacks_products ? 0 : rules.size();
  rules.insert(rules.end(), std::begin(kByteForward), std::end(kByteForward));
  for (Rule& rule : std::span(rules).subspan(first, std::size(kByteForward))) rule.tuning.half_sums = true;
  return rules;
}

/// Where 8 bits start to pay. That is sooner on cards with slow tensor cores, which spend more of their time in them.
struct BreakEven {
  int64_t head_size, tokens;
};

BreakEven break_even(int architecture) {
  if (architecture == 80) return {64, 2048};
  return architecture >= 90 && architecture < 120 ? BreakEven{96, 2048} : BreakEven{32, 1024};
}

class Mma final : public cuda::CudaBackend {
 public:
  Mma()
      : CudaBackend({.name = "mma",
                     .takes_float32 = true,
                     .max_head_size = 512,
                     .first_architecture = 75,
                     .last_architecture = std::numeric_limits<int>::max(),
                     .first_fp8_nvrtc = 1204}) {}

 private:
  std::optional<std::string> usual_drawback(const Problem& problem, int architecture) const override {
    constexpr int64_t kWidestUnsplit = 128;
    const BreakEven least = break_even(cuda::find_card(problem.device().index, architecture).architecture);
    if (problem.head_size < least.head_size || problem.head_size > kWidestUnsplit) {
      return concat("8-bit products pay only at head sizes from ", least.head_size, " to ", kWidestUnsplit, ", not ",
                    problem.head_size);
    }
    if (const int64_t tokens = problem.tokens_met() / cuda::assumed_sparsity(problem); tokens < least.tokens) {
      return concat("8-bit products pay only if each token meets ", least.tokens, " others, and here it meets ",
                    tokens);
    }
    return std::nullopt;
  }

  cuda::Tiling tile_forward(const Problem& problem, const cuda::Card& card, cuda::Choice& choice) const override {
    if (const auto wide = wide_tiling(problem, card)) return *wide;
    if (cuda::uses_int8(problem)) {
      const std::vector<Rule> rules = int8_forward_rules(problem, card);
      return tile({kInt8Forward, rules, rules, &Tiles::forward_bytes}, problem, card, choice);
    }
    return tile({kForward, kHalfForward, kFloatForward, &Tiles::forward_bytes}, problem, card, choice);
  }
  cuda::Tiling tile_backward(const Problem& problem, const cuda::Card& card, cuda::Choice& choice) const override {
    return tile({kBackward, kHalfBackward, kFloatBackward, &Tiles::backward_bytes}, problem, card, choice);
  }
};

}  // namespace

const Backend& backend() {
  static const Mma instance;
  return instance;
}

}  // namespace anyattn::mma
