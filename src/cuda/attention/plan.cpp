#include "cuda/attention/plan.hpp"

#include <algorithm>

#include "cuda/attention/split_results.hpp"

namespace anyattn::cuda {
namespace {

constexpr KernelFile kPrepareBackward{"attention/prepare_backward.cuh", "anyattn_prepare_backward"};
constexpr KernelFile kFinishBackward{"attention/finish_backward.cuh", "anyattn_finish_backward"};

ANYATTN_CONFIG(CentringConfig, ANYATTN_CENTRING_FIELDS);
ANYATTN_CONFIG(BackwardConfig, ANYATTN_BACKWARD_FIELDS);
ANYATTN_CONFIG(ForwardConfig, ANYATTN_FORWARD_FIELDS);
ANYATTN_CONFIG(FinishConfig, ANYATTN_FINISH_FIELDS);

void specialise(Tiling& tiling, const Problem& problem, Pass pass, bool aligned) {
  MaskConfig mask = raw_mask_config(problem);
  if (mask.key_mask) mask.mask_element = DType::boolean;  // a main kernel reads only its biases
  mask.banded = !mask.packed && !problem.visibility.band.open();
  mask.whole_blocks = has_whole_blocks(problem, tiling.tile_queries, tiling.tile_keys);
  tiling.kernel.add(head_config(problem), mask, precision_config(problem, pass),
                    ScoreConfig{.softcap = problem.softcap != 0, .dropout = problem.dropout != 0},
                    TileConfig{tiling.tile_queries, tiling.tile_keys, pass == Pass::backward, aligned});
}

Geometry geometry(int64_t work_tiles, const Tiling& tiling, const Card& card) {
  const int64_t blocks = tiling.persistent ? std::min<int64_t>(work_tiles, resident_blocks(tiling, card))
                                           : work_tiles * tiling.head_splits;
  return {blocks, tiling.threads, tiling.shared_bytes};
}

/// The heads that take turns, so that causal work tiles start longest first. Two waves of them even out the lengths,
/// and still fit in L2. The last group decides when the kernel ends, so it is no smaller.
int64_t causal_group(const Problem& problem, int64_t tiles_of_head, int64_t wave) {
  if (!problem.visibility.band.causal() || problem.visibility.packing || tiles_of_head == 1) return 1;
  const int64_t heads = problem.batch * problem.heads, fewest = ceil_div(2 * wave, tiles_of_head);
  int64_t group = std::min(fewest, heads);
  while (heads % group != 0 && heads % group < fewest) ++group;
  return group;
}

kernels::CausalOrder causal_order(const Problem& problem, const Card& card, const Tiling& tiling, int64_t query_tiles) {
  using kernels::Divisor;
  const int64_t wave = std::max(resident_blocks(tiling, card) / tiling.head_splits, 1);
  const int64_t heads = problem.batch * problem.heads, group = causal_group(problem, query_tiles, wave);
  const int64_t last_group = (heads - 1) / group;
  return {Divisor(wave),
          Divisor(group * query_tiles),
          Divisor(group),
          Divisor(heads - last_group * group),
          unsigned(tiling.persistent ? heads * query_tiles / wave * wave : 0),
          unsigned(last_group)};
}

/// Splits the work tiles of the last wave along the queries if that fills the card enough to pay for summing their
/// parts. With GQA every work tile adds into sums anyway.
kernels::BackwardSchedule schedule_backward(const Problem& problem, const Card& card, const Tiling& tiling,
                                            bool may_split) {
  // Costs are in the time that a work tile takes for one query in 16 bits.
  constexpr int64_t kStartCost = 96, kSumCost = 160, kConvertCost = 128;
  const int64_t query_cost = problem.dtype() == DType::float32 ? 6 : 1;
  constexpr int64_t kMaxSplits = 64;

  const int64_t wave = std::max(resident_blocks(tiling, card) / tiling.head_splits, 1);
  const int64_t key_tiles = ceil_div(problem.keys, tiling.tile_keys);
  const int64_t query_tiles = ceil_div(problem.queries, tiling.tile_queries * assumed_sparsity(problem));
  const int64_t work_tiles = problem.batch * problem.heads * key_tiles;
  const bool grouped = problem.group() > 1;
  // Taken longest first, causal work tiles end with short ones, which need no splits.
  const int64_t causal_heads = causal_group(problem, key_tiles, wave);
  const int64_t rest = grouped ? work_tiles : causal_heads > 1 && work_tiles >= wave ? 0 : work_tiles % wave;
  const auto cost = [&](int64_t splits) {
    const int64_t work = ceil_div(query_tiles, splits) * tiling.tile_queries * query_cost + kStartCost;
    return splits == 1 && !grouped ? work : ceil_div(rest * splits, wave) * (work + kSumCost) + kConvertCost;
  };
  int64_t best = 1;
  int64_t best_cost = cost(1);
  for (int64_t splits = 2; may_split && rest > 0 && splits <= std::min(query_tiles, kMaxSplits); ++splits) {
    if (const int64_t candidate = cost(splits); candidate < best_cost) {
      best = splits;
      best_cost = candidate;
    }
  }
  // Enough heads are interleaved for a head's work tiles to start this many steps apart, and so not to wait for each
  // other. With more, the queries of wide heads would leave L2 between two work tiles.
  const int64_t steps_apart = problem.head_size <= 64 ? 16 : 5;
  const int64_t heads = problem.batch * problem.heads;
  const int64_t groups = std::clamp<int64_t>(heads * query_tiles / (wave * steps_apart), 1, heads);
  return {.key_tiles = int(key_tiles),
          .work_tiles = int(work_tiles),
          .unsplit = int(best == 1 && !grouped ? work_tiles : work_tiles - rest),
          .splits = int(best),
          .copies = problem.deterministic ? int(problem.group() * best) : 1,
          .interleaved_heads = int(may_split ? causal_heads : ceil_div(heads, groups))};
}

}  // namespace

ForwardPlan plan_forward(const Problem& problem, const Card& card, Tiling tiling, const Given& given, int key_splits) {
  const ResidualConfig residual{given.residual && takes_residual(problem)};
  specialise(tiling, problem, Pass::forward, given.aligned || key_splits > 0);
  tiling.kernel.add(ForwardConfig{has_long_rows(problem), key_splits > 0}, residual);
  const int64_t query_tiles = ceil_div(problem.queries, tiling.tile_queries);
  const int64_t work_tiles = problem.batch * problem.heads * query_tiles * std::max(key_splits, 1);
  const int64_t rest = work_tiles % card.multiprocessors;
  const kernels::TileScheduler scheduler{unsigned(work_tiles + rest * (tiling.splits - 1)), unsigned(work_tiles - rest),
                                         kernels::Divisor(tiling.splits)};
  return {tiling,
          geometry(scheduler.count, tiling, card),
          query_tiles,
          scheduler,
          key_splits,
          SplitResults::kernel(problem, residual),
          causal_order(problem, card, tiling, query_tiles)};
}

BackwardPlan plan_backward(const Problem& problem, const Card& card, Tiling tiling, const Given& given) {
  const bool visits_every_query = problem.visibility.band.open() && !problem.visibility.packing &&
                                  !problem.visibility.blocks &&
                                  !(problem.has_mask(MaskKind::dense) && has_map(problem));
  const CentringConfig centring{.centred_keys = uses_int8(problem) || (problem.centre_keys && tiling.can_centre_keys),
                                .sums_rows = samples_centres(problem) && !tiling.can_centre_keys};
  const bool has_centre_term =
      centring.sums_rows || (centring.centred_keys && given.grad_lse);  // the last kernel adds it
  const bool one_key_tile =
      problem.keys <= tiling.tile_keys && visits_every_query && !has_centre_term && !uses_int8(problem);
  // 0 + a + b has the bits of 0 + b + a, so two key tiles may share a copy of the queries' sums in any order. With more
  // copies, clearing and reading them would take longer than an ordered add.
  constexpr int64_t kMaxQueryCopies = 2;
  const int64_t pairs = ceil_div(problem.keys, int64_t{2} * tiling.tile_keys);
  const bool ordered = problem.deterministic && pairs > kMaxQueryCopies;
  const int query_copies = problem.deterministic && !ordered ? int(pairs) : 1;
  const auto schedule = schedule_backward(problem, card, tiling, !ordered);
  const int64_t work_tiles = schedule.unsplit + int64_t{schedule.work_tiles - schedule.unsplit} * schedule.splits;

  specialise(tiling, problem, Pass::backward, given.aligned);
  tiling.kernel.add(centring, BackwardConfig{.one_key_tile = one_key_tile,
                                             .mask_gradient = problem.mask_gradient,
                                             .deterministic = problem.deterministic,
                                             .query_copies = query_copies,
                                             .ordered = ordered,
                                             .order_counters = tiling.order_counters});
  const FinishConfig finish{tiling.tile_keys, given.aligned, query_copies};
  BackwardPlan plan{.tiling = tiling,
                    .prepare = Kernel(kPrepareBackward, head_config(problem), raw_mask_config(problem),
                                      ResidualConfig{given.residual && takes_residual(problem)}),
                    .finish = Kernel(kFinishBackward, head_config(problem), centring, finish),
                    .geometry = geometry(work_tiles, tiling, card),
                    .schedule = schedule,
                    .sums_rows = centring.sums_rows,
                    .one_key_tile = one_key_tile,
                    .query_copies = query_copies,
                    .ordered = ordered};
  if (tiling.group_bytes > 0) {
    plan.groups = plan.geometry.blocks / tiling.group_blocks;
    plan.group_places = std::min(plan.groups, 2 * ceil_div(resident_blocks(tiling, card), tiling.group_blocks));
  }
  return plan;
}

}  // namespace anyattn::cuda
