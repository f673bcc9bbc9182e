// The keys that share one row of the Centres. Config gives what the mask hook reads.
#pragma once

#include "attention/visibility/mask.cuh"

namespace anyattn::kernels {

/// Padding is often hidden with a finite bias such as -10000. A key with less than this counts towards no centre.
constexpr float kHidingBias = -1000;

/// The largest bias with which a query under this key head sees the key; -inf if none does. Under a dense mask only the
/// first, the middle and the last query are asked.
DEVICE float largest_bias(const Scoring& scoring, int batch, int key_head, int key) {
  const int first_head = key_head * scoring.sizes.group;
  const Span queries = Mask<Config>(scoring, batch, first_head).queries_of(key);
  if (queries.first >= queries.end) return -infinity();
  if constexpr (!Config::key_mask && !Config::dense_mask) return 0;
  float bias = -infinity();
  for (int head = 0; head < (scoring.mask.head_stride != 0 ? scoring.sizes.group : 1); ++head) {
    const Mask<Config> mask(scoring, batch, first_head + head);
#pragma unroll
    for (int i = 0; i < (Config::dense_mask ? 3 : 1); ++i)
      bias = fmaxf(bias, mask.bias_at(queries.first + (queries.end - 1 - queries.first) * i / 2, key));
  }
  return bias;
}

DEVICE Survey joined(const Survey& a, const Survey& b) {
  return {a.sum + b.sum, a.weight + b.weight, fminf(a.low, b.low), fmaxf(a.high, b.high)};
}

/// One key head of a batch entry or of a packed sequence.
struct Segment {
  int batch, key_head;
  Span keys;

  DEVICE Segment(const FindCentresParams& params, int row) {
    const Sizes& sizes = params.scoring.sizes;
    const int index = row / (sizes.heads / sizes.group);
    batch = Config::packed ? 0 : index;
    key_head = row % (sizes.heads / sizes.group);
    keys = {0, sizes.keys};
    if constexpr (Config::packed) {
      keys.first = min(max(params.key_starts[index], 0), sizes.keys);
      keys.end = min(max(params.key_starts[min(index + 1, params.sequences)], keys.first), sizes.keys);
    }
  }

  /// One of `parts` stretches of the keys.
  DEVICE Span stretch(int part, int parts) const {
    const int length = ceil_div(keys.end - keys.first, parts);
    return {keys.first + part * length, min(keys.first + (part + 1) * length, keys.end)};
  }
};

}  // namespace anyattn::kernels
