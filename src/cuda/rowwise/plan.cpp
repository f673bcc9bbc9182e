#include "cuda/rowwise/plan.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "cuda/rowwise/operands.hpp"
#include "cuda/runtime/tuning.hpp"

namespace anyattn::cuda {
namespace {

using namespace rowwise;

// Each block takes `steps` steps, or with 0 an equal share of all tokens. `occupancy` counts an SM's threads.
#define ANYATTN_ROW_TUNING_FIELDS(X) \
  X(int, chunks, 0) X(int, rows, 0) X(int, steps, 0) X(int, occupancy, 0) X(bool, prefetch, 0)

ANYATTN_CONFIG(Tuning, ANYATTN_ROW_TUNING_FIELDS);
ANYATTN_CONFIG(Layout, ANYATTN_ROW_LAYOUT_FIELDS);
ANYATTN_CONFIG(ModulationConfig, ANYATTN_MODULATION_FIELDS);
ANYATTN_CONFIG(RopeConfig, ANYATTN_ROPE_FIELDS);

constexpr KernelFile kNormRope{"rowwise/norm_rope.cuh", "anyattn_norm_rope"};
constexpr KernelFile kModulateForward{"rowwise/modulate_forward.cuh", "anyattn_modulate_forward"};
constexpr KernelFile kModulateBackward{"rowwise/modulate_backward.cuh", "anyattn_modulate_backward"};
constexpr KernelFile kActivate{"rowwise/activate.cuh", "anyattn_activate"};

constexpr int64_t kWarp = 32, kMostThreads = 1024, kMostChannels = 16384;

int64_t turning_pairs(const Problem& problem) { return std::min(problem[kCos].value.shape[3], problem.channels / 2); }

bool is_aligned(const Problem& problem) {
  for (size_t role = 0; role < kRoles; ++role) {
    if (role == kCos || role == kSin) continue;
    if (!has_whole_chunks(problem[role].value) ||
        !(is_summed(problem, role) || has_whole_chunks(problem[role].gradient)))
      return false;
  }
  return !problem.halves || turning_pairs(problem) % 4 == 0;
}

/// A norm's barriers stop all the warps of a row. With more chunks for each thread they are fewer, and more blocks of
/// an SM load meanwhile.
void narrow_blocks(int64_t chunks, Tuning& tuning) {
  const bool halves_evenly = chunks % (2 * kWarp) == 0 && chunks <= 384;
  if (tuning.rows == 4 && tuning.steps == 1) {
    tuning.chunks = int(ceil_div(chunks, round_up(ceil_div(chunks, 4), kWarp)));
    tuning.rows = 4 / tuning.chunks;
    tuning.occupancy = tuning.chunks == 3 ? 1024 : 800;
  } else if (halves_evenly && tuning.steps == 0) {
    tuning.chunks = 2;
    tuning.occupancy = 384;
  } else if (halves_evenly && tuning.rows == 2) {
    std::swap(tuning.chunks, tuning.rows);
  }
}

Tuning tuning_for(const Problem& problem) {
  int sums = 0, streams = 0;  // of 16-bit chunks that a thread holds for each one of a token
  for (size_t role = 0; role < kRoles; ++role) {
    sums += is_summed(problem, role) ? 1 : 0;
    const Tensor& read = role >= kSum ? problem[role].gradient : problem[role].value;
    if (role != kCos && role != kSin && !is_shared(problem, role)) streams += int(size_of(read.dtype) / 2);
  }
  const bool is_rope = problem.operation == ANYATTN_NORM_ROPE;
  Tuning tuning{.chunks = 1, .rows = streams > 2 ? 1 : streams > 1 ? 2 : 4, .steps = 1, .occupancy = 1024};
  if (streams == 1 && problem.norm != ANYATTN_NO_NORM) tuning.occupancy = 768;
  if (sums > 0) {
    tuning.steps = 0;
    tuning.occupancy = is_rope ? 512 : sums > 2 && problem[kScale].value.dtype == DType::float32 ? 576 : 768;
    tuning.prefetch = true;
  }
  if (is_rope) {
    tuning.chunks = std::exchange(tuning.rows, 1);
    if (sums > 0 && tuning.chunks == 2) tuning.chunks = 3;
  } else if (problem.norm != ANYATTN_NO_NORM) {
    narrow_blocks(ceil_div(problem.channels, kernels::kChunk), tuning);
  }
  apply_overrides("ANYATTN_TUNE_ROWWISE", tuning);
  if (tuning.chunks == 0 || tuning.rows == 0) fail("ANYATTN_TUNE_ROWWISE needs at least one chunk and one row");
  return tuning;
}

/// Gives the threads that share a head.
int64_t lay_out_heads(const Problem& problem, Layout& layout) {
  const int64_t chunks = ceil_div(problem.channels, kernels::kChunk);
  const int64_t lanes = chunks > kWarp ? round_up(chunks, kWarp) : int64_t(std::bit_ceil(uint64_t(chunks)));
  if (lanes > kMostThreads || lanes * problem.heads * kernels::kChunk > 2 * kMostChannels) {
    fail<Unsupported>("a token of ", problem.heads, " heads with ", problem.channels,
                      " channels is too wide for a block");
  }
  const int64_t groups =
      std::min(round_up(ceil_div(problem.heads, layout.chunks), ceil_div(kWarp, lanes)), kMostThreads / lanes);
  layout.threads = int(groups * lanes);
  layout.chunks = int(ceil_div(problem.heads, groups));
  layout.rows = 1;
  return lanes;
}

/// A norm needs its whole row in one block. Other rows are cut into tiles.
void lay_out_channels(const Problem& problem, Layout& layout) {
  const int64_t chunks = ceil_div(problem.channels, kernels::kChunk);
  if (problem.norm == ANYATTN_NO_NORM) {
    layout.tiles = int(ceil_div(chunks, int64_t{256} * layout.chunks));
  } else if (problem.channels > kMostChannels) {
    fail<Unsupported>("a norm takes up to ", kMostChannels, " channels, not ", problem.channels);
  } else if (chunks > kMostThreads / 2 * layout.chunks) {
    layout.chunks *= 2;
    layout.rows = int(ceil_div(layout.rows, 2));
  }
  layout.threads = int(round_up(ceil_div(chunks, int64_t{layout.tiles} * layout.chunks), kWarp));
}

Kernel kernel_for(const Problem& problem, const Layout& layout, int64_t lanes) {
  const RowConfig row{ANYATTN_OPERAND(kX), ANYATTN_OPERAND(kOutput), problem.norm};
  const YConfig y{ANYATTN_OPERAND(kY)};
  const WeightConfig weight{ANYATTN_OPERAND(kWeight)};
  if (problem.operation == ANYATTN_ACTIVATE)
    return Kernel(kActivate, layout, row, y, ActivationConfig{problem.activation});
  if (problem.operation == ANYATTN_NORM_ROPE) {
    return Kernel(
        kNormRope, layout, row, weight,
        RopeConfig{ANYATTN_OPERAND(kCos), ANYATTN_OPERAND(kSin), int(lanes), int(turning_pairs(problem)),
                   problem.halves && turning_pairs(problem) > 0, problem[kCos].value.shape[3] == problem.channels});
  }
  return Kernel(problem.backward ? kModulateBackward : kModulateForward, layout, row, y, weight,
                BiasConfig{ANYATTN_OPERAND(kBias)},
                ModulationConfig{ANYATTN_OPERAND(kGate), ANYATTN_OPERAND(kScale), ANYATTN_OPERAND(kShift),
                                 ANYATTN_OPERAND(kSum)});
}

}  // namespace

RowPlan plan_rows(const Problem& problem, const Card& card) {
  const Tuning tuning = tuning_for(problem);
  Layout layout{.channels = int(problem.channels),
                .heads = int(problem.heads),
                .chunks = tuning.chunks,
                .rows = tuning.rows,
                .tiles = 1,
                .prefetch = tuning.prefetch,
                .aligned = is_aligned(problem),
                .loops = tuning.steps != 1};
  int64_t lanes = 0;
  if (problem.operation == ANYATTN_NORM_ROPE) {
    lanes = lay_out_heads(problem, layout);
  } else {
    lay_out_channels(problem, layout);
  }
  layout.resident = std::clamp(tuning.occupancy / layout.threads, 1, 16);

  int64_t steps = tuning.steps;
  if (steps == 0) {
    const int64_t blocks =
        int64_t{card.multiprocessors} * layout.resident / layout.tiles / std::max<int64_t>(problem.batch, 1);
    steps = std::max<int64_t>(ceil_div(ceil_div(problem.tokens, layout.rows), std::max<int64_t>(blocks, 1)), 1);
  }
  const int64_t blocks_per_sample = ceil_div(problem.tokens, steps * layout.rows);
  if (std::max(problem.tokens, problem.channels) > kMostCount ||
      problem.batch * blocks_per_sample > kMostCount / layout.tiles) {
    fail<Unsupported>("the call has too many tokens or channels to count in 32 bits");
  }
  return {kernel_for(problem, layout, lanes),
          {problem.batch * blocks_per_sample * layout.tiles, layout.threads},
          steps * layout.rows,
          blocks_per_sample};
}

}  // namespace anyattn::cuda
