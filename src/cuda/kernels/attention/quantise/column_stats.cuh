// One pass over the visible keys and, for FP8, the values. One block for each tensor, Segment and stretch of it; a
// thread keeps to 8 channels.
// A sample would not do: FP8 needs each channel's whole range, and delta is too coarse in 8 bits to bear its error.
#pragma once

#include "attention/quantise/segment.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

constexpr int kStatsThreads = 256;

struct alignas(16) EightElements {
  Bits<Config::element> x[8];
};

/// `table` has 8 entries for each thread. Elements that are not finite stay out of the mean, so that they spoil only
/// the rows that see them.
template <int Width>
DEVICE void gather_stats(const FindCentresParams& params, const View& view, const Segment& segment, int part,
                         ColumnStats* table, ColumnStats* results) {
  constexpr int kVectors = ceil_div(Width, 8);
  constexpr int kRows = kStatsThreads / kVectors;
  constexpr int kUnroll = 128 / sizeof(EightElements);
  const int vector = int(threadIdx.x % kVectors);
  const int row = int(threadIdx.x / kVectors);
  const Span keys = segment.stretch(part, params.parts);
  const float share = 1.f / float(segment.keys.end - segment.keys.first);

  ColumnStats own[8];
#pragma unroll
  for (int c = 0; c < 8; ++c) own[c] = {0, 0, infinity(), -infinity()};
  for (int first = keys.first + row; first < keys.end; first += kUnroll * kRows) {
    EightElements loaded[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int key = min(first + i * kRows, keys.end - 1);
      loaded[i] = reinterpret_cast<const EightElements*>(
          row_of<Bits<Config::element>>(view, segment.batch, segment.key_head, key))[vector];
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int key = first + i * kRows;
      const float bias =
          key < keys.end ? largest_bias(params.scoring, segment.batch, segment.key_head, key) : -infinity();
      if (bias == -infinity()) continue;
      const float weight = bias > kPaddingBias ? share : 0.f;
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const float x = value_of<Config::element>(loaded[i].x[c]);
        own[c] = joined(own[c], {fabsf(x) < infinity() ? x * weight : 0.f, weight, x, x});
      }
    }
  }

#pragma unroll
  for (int c = 0; c < 8; ++c) table[c * kStatsThreads + threadIdx.x] = own[c];
  __syncthreads();
  for (int channel = int(threadIdx.x); channel < 8 * kVectors; channel += kStatsThreads) {
    const ColumnStats* column = table + channel / kVectors * kStatsThreads + channel % kVectors;
    ColumnStats total = column[0];
    for (int other = 1; other < kRows; ++other) total = joined(total, column[other * kVectors]);
    results[part * 8 * kVectors + channel % kVectors * 8 + channel / kVectors] = total;
  }
}

extern "C" __global__ void __launch_bounds__(kStatsThreads)
    anyattn_column_stats(const __grid_constant__ FindCentresParams params) {
  __shared__ ColumnStats table[8 * kStatsThreads];
  ptx::follow_previous_kernel();

  // Neighbouring blocks take neighbouring heads, which most callers keep side by side.
  const int row = int(blockIdx.x % params.rows);
  const int part = int(blockIdx.x / params.rows);
  const Segment segment(params.scoring, row);
  const i64 first = i64(row) * params.parts;
  if (!Config::float8 || part < params.parts) {
    gather_stats<Config::head_size>(params, params.key, segment, part, table,
                                    params.key_stats + first * round_up(Config::head_size, 8));
  } else {
    gather_stats<Config::value_size>(params, params.value, segment, part - params.parts, table,
                                     params.value_stats + first * round_up(Config::value_size, 8));
  }
}

}  // namespace anyattn::kernels
