// Finds the Centres of an 8-bit call from a sample of the visible keys and values. A block takes 16 channels of one
// Segment: each thread loads one sample, and each half of a warp then works on one channel.
//
// Unlike exact mode's centre, this one sets the rounding of every key. So it follows the bulk of the keys, and leaves
// out only rare outliers, which would weigh far more in a sample than in the mean.
#pragma once

#include "attention/quantise/quantised.cuh"
#include "attention/quantise/sampled_centre.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

constexpr int kChannelLanes = kFindThreads / kFindChannels;

/// A thread's share of one round of its channel's samples.
using Samples = float[kFindThreads / kChannelLanes];

/// The samples that lie within `limit` of `guess`.
class Cluster {
 public:
  static constexpr float kWidest = 1e30f;  // sums of these stay finite

  DEVICE Cluster(float guess, float limit) : guess_(guess), limit_(fminf(limit, kWidest)) {}

  DEVICE void add(const Samples& samples) {
#pragma unroll
    for (const float sample : samples) {
      const float distance = sample - guess_;
      if (!(fabsf(distance) <= limit_)) continue;
      count_ += 1;
      sum_ += distance;
      distances_ += fabsf(distance);
    }
  }

  /// These two are for the whole warp.
  DEVICE float mean() const { return guess_ + average(sum_); }
  DEVICE float mean_distance() const { return average(distances_); }

 private:
  DEVICE float average(float sum) const {
    float count = count_;
#pragma unroll
    for (int distance = 1; distance < kChannelLanes; distance *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
      count += __shfl_xor_sync(kAllLanes, count, distance);
    }
    return __fdividef(sum, fmaxf(count, 1));
  }

  float guess_, limit_, count_ = 0, sum_ = 0, distances_ = 0;
};

/// Where all but one sample in 16 at most lie.
DEVICE Cluster bulk_of(const Samples& samples) {
  Cluster finite(0, Cluster::kWidest);
  finite.add(samples);
  const float mean = finite.mean();
  Cluster centred(mean, Cluster::kWidest);
  centred.add(samples);
  return {mean, 16 * centred.mean_distance()};
}

/// As much room for outliers as leaves typical values well above the smallest normal number.
constexpr float kReachInDistances = Config::float8 && Config::narrow_values ? 8 : 512;

extern "C" __global__ void __launch_bounds__(kFindThreads)
    anyattn_find_centres(const __grid_constant__ FindCentresParams params) {
  __shared__ u32 table[kFindChannels / 2][kFindThreads];
  constexpr u32 kKeyBlocks = ceil_div(Config::head_size, kFindChannels);
  constexpr u32 kBlocks =
      kKeyBlocks + (Config::float8 || Config::narrow_values ? ceil_div(Config::value_size, kFindChannels) : 0);
  const bool values = blockIdx.x % kBlocks >= kKeyBlocks;
  const int channels = round_up(values ? Config::value_size : Config::head_size, 8);
  const int first_channel = int(blockIdx.x % kBlocks - (values ? kKeyBlocks : 0)) * kFindChannels;
  ptx::await_previous_kernel();

  const Segment segment(params.scoring, int(blockIdx.x / kBlocks));
  const int keys = segment.keys.end - segment.keys.first;
  const int rounds = max(keys / (kKeysOfSample * kFindThreads), 1);
  uint4 loaded[2];
  Cluster bulk(0, 0);
#pragma unroll 1
  for (int round = 0; round <= rounds; ++round) {
    // Each pass loads a round, and works on the one before.
    if (round > 0) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < 8; ++i) table[i][threadIdx.x] = reinterpret_cast<const u32*>(loaded)[i];
      __syncthreads();
      ptx::let_next_kernel_start();  // no sooner, or its loads would queue ahead of these
    }
    if (round < rounds) {
      const int key = draw_key(params.scoring, segment, threadIdx.x * rounds + round, kFindThreads * rounds);
      const u16* row = row_of<u16>(values ? params.value : params.key, segment.batch, segment.key_head, key);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int channel = first_channel + 8 * i;
        loaded[i] = key >= 0 && channel < channels ? *reinterpret_cast<const uint4*>(row + channel)
                                                   : uint4{~0U, ~0U, ~0U, ~0U};  // NaNs, which no Cluster takes
      }
    }
    if (round == 0) continue;
    Samples samples;
    const u16* own =
        reinterpret_cast<const u16*>(table[threadIdx.x / 32] + lane() % kChannelLanes) + lane() / kChannelLanes;
#pragma unroll
    for (int i = 0; i < kFindThreads / kChannelLanes; ++i)
      samples[i] = value_of<Config::element>(own[2 * kChannelLanes * i]);
    if (round == 1) bulk = bulk_of(samples);
    bulk.add(samples);
  }
  const float mean = bulk.mean(), distance = bulk.mean_distance();

  const int channel = first_channel + int(threadIdx.x / kChannelLanes);
  if (lane() % kChannelLanes != 0 || channel >= channels) return;
  const Centres& centres = params.centres;
  const i64 at = i64(blockIdx.x / kBlocks) * channels + channel;
  const float centre = ptx::widen<Config::element>(ptx::pack<Config::element>(mean, 0), 0);
  if (!values) {
    centres.key[at] = centre;
    centres.key_shifts[at] = u16(PairCentre<Config::element>(centre, 0).shifts());
    return;
  }
  // A mean within four standard errors of 0 is noise, which the weights' rounding would bring into the output.
  const bool noise = keys > kFindThreads && fabsf(mean) < 5 * distance * rsqrtf(float(kFindThreads * rounds));
  centres.value[at] = noise ? 0.f : centre;
  centres.sampled_reach[at] = centres.value_reach[at] = kReachInDistances * distance;
  if (at == 0) *centres.out_of_reach = 0;
}

}  // namespace anyattn::kernels
