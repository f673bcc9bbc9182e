// The forms into which a mask is brought for the main kernels.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "attention/problem.hpp"

namespace anyattn::cuda {

/// The mask without the batch entries and heads that it is broadcast over.
inline Tensor distinct_part(Tensor mask) {
  for (size_t axis = 0; axis < 2; ++axis) {
    if (mask.strides[axis] == 0) mask.shape[axis] = 1;
  }
  return mask;
}

inline int64_t distinct_elements(const Tensor& mask) {
  const Extents shape = distinct_part(mask).shape;
  return shape[0] * shape[1] * shape[2] * shape[3];
}

/// Whether there is a dense mask that a copy would not outgrow. One that is the same for every key, or whose rows
/// overlap in memory, is only ever read in place.
inline bool has_full_mask(const Problem& problem) {
  if (!problem.has_mask(MaskKind::dense)) return false;
  const Tensor& mask = problem.visibility.mask;
  int64_t extent = 1;
  for (size_t axis = 0; axis < 4; ++axis) extent += (mask.shape[axis] - 1) * std::abs(mask.strides[axis]);
  return mask.strides[3] != 0 && extent >= distinct_elements(mask);
}

inline bool has_bit_tiles(const Problem& problem) {
  return has_full_mask(problem) && problem.visibility.mask.dtype == DType::boolean;
}

/// Whether a main kernel should take the mask through shared memory, if it has the room. In 8 bits it never has.
inline bool wants_staged_biases(const Problem& problem) {
  return has_full_mask(problem) && !has_bit_tiles(problem) && problem.precision == Precision::exact;
}

/// Whether to list the tiles that the mask leaves visible. For a dense mask that takes launches which short rows would
/// not repay. An additive one must also be read once more, so it has to serve several heads.
inline bool has_map(const Problem& problem) {
  if (!problem.has_mask(MaskKind::dense)) return problem.has_mask(MaskKind::key);
  const Tensor& mask = problem.visibility.mask;
  if (mask.strides[3] == 0) return false;
  if (mask.dtype == DType::boolean) return problem.keys > 512;
  const Extents distinct = distinct_part(mask).shape;
  const int64_t readers = problem.batch / distinct[0] * (problem.heads / distinct[1]);
  return std::min(problem.queries, problem.keys) >= 1024 && readers * problem.head_size >= 512;
}

/// The longest side for tiles under blocks with such a side: a longer one would take in many hidden scores.
inline int longest_tile_side(int64_t block, int64_t blocks) {
  return blocks == 1 || block % 128 == 0 || block > 512 ? 128 : 64;
}

/// Whether each tile lies within one block, which is then hidden or full.
inline bool has_whole_blocks(const Problem& problem, int tile_queries, int tile_keys) {
  const auto& blocks = problem.visibility.blocks;
  return blocks && blocks->tile_count == 0 && (blocks->rows == 1 || blocks->queries % tile_queries == 0) &&
         (blocks->columns == 1 || blocks->keys % tile_keys == 0);
}

/// A plan cannot read the lists. Where it counts costs, it takes one block in this many to be listed.
inline int64_t assumed_sparsity(const Problem& problem) { return problem.visibility.blocks ? 8 : 1; }

}  // namespace anyattn::cuda
