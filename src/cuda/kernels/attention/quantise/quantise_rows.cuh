// Centres the keys, and rotates queries and keys and rounds them to int8 with one scale for each token, in one pass.
// One block for every 64 tokens, with four threads a token.
#pragma once

#include "attention/quantise/quantised.cuh"
#include "attention/quantise/segment.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

/// A thread's share of a row: 8 adjacent channels of every 32.
class QuarterRow {
  static constexpr DType kElement = Config::element;
  static constexpr int kRuns = quantised_pairs(Config::head_size) / 16;
  static constexpr int kPairedRuns = kRuns & -kRuns;  // the largest power of two among its factors

 public:
  /// What `rotate` multiplies every dot product by.
  static constexpr float kGain = 32 * kPairedRuns;

  DEVICE explicit QuarterRow(const u16* row) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const uint4 loaded = inside(run) ? *reinterpret_cast<const uint4*>(row + channel(run)) : uint4{};
      const u32 pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) x_[run][i] = ptx::widen<kElement>(pairs[i / 2], i % 2);
    }
  }

  /// Calls f(element, that channel of the centre) for each element.
  template <class F>
  DEVICE void beside(const float* centre, const F& f) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        const float4 four = inside(run) ? *reinterpret_cast<const float4*>(centre + channel(run) + i) : float4{};
        const float values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) f(x_[run][i + j], values[j]);
      }
    }
  }

  DEVICE void store(u16* row, float factor) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto pair = [&](int i) { return ptx::pack<kElement>(x_[run][i] * factor, x_[run][i + 1] * factor); };
      if (inside(run)) *reinterpret_cast<uint4*>(row + channel(run)) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  /// Spreads each channel over all others, so that no single large one sets the scale: fixed random signs, a Hadamard
  /// transform over the largest power of two that divides the padded width, and a reflection over the odd factor.
  DEVICE void rotate() {
    constexpr u32 kLaneSigns = 0x9e3779b9;
    constexpr u64 kRunSigns = 0xbf58476d1ce4e5b9;
#pragma unroll
    for (int i = 0; i < 8 * kRuns; ++i) {
      const float sign = (kLaneSigns >> lane() % 4 * 8 >> i % 8 & 1) != 0 ? -1.f : 1.f;
      at(i) *= (kRunSigns >> i & 1) != 0 ? -sign : sign;
    }
#pragma unroll
    for (int distance = 1; distance < 8 * kPairedRuns; distance *= 2) {
#pragma unroll
      for (int i = 0; i < 8 * kRuns; ++i) {
        if ((i & distance) != 0) continue;
        const float other = at(i + distance);
        at(i + distance) = at(i) - other;
        at(i) += other;
      }
    }
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      const float sign = (lane() & distance) != 0 ? -1.f : 1.f;
#pragma unroll
      for (int i = 0; i < 8 * kRuns; ++i) at(i) = fmaf(at(i), sign, __shfl_xor_sync(kAllLanes, at(i), distance));
    }
    if constexpr (kPairedRuns < kRuns) reflect();
  }

  /// The smallest scale that fits the row. It is NaN if an element is.
  DEVICE float own_scale() {
    u32 largest = __float_as_uint(1e-30f);
#pragma unroll
    for (int i = 0; i < 8 * kRuns; ++i) largest = max(largest, __float_as_uint(at(i)) & 0x7fffffff);
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2)
      largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    return shortened(__uint_as_float(largest) * (1.f / 127));
  }

  DEVICE void quantise(u16* row, float scale, bool write) const {
    const float inverse = __fdividef(1.f, scale);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto byte = [&](int i) { return __float_as_uint(fmaf(x_[run][i], inverse, kIntegerZero)); };
      const auto word = [&](int i) {
        return __byte_perm(__byte_perm(byte(i), byte(i + 1), 0x40), __byte_perm(byte(i + 2), byte(i + 3), 0x40),
                           0x5410);
      };
      if (write) *reinterpret_cast<uint2*>(row + channel(run) / 2) = {word(0), word(4)};
    }
  }

 private:
  DEVICE static int channel(int run) { return 32 * run + lane() % 4 * 8; }
  DEVICE static bool inside(int run) { return 32 * run + 24 < Config::head_size || channel(run) < Config::head_size; }
  DEVICE float& at(int i) { return x_[i / 8][i % 8]; }

  DEVICE void reflect() {
    constexpr int kStride = 8 * kPairedRuns;
#pragma unroll
    for (int first = 0; first < kStride; ++first) {
      float sum = 0;
#pragma unroll
      for (int i = first; i < 8 * kRuns; i += kStride) sum += at(i);
#pragma unroll
      for (int i = first; i < 8 * kRuns; i += kStride) at(i) = fmaf(sum, -2.f * kPairedRuns / kRuns, at(i));
    }
  }

  float x_[kRuns][8];
};

