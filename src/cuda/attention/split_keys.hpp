// Split-KV. A forward with too few queries to fill the card gives each stretch of the keys a work tile of its own, and
// combine_splits.cuh merges what they sum. The query heads of a group share those work tiles where they can.
#pragma once

#include <algorithm>

#include "cuda/attention/plan.hpp"

namespace anyattn::cuda {

/// Whether a group's query heads can be taken for the queries of one head, without a copy or a change to any score.
inline bool can_pack_heads(const Problem& problem) {
  constexpr int64_t kFewQueries = 32;
  const Extents& strides = problem.query.strides;
  const Tensor& mask = problem.visibility.mask;
  return problem.group() > 1 && problem.queries <= kFewQueries && problem.dropout == 0 && !problem.visibility.blocks &&
         (problem.queries == 1 || strides[1] == problem.queries * strides[2]) &&
         (!mask.present() || (problem.has_mask(MaskKind::key) && mask.strides[1] == 0));
}

/// The problem that the main kernel is given. Its rows are in the same order.
inline Problem with_packed_heads(Problem problem) {
  if (!can_pack_heads(problem)) return problem;
  Tensor& query = problem.query;
  if (problem.queries == 1) query.strides[2] = query.strides[1];
  query.strides[1] *= problem.group();
  problem.queries *= problem.group();
  problem.heads = problem.kv_heads;
  for (Tensor* tensor : {&query, &problem.visibility.mask}) {
    if (!tensor->present()) continue;
    tensor->shape[1] = problem.heads;
    tensor->shape[2] = problem.queries;
  }
  return problem;
}

/// The output of `with_packed_heads(problem)`, for one query a head.
inline Tensor with_packed_heads(Tensor output, const Problem& packed) {
  output.strides[2] = output.strides[1];
  output.strides[1] *= packed.queries;
  output.shape[1] = packed.heads;
  output.shape[2] = packed.queries;
  return output;
}

/// Shorter rows would not repay a second kernel, nor more queries the memory that their partial sums take. In float32 a
/// tile takes several times as long, and most so at wide heads.
inline bool has_rows_to_split(const Problem& problem) {
  if (problem.dtype() != DType::float32) return problem.keys >= std::max<int64_t>(1024, 4 * problem.queries);
  return problem.keys >= std::max<int64_t>(192, (width_of(problem) > 64 ? 1 : 2) * problem.queries);
}

inline bool may_split_keys(const Problem& problem) {
  return (has_rows_to_split(problem) || can_pack_heads(problem)) && !uses_int8(problem) &&
         problem.visibility.band.open() && !problem.visibility.packing;
}

/// The stretches for a tiling of `with_packed_heads(problem)`, or 0 if the usual forward is faster. With one, the gain
/// is that of packing the heads.
inline int key_splits(const Problem& problem, const Tiling& tiling, const Card& card) {
  constexpr int64_t kMaxSplits = 128, kMostWaves = 4, kStartCostInKeys = 250;
  const int64_t fewest_keys = problem.dtype() == DType::float32 ? 64 : 128;
  const int64_t wave = resident_blocks(tiling, card) / tiling.head_splits;
  const int64_t packed = can_pack_heads(problem) ? problem.group() : 1;
  const int64_t matrices = problem.batch * problem.heads;
  const int64_t work_tiles = matrices / packed * ceil_div(problem.queries * packed, tiling.tile_queries);
  if (!has_rows_to_split(problem) || 2 * work_tiles > wave) return packed > 1 && matrices > wave ? 1 : 0;

  // A few full waves may beat one that leaves much of the card idle, but they have more to combine.
  const int64_t key_tiles = ceil_div(problem.keys, tiling.tile_keys);
  int64_t best = 0, least = 0;
  for (int64_t waves = 1; waves <= kMostWaves; ++waves) {
    const int64_t tiles =
        ceil_div(key_tiles, std::min({waves * wave / work_tiles, problem.keys / fewest_keys, kMaxSplits}));
    const int64_t cost = waves * (tiles * tiling.tile_keys + kStartCostInKeys);
    if (best > 0 && 10 * cost >= 9 * least) continue;
    best = ceil_div(key_tiles, tiles);
    least = cost;
  }
  return int(best);
}

}  // namespace anyattn::cuda
