// Packed sequences share tiles, and a weight of 0 times a neighbour's NaN is NaN. So the right sides of P V, P dO and
// dS Q are finite copies. The sequence that held the NaN gets NaN through `bad_values` or through its lse. One thread
// for every 16 bytes.
#pragma once

#include "attention/visibility/params.hpp"
#include "common/view.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

extern "C" __global__ void __launch_bounds__(256) anyattn_copy_finite(const __grid_constant__ CopyFiniteParams params) {
  const Scoring& scoring = params.scoring;
  const i64 index = i64(blockIdx.x) * 256 + threadIdx.x;
  const i64 row = index / params.runs;
  ptx::follow_previous_kernel();
  if (row >= i64(params.tokens) * params.heads) return;

  const int head = int(row % params.heads);
  const int token = int(row / params.heads);
  const auto run = [&](const View& view) -> uint4& {
    return reinterpret_cast<uint4*>(row_of<Bits<Config::element>>(view, 0, head, token))[index - row * params.runs];
  };
  const uint4 x = run(params.source);
  const uint4 y = made_finite<Config::element>(x);
  run(params.destination) = y;
  if (!params.values || (x.x == y.x && x.y == y.y && x.z == y.z && x.w == y.w)) return;
  if (const Span queries = scoring.queries_of_key[token]; queries.first < queries.end)
    scoring.packing.bad_values[i64(scoring.sequence_of[scoring.sizes.queries + token]) * params.heads + head] = 1;
}

}  // namespace anyattn::kernels
