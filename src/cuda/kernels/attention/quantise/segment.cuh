// The keys that share one row of the Centres.
#pragma once

#include "attention/quantise/params.hpp"
#include "attention/thresholds.hpp"
#include "attention/visibility/element_mask.cuh"

namespace anyattn::kernels {

/// Whether one of a few queries in the row of its column's witness sees the key.
DEVICE bool is_witnessed(const Scoring& scoring, int batch, int head, int key) {
  const BlockMatrix matrix(scoring, batch, head);
  const int row = matrix.witnesses()[scoring.blocks.keys.quotient(key)];
  if (row < 0) return false;
  const int height = int(scoring.blocks.queries.value);
  const int last = min(height, scoring.sizes.queries - row * height) - 1;
  u32 bits[3];
  matrix.read(bits, {row * height, row * height + last / 2, row * height + last}, key, 1);
  return ((bits[0] | bits[1] | bits[2]) & 1) != 0;
}

/// The largest bias with which a query under this key head sees the key; -inf if none does. Under a dense mask only a
/// few queries are asked.
DEVICE float largest_bias(const Scoring& scoring, int batch, int key_head, int key) {
  const int first_head = key_head * scoring.sizes.gqa_group;
  const Span queries = ElementMask<Config>(scoring, batch, first_head).queries_of(key);
  if (queries.first >= queries.end) return -infinity();
  if constexpr (!Config::key_mask && !Config::dense_mask) return 0;
  if constexpr (Config::block_mask) {
    for (int head = 0; head < (scoring.blocks.head_stride != 0 ? scoring.sizes.gqa_group : 1); ++head) {
      if (is_witnessed(scoring, batch, first_head + head, key)) return 0;
    }
    return -infinity();
  }
  float bias = -infinity();
  for (int head = 0; head < (scoring.mask.head_stride != 0 ? scoring.sizes.gqa_group : 1); ++head) {
    const ElementMask<Config> mask(scoring, batch, first_head + head);
#pragma unroll
    for (int i = 0; i < (Config::dense_mask ? kMaskProbes : 1); ++i)
      bias = fmaxf(bias, mask.bias_at(probed_query(queries.first, queries.end - 1, i), key));
  }
  return bias;
}

/// One key head of a batch entry or of a packed sequence.
struct Segment {
  int batch, key_head;
  Span keys;

  DEVICE Segment(const Scoring& scoring, int row) {
    const Sizes& sizes = scoring.sizes;
    const int index = row / (sizes.heads / sizes.gqa_group);
    batch = Config::packed ? 0 : index;
    key_head = row % (sizes.heads / sizes.gqa_group);
    keys = {0, sizes.keys};
    if constexpr (Config::packed) {
      keys.first = min(max(scoring.packing.key_starts[index], 0), sizes.keys);
      keys.end =
          min(max(scoring.packing.key_starts[min(index + 1, scoring.packing.sequences)], keys.first), sizes.keys);
    }
  }

  /// One of `parts` stretches of the keys.
  DEVICE Span stretch(int part, int parts) const {
    const int length = ceil_div(keys.end - keys.first, parts);
    return {keys.first + part * length, min(keys.first + (part + 1) * length, keys.end)};
  }
};

}  // namespace anyattn::kernels
