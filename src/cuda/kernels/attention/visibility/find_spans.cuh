// Turns packed sequences into a mask: for each query the keys that it sees, and for each key the queries that see it.
// One thread for each token. Whatever the caller's offsets hold, every span lies within the tensors.
#pragma once

#include "attention/visibility/params.hpp"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

/// The first sequence that starts after the token.
DEVICE int following_sequence(int token, const int* starts, int sequences) {
  int following = 0;
  for (int high = sequences + 1; following < high;) {
    const int middle = following + (high - following) / 2;
    if (starts[middle] <= token) {
      following = middle + 1;
    } else {
      high = middle;
    }
  }
  return following;
}

/// `before` and `after` are how far the band reaches from the token's position in its sequence.
DEVICE Span span_of(int token, int following, const int* own_starts, const int* other_starts, int sequences, int others,
                    int before, int after) {
  const auto clamp = [](i64 value, int low, int high) { return int(min(max(value, i64{low}), i64{high})); };
  const int first = clamp(other_starts[max(following - 1, 0)], 0, others);
  const int end = clamp(other_starts[min(following, sequences)], first, others);
  const i64 diagonal = i64{first} + token - own_starts[max(following - 1, 0)];
  return {clamp(diagonal - before, first, end), clamp(diagonal + after + 1, first, end)};
}

extern "C" __global__ void anyattn_find_spans(const __grid_constant__ FindSpansParams params) {
  const Scoring& scoring = params.scoring;
  const int index = int(blockIdx.x * blockDim.x + threadIdx.x);
  const int key = index - scoring.sizes.queries;
  ptx::follow_previous_kernel();
  if (key >= scoring.sizes.keys) return;
  const int following = key < 0 ? following_sequence(index, params.query_starts, params.sequences)
                                : following_sequence(key, params.key_starts, params.sequences);
  params.sequence_of[index] = max(min(following, params.sequences) - 1, 0);
  params.spans[index] = key < 0 ? span_of(index, following, params.query_starts, params.key_starts, params.sequences,
                                          scoring.sizes.keys, scoring.left, scoring.right)
                                : span_of(key, following, params.key_starts, params.query_starts, params.sequences,
                                          scoring.sizes.queries, scoring.right, scoring.left);
}

}  // namespace anyattn::kernels