/// The scale that the block's keys share, or 0. Keys that are not `seen` have no say.
DEVICE float shared_scale(float own, bool seen) {
  __shared__ float4 of_warps[8];
  const auto join = [](const float4& a, const float4& b) {
    return float4{fmaxf(a.x, b.x), fminf(a.y, b.y), a.z + b.z, a.w + b.w};
  };
  float4 all = seen ? float4{own, own, own * own, 1} : float4{1e-32f, infinity(), 0, 0};
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2) {
    const auto other = [&](float x) { return __shfl_xor_sync(kAllLanes, x, distance); };
    all = join(all, {other(all.x), other(all.y), other(all.z), other(all.w)});
  }
  if (lane() == 0) of_warps[threadIdx.x / 32] = all;
  __syncthreads();
  all = of_warps[0];
#pragma unroll
  for (int warp = 1; warp < 8; ++warp) all = join(all, of_warps[warp]);
  const auto [largest, smallest, squares, count] = all;
  const bool cheap = squares < infinity() && largest * largest * count <= 4 * squares && largest <= 8 * smallest;
  return cheap ? shortened(largest) : 0.f;
}

extern "C" __global__ void __launch_bounds__(256)
    anyattn_quantise_rows(const __grid_constant__ QuantiseRowsParams params) {
  const Scoring& scoring = params.scoring;
  const Sizes& sizes = scoring.sizes;
  const bool keys = blockIdx.x >= params.query_blocks;
  const QuantisedRows& result = keys ? params.quantised.key : params.quantised.query;
  const int tokens = keys ? sizes.keys : sizes.queries;
  const u32 heads = keys ? sizes.heads / sizes.gqa_group : sizes.heads;

  // Neighbouring blocks take neighbouring heads, which most callers keep side by side.
  const u32 block = blockIdx.x - (keys ? params.query_blocks : 0);
  const u32 blocks_of_head = result.pitch / 64;
  const int head = int(block % heads);
  const int batch = int(block / heads / blocks_of_head);
  const int wanted = int(block / heads % blocks_of_head * 64 + threadIdx.x / 4);
  const int token = min(wanted, tokens - 1);
  const i64 matrix = i64(batch) * heads + head;
  ptx::follow_previous_kernel();

  QuarterRow row(row_of<u16>(keys ? params.key : params.query, batch, head, token));
  const float* centre =
      params.key_centres + centre_offset<Config::head_size>(scoring, batch, keys ? head : head / sizes.gqa_group,
                                                            keys ? sizes.queries + token : token);
  if (keys) {
    row.beside(centre, [](float& x, float mean) { x -= mean; });
    if (params.centred_key.data != nullptr && wanted == token)
      row.store(row_of<u16>(params.centred_key, batch, head, token), kCentredKeyFactor);
  } else if (params.quantised.lse_shift != nullptr) {
    float dot = 0;
    row.beside(centre, [&](float x, float mean) { dot = fmaf(x, mean, dot); });
    dot = quad_sum(dot);
    if (lane() % 4 == 0 && wanted == token) params.quantised.lse_shift[matrix * tokens + token] = dot * scoring.scale;
  }
  row.rotate();
  float scale = row.own_scale();
  if (keys) {
    const bool seen = wanted == token && largest_bias(scoring, batch, head, token) != -infinity();
    // Under a dense mask, a query that was not asked may still see the key.
    bool alone = Config::dense_mask && !seen && wanted == token;
    if constexpr (Config::packed) {
      const int* sequence_of = scoring.sequence_of + sizes.queries;
      alone |= sequence_of[token] != sequence_of[min(wanted / kRunKeys * kRunKeys, tokens - 1)];
    }
    const float shared = shared_scale(alone ? not_a_number() : scale, seen || alone);
    if (shared != 0) scale = shared;
    if (threadIdx.x == 0) params.quantised.run_scales[(matrix * result.pitch + wanted) / kRunKeys] = shared;
  }
  row.quantise(row_of<u16>(result.bytes, batch, head, token), scale, wanted == token);
  if (lane() % 4 == 0)
    result.scales[matrix * result.pitch + wanted] = wanted != token ? 0.f : keys ? scale : scale / QuarterRow::kGain;
}

}  // namespace anyattn::kernels
