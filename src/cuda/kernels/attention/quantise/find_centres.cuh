// Finds the Centres of an 8-bit call from a sample of the visible keys and values. A block takes 16 channels of one
// Segment: each thread loads one sample, and each warp then works on a pair of channels.
//
// Unlike exact mode's centre, this one sets the rounding of every key. So it follows the bulk of the keys, and leaves
// out only rare outliers, which would weigh far more in a sample than in the mean.
#pragma once

#include "attention/quantise/sampled_centre.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

/// The mean of one channel's samples near a guess, and their mean distance from that guess.
class Estimate {
 public:
  float mean = 0, spread = 0;

  DEVICE void add(float x) {
    const float distance = x - mean;
    if (!(fabsf(distance) <= limit_)) return;
    count_ += 1;
    sum_ += distance;
    distances_ += fabsf(distance);
  }

  /// Makes the warp's samples the next guess. With `trims`, the next ones must lie within 16 spreads of it, as all but
  /// one in 16 or so do.
  DEVICE void update(bool trims) {
    const float count = fmaxf(warp_sum(count_), 1);
    const float step = warp_sum(sum_) / count;
    mean += step;
    spread = warp_sum(distances_) / count;
    if (trims) limit_ = fminf(16 * spread, kLargest);
    count_ = sum_ = distances_ = 0;
  }

 private:
  static constexpr float kLargest = 1e30f;  // sums of these stay finite

  DEVICE static float warp_sum(float x) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
    return x;
  }

  float limit_ = kLargest, count_ = 0, sum_ = 0, distances_ = 0;
};

/// As much room for outliers as leaves typical values well above the smallest normal number.
constexpr float kReachInSpreads = Config::float8 && Config::narrow_values ? 32 : 512;

extern "C" __global__ void __launch_bounds__(kFindThreads)
    anyattn_find_centres(const __grid_constant__ FindCentresParams params) {
  __shared__ u32 table[kFindChannels / 2][kFindThreads];
  ptx::await_previous_kernel();
  ptx::let_next_kernel_start();  // in this order for quantise_inputs.cuh

  constexpr u32 kKeyBlocks = ceil_div(Config::head_size, kFindChannels);
  constexpr u32 kBlocks =
      kKeyBlocks + (Config::float8 || Config::narrow_values ? ceil_div(Config::value_size, kFindChannels) : 0);
  const bool values = blockIdx.x % kBlocks >= kKeyBlocks;
  const int channels = round_up(values ? Config::value_size : Config::head_size, 8);
  const int first_channel = int(blockIdx.x % kBlocks - (values ? kKeyBlocks : 0)) * kFindChannels;
  const Segment segment(params.scoring, int(blockIdx.x / kBlocks));
  const int keys = segment.keys.end - segment.keys.first;
  const int rounds = max(keys / (kKeysOfSample * kFindThreads), 1);

  uint4 loaded[2];
  const auto load = [&](int round) {
    const int key = draw_key(params.scoring, segment, threadIdx.x * rounds + round, kFindThreads * rounds);
    const u16* row = row_of<u16>(values ? params.value : params.key, segment.batch, segment.key_head, key);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int channel = first_channel + 8 * i;
      loaded[i] = key >= 0 && channel < channels ? *reinterpret_cast<const uint4*>(row + channel)
                                                 : uint4{~0U, ~0U, ~0U, ~0U};  // NaNs, which no Estimate takes
    }
  };
  Estimate estimates[2];
  const auto add_table = [&] {
#pragma unroll
    for (int i = 0; i < kFindThreads / 16; ++i)
      estimates[i % 2].add(ptx::widen<Config::element>(table[threadIdx.x / 32][i / 2 * 32 + lane()], i % 2));
  };
  load(0);
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; ++i) table[i][threadIdx.x] = reinterpret_cast<const u32*>(loaded)[i];
    __syncthreads();
    if (round + 1 < rounds) load(round + 1);
      // The mean, then the spread about it, then both without the worst outliers.
#pragma unroll 1
    for (int guess = 0; guess < (round == 0 ? 3 : 0); ++guess) {
      add_table();
#pragma unroll
      for (Estimate& estimate : estimates) estimate.update(guess > 0);
    }
    add_table();
  }
#pragma unroll
  for (Estimate& estimate : estimates) estimate.update(false);

  const int channel = first_channel + int(threadIdx.x / 32) * 2 + lane();
  if (lane() >= 2 || channel >= channels) return;
  const float mean = lane() == 0 ? estimates[0].mean : estimates[1].mean;
  const float spread = lane() == 0 ? estimates[0].spread : estimates[1].spread;
  // A mean within four standard errors of 0 is noise.
  const bool noise = keys > kFindThreads && fabsf(mean) < 5 * spread * rsqrtf(float(kFindThreads * rounds));
  const float centre = noise ? 0.f : ptx::widen<Config::element>(ptx::pack<Config::element>(mean, 0), 0);
  const Centres& centres = params.centres;
  const i64 at = i64(blockIdx.x / kBlocks) * channels + channel;
  (values ? centres.value : centres.key)[at] = centre;
  if (!values) return;
  centres.sampled_reach[at] = centres.value_reach[at] = kReachInSpreads * spread;
  if (at == 0) *centres.out_of_reach = 0;
}

}  // namespace anyattn::kernels
