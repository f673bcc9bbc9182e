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

/// Starting a work tile takes as long as this many keys do.
inline int64_t start_cost(const Problem& problem) { return problem.dtype() == DType::float32 ? 40 : 250; }

struct KeySplits {
  int count = 0;    // 0 if the usual forward is faster; with 1, the gain is that of packing the heads
  double keys = 0;  // that the busiest multiprocessor works through, with the cost of starting
};

/// For a tiling of `with_packed_heads(problem)`.
inline KeySplits key_splits(const Problem& problem, const Tiling& tiling, const Card& card) {
  constexpr int64_t kMaxSplits = 128, kMostWaves = 4;
  const int64_t fewest_keys = problem.dtype() == DType::float32 ? 64 : 128;
  const int64_t wave = resident_blocks(tiling, card) / tiling.head_splits;
  const int64_t packed = can_pack_heads(problem) ? problem.group() : 1;
  const int64_t matrices = problem.batch * problem.heads;
  const int64_t work_tiles = matrices / packed * ceil_div(problem.queries * packed, tiling.tile_queries);
  if (!has_rows_to_split(problem) || 2 * work_tiles > wave) return {packed > 1 && matrices > wave ? 1 : 0};

  // More blocks for each multiprocessor even out the load, but have more to combine. Fewer than it can hold leave part
  // of it idle.
  const int64_t key_tiles = ceil_div(problem.keys, tiling.tile_keys);
  KeySplits best;
  for (int64_t blocks = 1; blocks <= kMostWaves * tiling.blocks_per_multiprocessor; ++blocks) {
    const int64_t room = blocks * card.multiprocessors / (work_tiles * tiling.head_splits);
    if (room == 0) continue;
    const int64_t tiles = ceil_div(key_tiles, std::min({room, ceil_div(problem.keys, fewest_keys), kMaxSplits}));
    const double keys = std::max(double(blocks), 0.75 * tiling.blocks_per_multiprocessor) *
                        double(tiles * tiling.tile_keys + start_cost(problem));
    if (best.count == 0 || keys < 0.9 * best.keys) best = {int(ceil_div(key_tiles, tiles)), keys};
  }
  return best;
}

/// Whether the splits repay writing their sums and reading them again, where the back end can tell.
inline bool beats_usual(const Problem& problem, const Tiling& tiling, const KeySplits& splits, const Tiling& usual) {
  constexpr double kCombineMicroseconds = 1.5, kBytesInMicrosecond = 1.5e6;
  if (usual.microseconds == 0) return true;
  const auto bytes = double(problem.rows() * splits.count * problem.value_size) * sizeof(float);
  return splits.keys / 1024 * tiling.tile_microseconds + kCombineMicroseconds + bytes / kBytesInMicrosecond <
         usual.microseconds;
}

}  // namespace anyattn::cuda
