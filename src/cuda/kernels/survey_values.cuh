// The pass over the values that FP8 needs. One block for each of `parts` stretches of each Segment; a thread keeps to
// 8 channels. Config gives `element`, `value_size` and what the mask hook reads.
#pragma once

#include "ptx/sync.cuh"
#include "segment.cuh"

namespace anyattn::kernels {

extern "C" __global__ void __launch_bounds__(256)
    anyattn_survey_values(const __grid_constant__ FindCentresParams params) {
  constexpr int kVectors = ceil_div(Config::value_size, 8);
  constexpr int kRows = 256 / kVectors;
  constexpr int kUnroll = 8;
  __shared__ ValueSurvey by_row[kRows][8][kVectors];
  const int vector = int(threadIdx.x % kVectors);
  const int row = int(threadIdx.x / kVectors);
  ptx::follow_previous_kernel();

  // Neighbouring blocks take neighbouring heads, which most callers keep side by side.
  const int segments = int(gridDim.x / params.parts);
  const int part = int(blockIdx.x / segments);
  const Segment segment(params, int(blockIdx.x % segments));
  const Span keys = segment.stretch(part, params.parts);
  const float share = 1.f / float(segment.keys.end - segment.keys.first);
  ValueSurvey own[8];
#pragma unroll
  for (ValueSurvey& survey : own) survey = {0, 0, infinity(), -infinity()};
  for (int first = keys.first + row; first < keys.end; first += kUnroll * kRows) {
    uint4 loaded[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const u16* values =
          row_of<u16>(params.value, segment.batch, segment.key_head, min(first + i * kRows, keys.end - 1));
      loaded[i] = reinterpret_cast<const uint4*>(values)[vector];
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int key = first + i * kRows;
      const float bias =
          key < keys.end ? largest_bias(params.scoring, segment.batch, segment.key_head, key) : -infinity();
      if (bias == -infinity()) continue;
      const float weight = bias > kHidingBias ? share : 0.f;
      const u32 pairs[4] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const float x = ptx::widen<Config::element>(pairs[c / 2], c % 2);
        own[c] = {fmaf(x, weight, own[c].sum), own[0].weight + (c == 0 ? weight : 0.f), fminf(own[c].low, x),
                  fmaxf(own[c].high, x)};
      }
    }
  }

#pragma unroll
  for (int c = 0; c < 8; ++c) {
    if (row < kRows) by_row[row][c][vector] = own[c];
  }
  __syncthreads();
  if (row >= 8) return;
  ValueSurvey total = by_row[0][row][vector];
  for (int other = 1; other < kRows; ++other) total = joined(total, by_row[other][row][vector]);
  params.surveys[(i64(blockIdx.x % segments) * params.parts + part) * 8 * kVectors + 8 * vector + row] = total;
}

}  // namespace anyattn::kernels
