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

/// For one whole block.
DEVICE void check_offsets(const Scoring& scoring) {
  const Packing& packing = scoring.packing;
  bool bad = false;
  for (i64 i = threadIdx.x; i <= packing.sequences; i += blockDim.x) {
    const auto check = [&](const int* starts, int tokens) {
      bad |= starts[i] < (i > 0 ? starts[i - 1] : 0) || starts[i] > tokens;
    };
    check(packing.query_starts, scoring.sizes.queries);
    check(packing.key_starts, scoring.sizes.keys);
  }
  const int any = __syncthreads_or(int(bad));
  if (threadIdx.x == 0) *packing.bad_offsets = any;
}

extern "C" __global__ void anyattn_find_spans(const __grid_constant__ FindSpansParams params) {
  const Scoring& scoring = params.scoring;
  const Packing& packing = scoring.packing;
  const int index = int(blockIdx.x * blockDim.x + threadIdx.x);
  const int key = index - scoring.sizes.queries;
  ptx::follow_previous_kernel();
  if (blockIdx.x == 0) check_offsets(scoring);
  const i64 segments = i64(max(packing.sequences, 1)) * (scoring.sizes.heads / scoring.sizes.gqa_group);
  for (i64 i = index; i < segments; i += i64(gridDim.x) * blockDim.x) packing.bad_values[i] = 0;
  if (key >= scoring.sizes.keys) return;
  const int following = key < 0 ? following_sequence(index, packing.query_starts, packing.sequences)
                                : following_sequence(key, packing.key_starts, packing.sequences);
  params.sequence_of[index] = max(min(following, packing.sequences) - 1, 0);
  params.spans[index] = key < 0 ? span_of(index, following, packing.query_starts, packing.key_starts, packing.sequences,
                                          scoring.sizes.keys, scoring.left, scoring.right)
                                : span_of(key, following, packing.key_starts, packing.query_starts, packing.sequences,
                                          scoring.sizes.queries, scoring.right, scoring.left);
}

}  // namespace anyattn::kernels
