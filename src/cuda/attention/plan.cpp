#include "cuda/attention/plan.hpp"

#include <algorithm>

namespace anyattn::cuda {
namespace {

constexpr KernelFile kPrepareBackward{"attention/prepare_backward.cuh", "anyattn_prepare_backward"};
constexpr KernelFile kFinishBackward{"attention/finish_backward.cuh", "anyattn_finish_backward"};

void specialise(Tiling& tiling, const Problem& problem, Pass pass, bool aligned) {
  const bool dense = problem.has_mask(MaskKind::dense);
  define_heads(tiling.kernel, problem)
      .define("tile_queries", tiling.tile_queries)
      .define("tile_keys", tiling.tile_keys)
      .define("backward", pass == Pass::backward)
      .define("aligned", aligned)
      .define("int8", uses_int8(problem))
      .define("float8", uses_float8(problem, pass))
      .define("key_mask", problem.has_mask(MaskKind::key))
      .define("dense_mask", dense)
      .define("mask_element", dense ? problem.visibility.mask.dtype : DType::boolean)
      .define("packed", problem.visibility.packing.has_value())
      .define("banded", !problem.visibility.packing && !problem.visibility.band.open())
      .define("softcap", problem.softcap != 0)
      .define("dropout", problem.dropout != 0);
}

Geometry geometry(int64_t jobs, const Tiling& tiling, const Card& card) {
  const int64_t blocks = tiling.persistent ? std::min<int64_t>(jobs, card.multiprocessors) : jobs * tiling.slices;
  return {blocks, tiling.threads, tiling.shared_bytes};
}

/// Cuts the units of the last wave along the queries if that fills the card enough to pay for summing their parts.
/// With grouped heads every unit adds into sums anyway.
kernels::BackwardSchedule schedule_backward(const Problem& problem, const Card& card, const Tiling& tiling,
                                            bool may_cut) {
  // Costs are in the time that a job takes for one query.
  constexpr int64_t kStartCost = 96, kSumCost = 160, kConvertCost = 128;
  constexpr int64_t kMaxParts = 64;

  const int64_t wave = std::max(resident_blocks(tiling, card) / tiling.slices, 1);
  const int64_t key_tiles = ceil_div(problem.keys, tiling.tile_keys);
  const int64_t query_tiles = ceil_div(problem.queries, tiling.tile_queries);
  const int64_t units = problem.batch * problem.heads * key_tiles;
  const bool grouped = problem.group() > 1;
  const int64_t rest = grouped ? units : units % wave;
  const auto cost = [&](int64_t parts) {
    const int64_t job = ceil_div(query_tiles, parts) * tiling.tile_queries + kStartCost;
    return parts == 1 && !grouped ? job : ceil_div(rest * parts, wave) * (job + kSumCost) + kConvertCost;
  };
  int64_t best = 1;
  int64_t best_cost = cost(1);
  for (int64_t parts = 2; may_cut && rest > 0 && parts <= std::min(query_tiles, kMaxParts); ++parts) {
    if (const int64_t candidate = cost(parts); candidate < best_cost) {
      best = parts;
      best_cost = candidate;
    }
  }
  // Enough heads take turns for a head's jobs to start this many steps apart, and so not to wait for each other. With
  // more, the queries of wide heads would leave L2 between two jobs.
  const int64_t steps_apart = problem.head_size <= 64 ? 16 : 5;
  const int64_t heads = problem.batch * problem.heads;
  const int64_t groups = std::clamp<int64_t>(heads * query_tiles / (wave * steps_apart), 1, heads);
  return {.key_tiles = int(key_tiles),
          .units = int(units),
          .whole_units = int(best == 1 && !grouped ? units : units - rest),
          .parts = int(best),
          .copies = problem.deterministic ? int(problem.group() * best) : 1,
          .interleaved_heads = int(ceil_div(heads, groups))};
}

}  // namespace

Kernel& define_heads(Kernel& kernel, const Problem& problem) {
  return kernel.define("element", problem.dtype())
      .define("head_size", int(problem.head_size))
      .define("value_size", int(problem.value_size));
}

ForwardPlan plan_forward(const Problem& problem, const Card& card, Tiling tiling, bool aligned) {
  specialise(tiling, problem, Pass::forward, aligned);
  const int64_t query_tiles = ceil_div(problem.queries, tiling.tile_queries);
  const int64_t jobs = problem.batch * problem.heads * query_tiles;
  const int64_t rest = jobs % card.multiprocessors;
  const kernels::Tickets tickets{unsigned(jobs + rest * (tiling.shares - 1)), unsigned(jobs - rest),
                                 kernels::Divisor(tiling.shares)};
  return {tiling, geometry(tickets.count, tiling, card), query_tiles, tickets};
}

BackwardPlan plan_backward(const Problem& problem, const Card& card, Tiling tiling, bool aligned) {
  const bool visits_every_query =
      problem.visibility.band.open() && !problem.visibility.packing && !problem.has_mask(MaskKind::dense);
  const bool centred = problem.centre_keys || uses_int8(problem);  // then the last kernel has more to add
  const bool one_key_tile = problem.keys <= tiling.tile_keys && visits_every_query && !centred;
  // 0 + a + b has the bits of 0 + b + a, so two key tiles may share a copy of the queries' sums in any order. With more
  // copies, clearing and reading them would take longer than waiting for turns.
  constexpr int64_t kMaxQueryCopies = 2;
  const int64_t pairs = ceil_div(problem.keys, int64_t{2} * tiling.tile_keys);
  const bool ordered = problem.deterministic && pairs > kMaxQueryCopies;
  const int query_copies = problem.deterministic && !ordered ? int(pairs) : 1;
  const auto schedule = schedule_backward(problem, card, tiling, !ordered);
  const int64_t jobs = schedule.whole_units + int64_t{schedule.units - schedule.whole_units} * schedule.parts;

  specialise(tiling, problem, Pass::backward, aligned);
  tiling.kernel.define("one_key_tile", one_key_tile)
      .define("mask_gradient", problem.mask_gradient)
      .define("centred", sums_rows(problem))
      .define("deterministic", problem.deterministic)
      .define("query_copies", query_copies)
      .define("ordered", ordered)
      .define("ordered_parts", tiling.ordered_parts);
  BackwardPlan plan{.tiling = tiling,
                    .prepare = Kernel(kPrepareBackward),
                    .finish = Kernel(kFinishBackward),
                    .geometry = geometry(jobs, tiling, card),
                    .schedule = schedule,
                    .one_key_tile = one_key_tile,
                    .query_copies = query_copies,
                    .ordered = ordered};
  if (tiling.team_bytes > 0) {
    plan.teams = plan.geometry.blocks / tiling.team;
    plan.team_places = std::min(plan.teams, 2 * ceil_div(resident_blocks(tiling, card), tiling.team));
  }
  define_heads(plan.prepare, problem).define("query_copies", query_copies);
  define_heads(plan.finish, problem)
      .define("tile_keys", tiling.tile_keys)
      .define("aligned", aligned)
      .define("int8", uses_int8(problem))
      .define("centred", sums_rows(problem))
      .define("query_copies", query_copies);
  return plan;
}

}  // namespace anyattn::cuda
